"""Logits that are computed when somebody first needs their values, which a cross-entropy does not.

The laziness lies below autograd, in `__torch_dispatch__`. Shapes, `requires_grad`, hooks, views and the graph are
therefore torch's own, and are right whether or not the values exist yet.
"""

import copy
import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_map_only

from .logit_plan import Plan, aten
from .logit_sources import RealSource, Source

# Methods that reach the memory without an ATen operation, or that must give a tensor that stays valid.
_NEED_MEMORY = {
    *(Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__, Tensor.__format__),
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.share_memory_, Tensor.is_shared),
    *(Tensor.__reduce_ex__, Tensor.apply_, Tensor.detach, torch.detach),
    *(Tensor.data.__get__, Tensor.__cuda_array_interface__.__get__),  # type: ignore[attr-defined]
}
# Without autograd, as under inference_mode, these arrive whole instead of as the steps that a plan knows.
_COMPOSITE = (aten.to, aten.type_as, aten.contiguous, aten.reshape, aten.flatten, aten.view_as, aten.narrow)
_CROSS_ENTROPY = inspect.signature(nn.functional.cross_entropy)
_NO_GRADIENT = (
    "the fused loss sends no gradient through the logits, so {} sees only that of their other uses: "
    "patch the model with loss=False to get the loss's too"
)


class LazyLogits(Tensor):
    plan: Plan

    @staticmethod
    def __new__(cls, plan: Plan) -> "LazyLogits":
        layout = plan.layout
        lazy = Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=plan.device
        )
        lazy.plan = plan
        return lazy

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(real(self, "deepcopy"), memo)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            if func is nn.functional.cross_entropy:
                if (loss := _cross_entropy(**_CROSS_ENTROPY.bind(*args, **kwargs).arguments)) is not None:
                    return loss
            elif func is Tensor.register_hook or func is Tensor.retain_grad:
                _expect_gradient(*args, **kwargs)
            if func not in _NEED_MEMORY and all(each in (cls, Tensor) for each in types):
                return func(*args, **kwargs)
            name = func.__self__.__name__ if func == Tensor.data.__get__ else func.__name__  # type: ignore[attr-defined]
            args, kwargs = tree_map_only(cls, lambda lazy: real(lazy, name), (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first: Any = args[0] if args else None
        with DisableTorchFunctionSubclass():
            if type(first) is cls and not first.plan.built:
                if op is aten.detach.default:  # autograd's own, when it saves a result
                    return cls(first.plan)
                if (plan := first.plan.then(op, args[1:], kwargs)) is not None:
                    return cls(plan)
                if op.overloadpacket in _COMPOSITE and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
            name = op.overloadpacket.__name__
            values, options = tree_map_only(cls, lambda lazy: _value(lazy.plan, name), (args, kwargs))
            if type(first) is cls and torch.Tag.inplace_view in op.tags:
                return _change_layout(first, op, values, options)
            return op(*values, **options)


class _Defer(torch.autograd.Function):
    """Gives lazy logits their place in the graph. The fused loss goes round it."""

    @staticmethod
    def forward(ctx: Any, source: Source, *inputs: Tensor) -> Tensor:
        ctx.source = source
        ctx.set_materialize_grads(False)
        return LazyLogits(Plan.of(source))

    @staticmethod
    def backward(ctx: Any, dlogits: Tensor | None) -> Any:
        if dlogits is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, *ctx.source.gradients(dlogits, ctx.needs_input_grad[1:])


def defer(source: Source) -> Tensor:
    return _Defer.apply(source, *source.inputs)


def real(lazy: LazyLogits, reader: str) -> Tensor:
    """A plain view, through which gradients flow."""
    _value(lazy.plan, reader)
    with DisableTorchFunctionSubclass():
        return aten.alias.default(lazy)


def is_fsdp_hook(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed.fsdp")


def _value(plan: Plan, reader: str) -> Tensor:
    where = "in the model's forward" if plan.source.call.running else "after the call"
    return plan.value(f"`{reader}` read the logits {where}")


def _change_layout(lazy: LazyLogits, op: Any, values: Any, options: dict[str, Any]) -> Tensor:
    """For `squeeze_` and its like, which change one tensor's shape and not that of others over the same memory."""
    value = op(aten.alias.default(values[0]), *values[1:], **options)
    lazy.plan = copy.copy(lazy.plan)
    lazy.plan.cache = value
    with torch._C._DisableTorchDispatch():
        lazy.set_(value)
    return lazy


def _expect_gradient(lazy: LazyLogits, hook: Any = None) -> None:
    source = lazy.plan.source
    if is_fsdp_hook(hook):
        if source.call.running:
            source.hooks.append(hook)
    elif not source.call.fused:
        _value(lazy.plan, "retain_grad" if hook is None else "register_hook")  # A loss still to come then uses them.
    elif hook is None:
        raise RuntimeError("fusedops: " + _NO_GRADIENT.format("retain_grad"))
    else:
        warnings.warn("fusedops: " + _NO_GRADIENT.format("a hook on them"), stacklevel=2)


def _gradient_follows_plan(lazy: LazyLogits) -> bool:
    """A plan sees neither `no_grad` nor the backward of an autograd Function, a reentrant checkpoint's included."""
    source = lazy.plan.source
    node: Any = lazy.grad_fn
    if node is None:
        return not (torch.is_grad_enabled() and any(each.requires_grad for each in source.inputs))
    while node is not None and not isinstance(node, BackwardCFunction):
        node = node.next_functions[0][0] if node.next_functions else None
    return getattr(node, "source", None) is source


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **others: Any,
) -> Tensor | None:
    """`F.cross_entropy` on the kernels, or None for what they do not compute. torch then raises its own errors."""
    if not isinstance(input, LazyLogits) or not input.plan.source.call.running:
        return None
    if any(value is not None for value in others.values()) or reduction not in ("mean", "sum", "none"):
        return None
    if type(target) is not Tensor or target.dtype != torch.int64 or target.device != input.device:
        return None
    if input.ndim != 2 or target.shape != input.shape[:1] or not 0 <= label_smoothing <= 1:
        return None
    plan = input.plan
    if plan.built or not plan.source.can_serve_loss() or not _gradient_follows_plan(input):
        plan = Plan.of(RealSource(plan.source.call, real(input, "cross_entropy")))
    loss = plan.loss(target, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing)
    return loss.to(input.device, torch.float32 if torch.is_autocast_enabled(input.device.type) else input.dtype)
