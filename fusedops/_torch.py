"""Every private name of torch's that fusedops uses, looked up when it is first needed.

A release of torch that drops one then disables one feature, and `patch`'s report says why. Only the tables that every
`nn.Module` has (`_modules`, `_parameters` and `_buffers`) and the names of ATen operators are used outside this file.
"""

import contextlib
import functools
import gc
import pkgutil
import sys
from types import FunctionType
from typing import Any

DIRECT_CALLS = "the short call path"
TRANSFORMS = "falling back under torch.func"
LINEAR = "reading linear layers' weights"
LOSS = "the fused loss of a patched model"
ATTENTION = "the fused attention of a patched model"
COMPILE = "fusing inside torch.compile"
ONE_TRACE = "compiling a backbone in one trace"
RECORDING = "torch.export and make_fx"
FP8 = "FP8"
FP8_COMPILED = "FP8 inside torch.compile"
FP8_PARAMETERS = "FP8 parameters"
FOUR_BIT = "4-bit experts"
GRAPHS = "replaying layers from CUDA graphs"

_COMPILED = "_torchdynamo_orig_callable"
_WRAPPERS = (FunctionType, functools.partial)
_GLOBAL_HOOKS = [f"_global_{when}_hooks" for when in ("forward", "forward_pre", "backward", "backward_pre")]

# name: (where torch keeps it, the features that need it)
_NAMES: dict[str, tuple[str, ...]] = {
    "dispatch_modes": ("torch._C:_len_torch_dispatch_stack", DIRECT_CALLS, FP8),
    "top_dispatch_mode": ("torch.utils._python_dispatch:_get_current_dispatch_mode", DIRECT_CALLS, FP8),
    "has_function_mode": ("torch._C:_is_torch_function_mode_enabled", DIRECT_CALLS),
    "function_modes": ("torch.overrides:_get_current_function_mode_stack", "falling back under a TorchFunctionMode"),
    "is_any_autocast_enabled": ("torch._C:_is_any_autocast_enabled", DIRECT_CALLS),
    "is_jit_tracing": ("torch._C:_get_tracing_state", DIRECT_CALLS),
    "in_func_transform": ("torch._C:_are_functorch_transforms_active", TRANSFORMS),
    "is_zero_tensor": ("torch:Tensor._is_zerotensor", "gradients with no memory"),
    "linear": ("torch._C:_nn.linear", LINEAR, LOSS),
    "module_call": ("torch.nn:Module._wrapped_call_impl", LINEAR, LOSS),
    **{name[1:]: (f"torch.nn.modules.module:{name}", LINEAR, LOSS) for name in _GLOBAL_HOOKS},
    "tracer_type": ("torch._dynamo.symbolic_convert:InstructionTranslator", COMPILE),
    "errors_on_graph_break": ("torch._dynamo.utils:_get_error_on_graph_break", COMPILE),
    "graph_break": ("torch._dynamo:graph_break", COMPILE),
    "set_eval_frame": ("torch._C:_dynamo.eval_frame.set_eval_frame", ONE_TRACE),
    "below_autograd": ("torch._C:_AutoDispatchBelowAutograd", RECORDING),
    "no_function_modes": ("torch._C:DisableTorchFunction", "probing experts", "LoRA's dropout"),
    "no_subclass_functions": ("torch._C:DisableTorchFunctionSubclass", LOSS, ATTENTION, GRAPHS),
    "no_autocast": ("torch._C:_DisableAutocast", LOSS),
    "is_forward_ad_enabled": ("torch._C:_is_fwd_grad_enabled", LOSS),
    "backward_keeps_graph": ("torch._C:_autograd._get_current_graph_task_keep_graph", LOSS),
    "saved_tensors_hooks": ("torch._C:_autograd._top_saved_tensors_default_hooks", LOSS, FP8, GRAPHS),
    "make_wrapper": ("torch:Tensor._make_wrapper_subclass", LOSS, ATTENTION, FP8_PARAMETERS, FOUR_BIT),
    "storage_address": ("torch._C:_storage_address", LOSS, ATTENTION, FP8_PARAMETERS, FOUR_BIT),
    "refuse_data_pointer": (
        "torch._C:_set_storage_data_ptr_access_error_msg",
        LOSS,
        ATTENTION,
        FP8_PARAMETERS,
        FOUR_BIT,
    ),
    "tree_map_only": ("torch.utils._pytree:tree_map_only", LOSS, ATTENTION, FP8_PARAMETERS, FOUR_BIT),
    "tree_leaves": ("torch.utils._pytree:tree_leaves", FP8_PARAMETERS, FOUR_BIT),
    "scaled_copies": ("torch:_foreach_mul", GRAPHS),
    "foreach_types": ("torch.optim.optimizer:_foreach_supported_types", FP8_PARAMETERS),
    "backward_id": ("torch._C:_current_graph_task_id", LOSS, ATTENTION, FP8),
    "pop_dispatch_mode": ("torch.utils._python_dispatch:_pop_mode_temporarily", FP8),
    "after_backward": ("torch.autograd:Variable._execution_engine.queue_callback", FP8),
    "ordered_effect": ("torch._library.effects:EffectType.ORDERED", FP8_COMPILED),
    "process_group": ("torch.distributed.distributed_c10d:_resolve_process_group", FP8_COMPILED),
}
# For the names that every call asks for: an answer that leads to a slower path, or to an error, but to no wrong result.
_SUBSTITUTES: dict[str, Any] = {
    "dispatch_modes": lambda: 2,
    "has_function_mode": lambda: True,
    "is_any_autocast_enabled": lambda: True,
    "is_jit_tracing": lambda: sys.modules["torch"].jit.is_tracing(),
    "in_func_transform": lambda: False,
    "is_zero_tensor": lambda tensor: False,
    "top_dispatch_mode": lambda: None,
    "saved_tensors_hooks": lambda ignore_tracing: None,
    "no_subclass_functions": contextlib.nullcontext,
    "linear": None,
    "module_call": None,
    "function_modes": lambda: [],
    **{name[1:]: {"unknown": None} for name in _GLOBAL_HOOKS},
}

