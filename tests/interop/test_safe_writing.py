"""The one way in which interop replaces a file, and how it reports what is not the file's fault."""

import errno

import pytest
import torch

from torch_ext.interop._files import reading, replace


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_replaced_file_keeps_its_mode(tmp_path, mode):
    (path := tmp_path / "model").write_bytes(b"old")
    path.chmod(mode)
    (tmp_path / "link").symlink_to(path)
    replace(tmp_path / "link", [b"n", b"ew"], "path")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", mode)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def pieces():
        yield b"half"
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "model").write_bytes(b"old")
    with pytest.raises(OSError, match="No space"):
        replace(path, pieces(), "path")
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_running_out_of_memory_is_not_damage(tmp_path, allocate):
    (path := tmp_path / "model").touch()
    with pytest.raises(MemoryError, match="model: there is not enough memory"), reading(path):
        allocate(2**58)
