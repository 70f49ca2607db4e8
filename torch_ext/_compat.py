"""Every private torch API that the package uses. tests/api/test_compat.py names a missing one."""

import contextlib
import functools
import operator
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.jit import is_tracing
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

PATHS: list[str] = []


def _private(path: str, lazy: bool = False) -> Any:
    """What a later torch has removed fails when it is used, not when the package is imported."""
    PATHS.append(path)

    def look_up(*args: Any, **kwargs: Any) -> Any:
        return pkgutil.resolve_name(path)(*args, **kwargs)

    try:
        return look_up if lazy else pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return look_up


any_autocast_enabled = _private("torch._C:_is_any_autocast_enabled")
any_requires_grad = _private("torch._C:_any_requires_grad")
transforms_active = _private("torch._C:_are_functorch_transforms_active")
assert_async = _private("torch:_assert_async")
assume = _private("torch:_check")
is_zero_tensor = _private("torch:_is_zerotensor")
scan = _private("torch._higher_order_ops.scan:scan_op", lazy=True)
NestedTensor = _private("torch.nested._internal.nested_tensor:NestedTensor")
jagged_view = _private(
    "torch.nested._internal.nested_tensor:nested_view_from_values_offsets_lengths"
)
outside_tracing = _private("torch.utils._python_dispatch:_disable_current_modes")
below_autograd = _private("torch._C:_AutoDispatchBelowAutograd")
_after_autograd = _private("torch._C:_after_autograd_keyset")
_no_autocast = _private("torch._C:_DisableAutocast")
_is_wrapped = _private("torch._C._functorch:is_functorch_wrapped_tensor")
_is_batched = _private("torch._C._functorch:is_batchedtensor")
_unwrapped = _private("torch._C._functorch:get_unwrapped")
_transforms = _private("torch._C._functorch:get_interpreter_stack")
_count_modes = _private("torch._C:_len_torch_dispatch_stack")
_mode_at = _private("torch._C:_get_dispatch_stack_at")
_has_key = _private("torch._C:_dispatch_tls_is_dispatch_key_included")
_keys_after = _private("torch._C:_dispatch_keyset_full_after")
is_legacy_batched = _private("torch._C._functorch:is_legacy_batchedtensor")
add_legacy_batch_dim = _private("torch:_add_batch_dim")
remove_legacy_batch_dim = _private("torch:_remove_batch_dim")
_set_strategy = _private("torch._C._dynamo.eval_frame:set_code_exec_strategy")
_Strategy = _private("torch._C._dynamo.eval_frame:_FrameExecStrategy")
_Action = _private("torch._C._dynamo.eval_frame:_FrameAction")
without_subclasses = _private("torch._C:DisableTorchFunctionSubclass")
uncompiled = _private("torch:_disable_dynamo")
has_storage = _private("torch._C:_has_storage")
is_alias = _private("torch._C:_is_alias_of")
leaves = _private("torch.utils._pytree:tree_leaves")
_GLOBAL_HOOKS = [
    _private(f"torch.nn.modules.module:_global_forward_{kind}") for kind in ("pre_hooks", "hooks")
]
unregister = _private("torch.library:Library._destroy")
init_flat_weights = _private("torch.nn:RNNBase._init_flat_weights")
# Dispatch keys. The first comes before torch.func unwraps the tensors, and the others mark a
# tensor whose memory does not hold its values.
BEFORE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"
LAZY_KEYS = ("Conjugate", "Negative", "ZeroTensor")
_weights_have_changed = _private("torch.nn:RNNBase._weights_have_changed")
_TORCHS_LAYERS = {torch.nn.RNN, torch.nn.GRU, torch.nn.LSTM}
schema = operator.attrgetter("_schema")
direct = operator.attrgetter("_op")  # the op without its Python wrapper, for eager calls only
version = operator.attrgetter("_version")
own_children = operator.attrgetter("_modules")
forward_pre_hooks = operator.attrgetter("_forward_pre_hooks")
CUDNN_BOOKKEEPING = ("_flat_weights", "_flat_weights_names", "_flat_weight_refs", "_all_weights")


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def only_grad_and_vmap() -> bool:
    return all(each.key().name in ("Grad", "Vmap") for each in _transforms())


