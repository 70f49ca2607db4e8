"""What reading and writing files of both formats share: errors, limits and safe replacement."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from torch_ext.interop._layers import located

MAX_NODES = 1_000_000
MAX_DEPTH = 24  # of subgraphs and functions
_FREE_ELEMENTS, _ELEMENTS_PER_BYTE = 2**26, 8
# PyTorch and protobuf have no class of exception for it.
_OUT_OF_MEMORY = ("can't allocate memory", "std::bad_alloc", "Arena alloc failed")


@contextmanager
def reading(path: Path) -> Iterator[bytes]:
    with blamed_on(path):
        yield path.read_bytes()


@contextmanager
def blamed_on(path: Path) -> Iterator[None]:
    """Whatever a file's content causes becomes a ValueError that names the file."""
    with located(str(path)):
        try:
            yield
        except Exception as error:
            if _is_out_of_memory(error):
                raise MemoryError(f"{path}: there is not enough memory to load it") from error
            if isinstance(error, (ValueError, ImportError, OSError, Warning)):
                raise
            # A wrong offset or index fails wherever it is first used.
            cause = f"{type(error).__name__}: {error}"
            raise ValueError(f"the file is truncated or damaged ({cause})") from error


def _is_out_of_memory(error: BaseException) -> bool:
    if error.__cause__ is not None:
        return _is_out_of_memory(error.__cause__)
    is_ours = isinstance(error, ValueError)  # and may quote a name from the file
    return isinstance(error, MemoryError) or (
        not is_ours and any(words in str(error) for words in _OUT_OF_MEMORY)
    )


class Allowance:
    """Bounds the elements that loading makes, since a file can declare more than it holds."""

    def __init__(self, stored_bytes: int) -> None:
        self._limit = _FREE_ELEMENTS + _ELEMENTS_PER_BYTE * stored_bytes
        self._spent = 0

    def spend(self, elements: int, what: str) -> None:
        self._spent += elements
        if self._spent > self._limit:
            raise ValueError(
                f"{what} would have {elements:,} elements, but the limit for all the constants of "
                f"a file of this size is {self._limit:,}"
            )


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"subgraphs and functions must nest at most {MAX_DEPTH} deep, got more")


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise ValueError(f"the model must have at most {MAX_NODES:,} operators, got {count:,}")


def replace(
    path: Path, content: bytes | Iterable[bytes], argument: str, mode: int | None = None
) -> None:
    """Leaves an existing file intact unless the new one is complete and on the disk.

    The new file has the permissions `mode`, or else those of the one that it replaces.
    """
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{argument} must lie in an existing folder, got {path}")
    with TemporaryDirectory(dir=path.parent) as folder:  # which no other user can enter
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            with suppress(PermissionError):  # Only its members may give a file to a group.
                shutil.chown(draft, group=path.stat().st_gid)
            shutil.copymode(path, draft)
        if mode is not None:
            draft.chmod(mode)
        draft.replace(path)
