"""What release 0.1.0 saved still opens, and its manual still runs. make.py made the files."""

import copy
import io
import zipfile
from pathlib import Path

import pytest
import torch
from manual import BLOCK, ROOT, run_page
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import torch_ext

FOLDER = Path(__file__).parent / "0.1.0"
STORED = torch.load(FOLDER / "pickles.pt", weights_only=False)
X = STORED["inputs"][0]
PAGES = dict(
    page.split("\n", 1) for page in f"\n{(FOLDER / 'manual.txt').read_text()}".split("\n=== ")[1:]
)


@pytest.mark.parametrize("name", STORED["state_dicts"])
def test_state_dict(name):
    (kind, sizes, options), parametrized, state, want = STORED["state_dicts"][name]
    layer = getattr(torch_ext.nn, kind)(*sizes, **options).eval()
    if parametrized:
        parametrizations.weight_norm(layer, parametrized)
    assert list(layer.state_dict()) == list(state)
    layer.load_state_dict(state)
    assert_close(tree_leaves(layer(X)), want)


@pytest.mark.parametrize("name", STORED["modules"])
def test_pickled_module(name):
    layer, want, text = STORED["modules"][name]
    assert repr(layer) == text
    with torch.no_grad():
        assert_close(tree_leaves(layer(X)), want)
    assert_close(tree_leaves(copy.deepcopy(layer)(X)), want)
    gradients = torch.autograd.grad(layer.train()(X)[0].square().sum(), list(layer.parameters()))
    assert all(gradient.any() for gradient in gradients)


def test_pickled_named_tuples():
    weights, lstm, gru, svdf = STORED["tuples"]
    assert weights.coupled is True
    assert_close(torch_ext.lstm(X, weights), lstm)
    assert (type(gru), type(svdf)) == (torch_ext.GRUOutput, torch_ext.SVDFOutput)


@pytest.mark.skipif(torch.__version__ < STORED["torch"][:4], reason="a later torch saved them")
@pytest.mark.parametrize("name", STORED["programs"])
def test_exported_program(name):
    with zipfile.ZipFile(FOLDER / "programs.zip") as archive:
        program = torch.export.load(io.BytesIO(archive.read(f"{name}.pt2")))
    want = STORED["programs"][name]
    assert_close(tree_leaves(program.module()(*STORED["inputs"])), want)
    if not name.endswith("decomposed"):  # which traces it again, through today's fake kernels
        assert_close(tree_leaves(program.run_decompositions().module()(*STORED["inputs"])), want)


@pytest.mark.parametrize("page", PAGES)
def test_manual(page, tmp_path, monkeypatch, fresh_compiler):
    today = iter(BLOCK.findall((ROOT / page).read_text("utf-8")) if (ROOT / page).exists() else ())
    if all(block in today for block in BLOCK.findall(PAGES[page])):
        pytest.skip("today's page has these blocks, in order, and test_docs.py runs it")
    monkeypatch.chdir(tmp_path)
    run_page(PAGES[page], f"{page} of 0.1.0")
