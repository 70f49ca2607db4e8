"""Runs each page of the manual in an empty working folder."""

import pytest
from manual import ROOT, run_page

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks(page, tmp_path, monkeypatch, fresh_compiler):
    monkeypatch.chdir(tmp_path)
    run_page(page.read_text("utf-8"), page)
