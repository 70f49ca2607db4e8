"""What the examples share for printing."""

import io
import sys

WIDTH = 24


def show_progress(title: str, step: int, steps: int, loss: float) -> None:
    """Redraws one line on a terminal; a log gets only the finished line."""
    bar = "#" * (WIDTH * step // steps)
    line = f"{title} [{bar:{WIDTH}}] {step}/{steps}  loss {loss:<9.4g}"
    if step == steps:
        print(line, flush=True)
    elif sys.stdout.isatty():
        print(line, end="\r", flush=True)


def escape_unprintable() -> None:
    """Output that Windows sends to a file has an encoding that lacks most scripts."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
