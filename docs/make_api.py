"""Writes docs/api.md from the docstrings. `make api` runs it."""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
PACKAGES = ["", ".nn", ".frozen", ".interop", ".nnapi", ".reference"]
ONLY_RETURNED = ("FrozenLayer", "Stream")  # their constructors are not public
WIDTH = 100


def render() -> str:
    parts = ["# API reference", "`make api` writes this page from the docstrings."]
    for package in PACKAGES:
        module = importlib.import_module(f"torch_ext{package}")
        parts += [f"## {module.__name__}", prose(module)]
        for name in sorted(module.__all__, key=str.lower):
            if not inspect.ismodule(value := getattr(module, name)):
                parts += entry(f"{module.__name__}.{name}", value)
    return "\n\n".join(parts) + "\n"


def entry(path: str, value: Any) -> Iterator[str]:
    yield f"### {path}"
    name = path.rpartition(".")[2]
    if not inspect.isclass(value):
        yield from (code(name, value), prose(value))
        return
    if name not in ONLY_RETURNED:
        yield code(name, value)
    yield prose(value)
    for member in dir(value):
        if (not member.startswith("_") or member == "__call__") and (found := own(value, member)):
            is_method = inspect.isfunction(found)
            if (is_method or isinstance(found, property)) and found.__doc__:
                yield code(f"{name}.{member}", found if is_method else None)
                yield prose(found)


def own(kind: type, name: str) -> Any:
    """The member, unless it comes from torch or Python."""
    definer = next((each for each in kind.__mro__ if name in vars(each)), None)
    return vars(definer)[name] if definer and definer.__module__.startswith("torch_ext") else None


def code(name: str, function: Any) -> str:
    """Without the annotations, whose text depends on the version of Python."""
    if function is not None:
        is_module = inspect.isclass(function) and not issubclass(function, tuple)
        given = inspect.signature(function.__init__ if is_module else function).parameters
        bare = [p.replace(annotation=p.empty) for p in given.values() if p.name != "self"]
        name += str(inspect.Signature(bare))
    # Not marked `python`: the tests run those blocks.
    return f"```py\n{textwrap.fill(name, WIDTH, subsequent_indent='    ')}\n```"


def prose(value: Any) -> str:
    """The docstring, with the items under `Args:` and the like as a list."""
    if not value.__doc__:
        raise ValueError(f"{value} is public, so it needs a docstring")
    lines, in_list = [], False
    for line in inspect.cleandoc(value.__doc__).splitlines():
        if re.fullmatch(r"(Args|Attributes):", line):
            in_list = True
        elif in_list and (item := re.fullmatch(r" {4}(\w+(?:, \w+)*): (.*)", line)):
            lines.append(f"- `{item[1].replace(', ', '`, `')}`: {item[2]}")
        elif in_list and line.startswith(" "):
            lines.append(f"  {line.strip()}")
        else:
            lines.append(line.strip())
            in_list = False
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