def is_traced() -> bool:
    """Whether the ops that run now go into a graph, or run on fake tensors for one."""
    count = _count_modes()
    return is_tracing() or count > 0 and any(_mode_at(i).is_infra_mode() for i in range(count))


def _quick_weights_have_changed(layer: Any) -> bool:
    """Another class may give a weight by a property, and another table by `__getitem__`."""
    hiding = layer.__dict__
    own = hiding["_parameters"]
    if type(layer) not in _TORCHS_LAYERS or type(own) is not dict:
        return _weights_have_changed(layer)
    for ref, name in zip(hiding["_flat_weight_refs"], hiding["_flat_weights_names"]):  # noqa: B905
        if ref is None or name in hiding or own.get(name, own) is not ref():
            return _weights_have_changed(layer)
    return False


def shorten_recurrent_forwards(shorten: bool, ops: Iterable[Any]) -> None:
    """Half of the time in torch.nn's recurrent `forward` goes on attributes that only a
    `__getattr__` finds: the weights, to see that none was replaced, and the op. Whatever other
    code has put in those places stays."""
    base: Any = torch.nn.RNNBase
    checks = _weights_have_changed, _quick_weights_have_changed
    if vars(base).get("_weights_have_changed") in checks:
        base._weights_have_changed = checks[shorten]
    bound = vars(torch._VF)
    for name in {op.overloadpacket.__name__ for op in ops}:
        function = getattr(torch._C._VariableFunctions, name)
        if shorten:
            bound.setdefault(name, function)
        elif bound.get(name) is function:
            del bound[name]


def in_python_dispatcher() -> bool:
    return _has_key(torch.DispatchKey.PythonDispatcher)


def forget_python_dispatch(op: Any) -> None:
    """The Python dispatcher does not notice when a kernel is registered or removed."""
    op._dispatch_cache.clear()


def call_backend(op: Any, keys: Any, *args: Any) -> Any:
    keys = keys & _keys_after(torch.DispatchKey.BackendSelect)
    if in_python_dispatcher():
        keys = keys.add(torch.DispatchKey.PythonDispatcher)
    return op.redispatch(keys, *args)


def composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs torch's own C++ kernel of an op that is made of other ops."""
    return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def call_below_autograd(op: Any, keys: Any, *args: Any) -> Any:
    with below_autograd():
        return op.redispatch(keys & _after_autograd, *args)


def call_without_autocast(op: Any, *args: Any) -> Any:
    with _no_autocast():
        return op(*args)


def bare_apply(function: Any) -> Callable[..., Any]:
    """An autograd.Function's `apply` without its Python part, whose only work is for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_readable(tensor: Tensor) -> bool:
    """Whether Python may look at the values: not those of a traced, meta or mapped tensor."""
    if torch.compiler.is_compiling():
        return False
    while _is_wrapped(tensor):
        if _is_batched(tensor):
            return False
        tensor = _unwrapped(tensor)
    return type(tensor) is Tensor and not tensor.is_meta


def parameter_behind(traced: Any) -> Tensor | None:
    """The parameter that an exported tensor stands for, unless it is an input or was changed."""
    if torch.compiler.is_dynamo_compiling():
        return None
    try:
        mode = traced.fake_mode
        if traced._version or any(each.fake is traced for each in mode.shape_env.tracked_fakes):
            return None
        converter = mode.fake_tensor_converter
        for real, number in converter.meta_converter.describer.lookup_tensor.items():
            if type(real) is torch.nn.Parameter and converter.tensor_memo.get(number) is traced:
                return None if real.is_meta else real
    except (AttributeError, TypeError):
        pass  # The caller then leaves its arithmetic in the graph, which is right too.
    return None


def constant_when_compiled(function: Any) -> Any:
    """torch.compiler.assume_constant_result, which would take a second to import dynamo."""
    function._dynamo_marked_constant = True
    return function


def never_compiled(function: Any) -> Any:
    """torch.compiler.disable, without that import and without a wrapper's time on each call."""
    _set_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.SKIP))
    return function


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


