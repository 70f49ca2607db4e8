"""The private torch APIs. After an upgrade of torch, a failure here names the one that went."""

import ast
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad

import torch_ext
from torch_ext import _compat

PACKAGE = Path(torch_ext.__file__).parent


@pytest.mark.parametrize("path", _compat.PATHS)
def test_torch_still_has(path):
    assert pkgutil.resolve_name(path) is not None


def test_forward_ad_has_current_level():
    with forward_ad.dual_level():
        assert _compat.in_forward_mode()
    assert not _compat.in_forward_mode()


def test_an_op_has_schema_and_op():
    op = torch.ops.aten.neg.default
    assert _compat.schema(op).name == "aten::neg"
    assert _compat.direct(op)(torch.ones(())) == -1


def test_a_module_has_parameters_modules_and_load_hooks():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    model.register_load_state_dict_pre_hook(print)
    assert _compat.own_parameters(model[0])["bias"] is model[0].bias
    assert [hook.module() for hook in _compat.load_hooks(model)] == [model]
    assert list(map(len, _compat.state_dict_hooks(model))) == [0, 1]


def test_a_recurrent_layer_keeps_these_lists_for_cudnn():
    added = vars(torch.nn.GRU(1, 1)).keys() - vars(torch.nn.Module()).keys()
    assert {name for name in added if name.startswith("_")} == set(_compat.CUDNN_BOOKKEEPING)


def test_a_jagged_tensor_has_ragged_idx_and_a_metadata_cache():
    nested = _compat.new_jagged(torch.ones(3, 2), torch.tensor([0, 1, 3]), None, 1, 2)
    assert (_compat.ragged_dim(nested), _compat.cached_extremes(nested)) == (1, [1, 2])


def test_dynamo_marks_constants_as_we_do():
    theirs = torch.compiler.assume_constant_result(lambda: 0)
    assert vars(_compat.constant_when_compiled(lambda: 0)).items() <= vars(theirs).items()


def test_a_removed_name_fails_only_when_it_is_used(monkeypatch):
    monkeypatch.setattr(_compat, "PATHS", [])
    gone = _compat._private("torch:_gone")
    with pytest.raises(AttributeError, match="_gone"):
        gone()


def test_no_other_module_names_a_private_part_of_torch():
    private = re.compile(r"torch(\.\w+)*\._[^\W_]")
    found = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "_compat.py"}:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [prefix + alias.name for alias in node.names]
            found += [f"{path.name}: {name}" for name in names if private.match(name)]
    assert found == []
