"""docs/api.md."""

import importlib
import inspect
import pkgutil
import runpy

from manual import ROOT

import torch_ext

PAGE = (ROOT / "docs" / "api.md").read_text("utf-8")


def test_every_public_name_is_in_it():
    packages = [each.name for each in pkgutil.iter_modules(torch_ext.__path__, "torch_ext.")]
    headings = {line.lstrip("# ") for line in PAGE.splitlines() if line.startswith("#")}
    public = {
        f"{package}.{name}"
        for package in ["torch_ext", *(each for each in packages if "._" not in each)]
        for name in getattr(importlib.import_module(package), "__all__", ())
    }
    public |= {
        f"torch_ext.{name}"
        for name, value in vars(torch_ext).items()
        if not name.startswith("_") and not inspect.ismodule(value)
    }
    assert "torch_ext.nn.LSTM" in public and public - headings == set()


def test_it_matches_the_docstrings():
    assert runpy.run_path(str(ROOT / "docs" / "make_api.py"))["render"]() == PAGE, "run `make api`"