parameters_and_buffers = operator.itemgetter("_parameters", "_buffers")  # of a module's `vars`


def saved_buffers(module: torch.nn.Module) -> dict[str, Any]:
    unsaved = module._non_persistent_buffers_set
    return {name: each for name, each in module._buffers.items() if name not in unsaved}


def forward_hook_tables(module: torch.nn.Module) -> list[dict[int, Any]]:
    """The module's pre-hooks and hooks, and then those for all modules."""
    return [module._forward_pre_hooks, module._forward_hooks, *_GLOBAL_HOOKS]


class StoresItself(torch.nn.Module):
    """A module that saves, loads and converts some of its parameters and buffers itself."""

    _kept_apart: Callable[[], list[str]]  # their names
    _save_weights: Callable[[str], Mapping[str, Tensor]]
    _load_weights: Callable[[dict[str, Any], str, list[str], list[str]], None]
    _apply_to_weights: Callable[[Callable[[Tensor], Tensor]], None]

    @contextlib.contextmanager
    def _set_aside(self) -> Iterator[None]:
        """Hides them from Module's own methods."""
        names, tables = self._kept_apart(), ("_parameters", "_buffers")
        whole = {table: vars(self)[table] for table in tables}
        for table in tables:
            vars(self)[table] = {k: v for k, v in whole[table].items() if k not in names}
        try:
            yield
        finally:
            vars(self).update({table: whole[table] | vars(self)[table] for table in tables})

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        with self._set_aside():
            super()._apply(fn, recurse)
        self._apply_to_weights(fn)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._kept_apart():
            del destination[prefix + name]
        destination.update(self._save_weights(prefix))

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        metadata, strict, missing, unexpected, errors = rest
        # This comes first because it runs the hooks, which may rename keys.
        unknown: list[str] = []
        with self._set_aside():
            super()._load_from_state_dict(state, prefix, metadata, strict, missing, unknown, errors)
        self._load_weights(state, prefix, missing, errors)
        unexpected += [key for key in unknown if key in state]


def state_dict_hooks(module: torch.nn.Module) -> list[dict[int, Any]]:
    """The tables of those that run after saving and before loading."""
    return [module._state_dict_hooks, module._load_state_dict_pre_hooks]


def hooked_weights(module: torch.nn.Module) -> dict[str, Tensor]:
    """What pruning and the older weight and spectral norms would set at the next eval call."""
    weights = {}
    for hook in forward_pre_hooks(module).values():
        if isinstance(hook, BasePruningMethod):
            weights[hook._tensor_name] = hook.apply_mask(module)
        elif isinstance(hook, WeightNorm):
            weights[hook.name] = hook.compute_weight(module)
        elif isinstance(hook, SpectralNorm):
            weights[hook.name] = hook.compute_weight(module, do_power_iteration=False)
    return weights


def hooks_besides_weights(module: torch.nn.Module) -> list[Any]:
    """Those that a call runs, the global ones too, except what `hooked_weights` stands for."""
    tables, known = forward_hook_tables(module), (BasePruningMethod, WeightNorm, SpectralNorm)
    return [hook for table in tables for hook in table.values() if not isinstance(hook, known)]


