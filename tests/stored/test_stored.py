"""What each release saved still opens, and its manual still runs. make.py made the files."""

import copy
import io
import zipfile
from pathlib import Path

import pytest
import torch
from manual import BLOCK, EXTRAS, ROOT, run_page
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import torch_ext

FOLDER = Path(__file__).parent
RELEASES = {
    path.parent.name: torch.load(path, weights_only=False)
    for path in sorted(FOLDER.glob("*/pickles.pt"))
}
for release, stored in RELEASES.items():
    text = (FOLDER / release / "manual.txt").read_text("utf-8")
    stored["pages"] = dict(page.split("\n", 1) for page in f"\n{text}".split("\n=== ")[1:])


def every(kind):
    cases = [
        pytest.param(release, name, entry, id=f"{release}-{name}")
        for release, stored in RELEASES.items()
        for name, entry in stored.get(kind, {}).items()
    ]
    return pytest.mark.parametrize(("release", "name", "entry"), cases)


def input_of(release):
    return RELEASES[release]["inputs"][0]


def build(kind, sizes, options):
    return getattr(torch_ext.nn, kind)(*sizes, **options).eval()


def member(release, archive, name):
    with zipfile.ZipFile(FOLDER / release / archive) as opened:
        return io.BytesIO(opened.read(name))


def results(module, *inputs):
    torch.manual_seed(0)  # for those that were saved in training mode
    with torch.no_grad():
        return tree_leaves(module(*inputs))


@every("state_dicts")
def test_state_dict(release, name, entry):
    recipe, parametrized, state, want = entry
    layer = build(*recipe)
    if parametrized:
        parametrizations.weight_norm(layer, parametrized)
    assert list(layer.state_dict()) == list(state)
    layer.load_state_dict(state)
    assert_close(tree_leaves(layer(input_of(release))), want)


@every("cell_state_dicts")
def test_a_cell_s_state_dict(release, name, entry):
    recipe, state, want = entry
    cell = build(*recipe)
    assert list(cell.state_dict()) == list(state)
    cell.load_state_dict(state)
    assert_close(results(cell, input_of(release)[0]), want)


@every("frozen_state_dicts")
def test_frozen_state_dict(release, name, entry):
    recipe, dtype, state, want = entry
    layer = torch_ext.freeze(build(*recipe), dtype)
    layer.load_state_dict(state)
    assert_close(results(layer, input_of(release)), want)


@every("modules")
def test_pickled_module(release, name, entry):
    (layer, want, text), x = entry, input_of(release)
    assert repr(layer) == text
    assert_close(results(layer, x), want)
    assert_close(tree_leaves(copy.deepcopy(layer)(x)), want)
    gradients = torch.autograd.grad(layer.train()(x)[0].square().sum(), list(layer.parameters()))
    assert all(gradient.any() for gradient in gradients)


@every("models")
def test_pickled_model(release, name, entry):
    for word, modules in EXTRAS.items():
        for module in modules if name.startswith("load_") and word in name else ():
            pytest.importorskip(module)
    x, want = entry
    model = torch.load(member(release, "models.zip", f"{name}.pt"), weights_only=False)
    again = copy.deepcopy(model)
    again.load_state_dict(model.state_dict())
    assert_close(results(model, x), want)
    assert_close(results(again, x), want)
    if name.startswith(("frozen-svdf", "frozen-rnn")):
        stream = model.stream(x.shape[1])
        assert_close(torch.stack([stream(frame) for frame in x]), want[0])


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_named_tuples(release):
    weights, lstm, gru, svdf = RELEASES[release]["tuples"]
    assert weights.coupled is True
    assert_close(torch_ext.lstm(input_of(release), weights), lstm)
    assert (type(gru), type(svdf)) == (torch_ext.GRUOutput, torch_ext.SVDFOutput)


@every("programs")
def test_exported_program(release, name, entry):
    if torch.__version__ < RELEASES[release]["torch"][:4]:
        pytest.skip("a later torch saved it")
    program = torch.export.load(member(release, "programs.zip", f"{name}.pt2"))
    inputs = RELEASES[release]["inputs"]
    assert_close(results(program.module(), *inputs), entry)
    if not name.endswith("decomposed"):  # which traces it again, through today's fake kernels
        assert_close(results(program.run_decompositions().module(), *inputs), entry)


@every("pages")
def test_manual(release, name, entry, tmp_path, monkeypatch, fresh_compiler):
    later = [stored["pages"].get(name, "") for each, stored in RELEASES.items() if each > release]
    for text in [*later, (ROOT / name).read_text("utf-8") if (ROOT / name).exists() else ""]:
        blocks = iter(BLOCK.findall(text))
        if all(block in blocks for block in BLOCK.findall(entry)):
            pytest.skip("a later page has these blocks, in order, and another test runs it")
    monkeypatch.chdir(tmp_path)
    run_page(entry, f"{name} of {release}")
