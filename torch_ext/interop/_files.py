"""What reading and writing files of both formats share: errors, limits and safe replacement."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from torch_ext.interop._layers import located

MAX_NODES = 1_000_000
MAX_DEPTH = 24  # of subgraphs and functions
_FREE_ELEMENTS, _ELEMENTS_PER_BYTE = 2**26, 8


@contextmanager
def reading(path: Path) -> Iterator[bytes]:
    """Gives the file's bytes. Whatever they then cause becomes a ValueError that names the file."""
    data = path.read_bytes()
    with located(str(path)):
        try:
            yield data
        except (ValueError, ImportError, Warning):
            raise
        except Exception as error:  # A wrong offset or index fails wherever it is first used.
            cause = f"{type(error).__name__}: {error}"
            raise ValueError(f"the file is truncated or damaged ({cause})") from error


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


def replace(path: Path, data: bytes, argument: str) -> None:
    """Leaves an existing file intact unless the new one is complete."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{argument} must lie in an existing folder, got {path}")
    with TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(data)
        draft.replace(path)