def uncompiled_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Its `vars`, without what its own `compile()` left there."""
    return {name: value for name, value in vars(module).items() if name != "_compiled_call_impl"}


def load_hooks(module: Any) -> list[Any]:
    """The load_state_dict pre-hooks that hold a weak reference, `module`, to their module."""
    return [hook for hook in module._load_state_dict_pre_hooks.values() if hook.with_module]


def ragged_dim(jagged: Any) -> int:
    return jagged._ragged_idx


def cached_extremes(jagged: Any) -> list[int | None]:
    """The shortest and the longest length, where known. Dynamo cannot trace `_maybe_max_seqlen`."""
    stored = (jagged._min_seqlen_tensor, jagged._max_seqlen_tensor)
    return [None if tensor is None else tensor.shape[0] for tensor in stored]


def new_jagged(
    values: Tensor,
    offsets: Tensor,
    lengths: Tensor | None,
    shortest: int | None,
    longest: int | None,
) -> Tensor:
    """A jagged tensor that autograd does not know for a view of its values."""
    known = (("min_seqlen", shortest), ("max_seqlen", longest))
    cache = {name: torch.empty(length, 0) for name, length in known if length is not None}
    return NestedTensor(values, offsets, lengths=lengths, _metadata_cache=cache)


# For recording a cell's step.
any_function_mode = _private("torch._C:_is_torch_function_mode_enabled")
function_modes = _private("torch.overrides:_get_current_function_mode_stack")
_pop_function_mode = _private("torch.overrides:_pop_mode_temporarily")
FakeTensorMode = _private("torch._subclasses.fake_tensor:FakeTensorMode")
NeedsValue = _private("torch._subclasses.fake_tensor:DataDependentOutputException")
no_torch_function = _private("torch._C:DisableTorchFunction")
running_node = _private("torch._C:_current_autograd_node")
next_node_number = _private("torch._C._autograd:_get_sequence_nr")
IS_ALL_TRUE = (_private("torch:_is_all_true"), _private("torch:Tensor._is_all_true"))
_FOR_COMPILED_STEPS = (
    "torch._higher_order_ops.wrap:dynamo_bypassing_wrapper",
    "torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer",
    "torch._functorch.autograd_function:autograd_function_apply",
)
PATHS += _FOR_COMPILED_STEPS
_dispatch_mode: Any = _private("torch.utils._python_dispatch:TorchDispatchMode")


def count_hooks(module: torch.nn.Module) -> int:
    """In a way that dynamo guards, which by default overlooks a module's first hook."""
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return sum([len(super(torch.nn.Module, module).__getattribute__(kind)) for kind in kinds])


def stands_for_float(placeholder: Any) -> bool:
    """Dynamo passes a float that may change as a tensor, and reads it with `item`."""
    number = getattr(placeholder.meta.get("example_value"), "item_memo", None)
    return isinstance(number, torch.SymFloat) and number.node.has_hint()


def for_compiled_steps() -> list[Any]:
    """Looked up late, since they import dynamo."""
    try:
        return [pkgutil.resolve_name(path) for path in _FOR_COMPILED_STEPS]
    except (AttributeError, ImportError) as error:
        raise RuntimeError(
            f"Recurrent cannot be compiled with torch {torch.__version__} ({error}): wrap the "
            "layer in torch.compiler.disable"
        ) from error


class DispatchMode(_dispatch_mode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or the first use would take a second to import dynamo."""
        return False


@contextlib.contextmanager
def outside_function_modes() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in function_modes():
            stack.enter_context(_pop_function_mode())
        yield


def gradient_metadata(node: Any) -> Any:
    """The shape, dtype and device of each gradient that a node takes."""
    return node._input_metadata


def node_number(node: Any) -> int:
    return node._sequence_nr()


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_composite(op: Any) -> bool:
    """The op's own method counts a kernel in Python too, for which `composite` would crash."""
    key = torch.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


@functools.cache
def written_arguments(op: Any) -> dict[int, str]:
    """The names of those that an op changes in place, by their places."""
    arguments = enumerate(schema(op).arguments)
    return {i: each.name for i, each in arguments if each.alias_info and each.alias_info.is_write}