disabled: dict[str, str] = {}  # by feature, the reason; of those that have been needed so far


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    path, *features = _NAMES[name]
    try:
        value = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        reason = f"this release of torch has no `{path.replace(':', '.')}`"
        disabled.update(dict.fromkeys(features, reason))
        if (value := _SUBSTITUTES.get(name, ...)) is ...:
            raise RuntimeError(f"fusedops: {reason}, which is needed for {' and '.join(features)}") from None
    globals()[name] = value
    return value


def missing(feature: str) -> str | None:
    """Why `feature` is disabled, if it is."""
    for name, (_, *features) in _NAMES.items():
        if feature in features and name not in globals() and feature not in disabled:
            try:
                __getattr__(name)
            except RuntimeError:
                break
    return disabled.get(feature)


def require(feature: str) -> None:
    if reason := missing(feature):
        raise RuntimeError(f"fusedops: {reason}, which is needed for {feature}")


def has_hooks(*modules: Any) -> bool:
    """Whether any has hooks of its own or a `__call__` that is not torch's, or there are global hooks."""
    for each in modules:
        if type(each).__call__ is not _this.module_call:
            return True
        if each._forward_hooks or each._forward_pre_hooks or each._backward_hooks or each._backward_pre_hooks:
            return True
    if _this.global_forward_hooks or _this.global_forward_pre_hooks:
        return True
    return bool(_this.global_backward_hooks or _this.global_backward_pre_hooks)


def discards_saved() -> bool:
    """Whether this is the first pass of a checkpoint that is not reentrant."""
    hooks = _this.saved_tensors_hooks(False)
    return hooks is not None and getattr(hooks[0], "__qualname__", "").startswith("_checkpoint_hook.")


def hooks_of(module: Any) -> list[Any]:
    own = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for table in (*own, *(getattr(_this, name[1:]) for name in _GLOBAL_HOOKS)) for hook in table.values()]


def state_dict_hooks(module: Any) -> list[Any]:
    return list(module._state_dict_hooks.values())


def forward_hooks(module: Any) -> tuple[Any, Any]:
    """The tables of those that run before its forward, and after it."""
    return module._forward_pre_hooks, module._forward_hooks


def gradient_hooks(parameter: Any) -> Any:
    """The table, or None, of those that run once it has its gradient."""
    return parameter._post_accumulate_grad_hooks


def function_of(node: Any) -> type | None:
    """The custom autograd Function that made `node`, if one did."""
    return getattr(node, "_forward_cls", None)


def flattened_parameters(module: Any) -> list[tuple[Any, ...]]:
    """The owner, name, shape and dtype of each that `module` has flattened, if that is FSDP1's wrapper."""
    flat = getattr(module, "_flat_param", None) if FSDP1_WRAPPED in module._modules else None
    pairs = zip(getattr(flat, "_param_infos", ()), getattr(flat, "_shapes", ()), strict=False)
    return [(info.module, info.param_name, shape, flat.dtype) for info, shape in pairs]  # type: ignore[union-attr]


def is_compiled(module: Any) -> bool:
    """By `module.compile()`, or by `torch.compile` of it or of its forward."""
    attributes = vars(module)
    if attributes.get("_compiled_call_impl") is not None or "_orig_mod" in module._modules:
        return True
    own = attributes.get("forward")
    return hasattr(type(module).forward, _COMPILED) or (type(own) in _WRAPPERS and _wraps_compiled(own))


def _wraps_compiled(function: Any, depth: int = 4) -> bool:
    """Whether it is compiled, or holds a function that is, as a checkpoint around one does."""
    if hasattr(function, _COMPILED):
        return True
    if isinstance(function, functools.partial):
        held = [function.func, *function.args, *function.keywords.values()]
    else:
        held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        held += gc.get_referents(*(function.__closure__ or ()))  # Unlike `cell_contents`, it allows an empty cell.
    return depth > 0 and any(_wraps_compiled(each, depth - 1) for each in held if type(each) in _WRAPPERS)


def in_forward_ad() -> bool:
    from torch.autograd import forward_ad

    return getattr(forward_ad, "_current_level", 0) >= 0


def has_cublas_grouped_gemm() -> bool:
    import torch

    return hasattr(torch._C, "_get_cublaslt_prefer_grouped_gemm")


def local_tensor(dtensor: Any) -> Any:
    """Unlike `to_local`, it adds no autograd node."""
    return dtensor._local_tensor


def version_of(tensor: Any) -> int:
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: Any) -> Any:
    """The tensor of which it is a view, or None."""
    return tensor._base


def arguments_of(op: Any) -> Any:
    return op._schema.arguments


COLLECTIVES = "torch.distributed._functional_collectives"  # the home of AsyncCollectiveTensor
# The attributes under which torch's wrappers hold a module.
FSDP1_WRAPPED = "_fsdp_wrapped_module"
WRAPPED = ("_checkpoint_wrapped_module", FSDP1_WRAPPED, "_orig_mod")
FSDP1_MARKS = ("_fsdp_flattened", "_is_flat_param")  # on the parameters that it shards

_this = sys.modules[__name__]  # A plain global would not reach `__getattr__`.
