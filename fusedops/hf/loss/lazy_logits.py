"""Logits that are computed when somebody first needs their values, which a cross-entropy does not.

The laziness lies below autograd, in `__torch_dispatch__`. Shapes, `requires_grad`, hooks, views and the graph are
therefore torch's own, and are right whether or not the values exist yet.
"""

import copy
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from fusedops import _torch
from fusedops.autograd.function import cast_for_gemm, first_order
from fusedops.functional.losses import cross_entropy
from fusedops.hf.loss.logit_plan import Plan, aten, replay
from fusedops.hf.loss.logit_sources import Call, HeadSource, Operands, RealSource, Source, inside_function
from fusedops.nn import zero

# Methods that reach the memory without an ATen operation, or that must give a tensor that stays valid.
_NEED_MEMORY = {
    *(Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__, Tensor.__format__),
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.share_memory_, Tensor.is_shared),
    *(Tensor.__reduce_ex__, Tensor.apply_, Tensor.detach, torch.detach, aten.detach, aten.detach.default),
    getattr(Tensor, "const_data_ptr", Tensor.data_ptr),  # not in torch 2.11
    *(Tensor.data.__get__, Tensor.__cuda_array_interface__.__get__),  # type: ignore[attr-defined]
}
# Without autograd, as under inference_mode, these arrive whole instead of as the steps that a plan knows.
_COMPOSITE = (aten.to, aten.type_as, aten.contiguous, aten.reshape, aten.flatten, aten.view_as, aten.narrow)
_RESCALINGS = "fusedops"  # in a node's metadata: the hooks that only scale its gradient
_NO_MEMORY = "fusedops: lazy logits have no memory to point to. Pass `logits.clone()`, which is a plain tensor"


class LazyLogits(Tensor):
    plan: Plan
    operands: Operands | None  # None in those that autograd saves

    @staticmethod
    def __new__(cls, plan: Plan, operands: Operands | None) -> "LazyLogits":
        layout = plan.layout
        lazy = _torch.make_wrapper(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=plan.device
        )
        # C++ that goes round the dispatcher, such as `to_dlpack`, gets an error instead of a null pointer.
        _torch.refuse_data_pointer(_torch.storage_address(lazy), _NO_MEMORY)
        lazy.plan, lazy.operands = plan, operands
        plan.source.logits.append(weakref.ref(lazy))
        return lazy

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        """Whoever has the node can hook it or ask for its gradient. DDP, Dynamo and ZeRO only check for one."""
        reader = (caller := sys._getframe(1)).f_globals.get("__name__", "")
        if not (reader.startswith("torch.") or zero.is_hooking_outputs(caller)) or reader.startswith("torch.autograd"):
            _observe(self)
        return _node(self)

    def detach(self) -> Tensor:
        """ZeRO-3 detaches each module's output inside a Function, whose result takes its place. That can stay lazy."""
        if zero.is_marking_output(sys._getframe(1)) and not self.plan.built:
            return LazyLogits(self.plan, self.operands)
        return Tensor.detach(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(real(self, "deepcopy"), memo)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _torch.no_subclass_functions():
            if func is nn.functional.cross_entropy:
                if (loss := _cross_entropy(*args, **kwargs)) is not None:
                    return loss
            elif func is Tensor.register_hook and zero.is_output_hook(args[1]):
                args[0].plan.source.rescaled = True
                _node(args[0]).metadata.setdefault(_RESCALINGS, []).append(args[1])
            elif func is Tensor.register_hook and not is_fsdp_hook(args[1]):
                _observe(args[0])
            elif func is torch.autograd.grad:
                _torch.tree_map_only(cls, _observe, args[1:])
            elif func == Tensor.data.__set__:  # type: ignore[attr-defined]
                return _become(args[0], real(args[1], "data").data if type(args[1]) is cls else args[1].data)
            if func not in _NEED_MEMORY and all(each in (cls, Tensor) for each in types):
                return func(*args, **kwargs)
            name = func.__self__.__name__ if func == Tensor.data.__get__ else func.__name__  # type: ignore[attr-defined]
            args, kwargs = _torch.tree_map_only(cls, lambda lazy: real(lazy, name), (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first: Any = args[0] if args else None
        with _torch.no_subclass_functions():
            if type(first) is cls and not first.plan.built:
                if op is aten.detach.default:  # autograd's own, when it saves a result
                    return cls(first.plan, None if first.plan.source.call.running else first.operands)
                if (plan := first.plan.then(op, args[1:], kwargs)) is not None:
                    # tanh needs its result if a Function sends zeros back, or a checkpoint drops what it recomputed.
                    if plan.formula.cap is not None and (inside_function() or _torch.backward_id() >= 0):
                        plan.source.pin()
                    return cls(plan, first.operands)
                if op.overloadpacket in _COMPOSITE and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
            name = op.overloadpacket.__name__
            values, options = _torch.tree_map_only(cls, lambda lazy: _value(lazy.plan, name), (args, kwargs))
            if type(first) is cls and torch.Tag.inplace_view in op.tags:
                return _become(first, op(aten.alias.default(values[0]), *values[1:], **options))
            return op(*values, **options)


class _Defer(torch.autograd.Function):
    """Gives lazy logits their place in the graph."""

    @staticmethod
    def forward(ctx: Any, source: Source, *inputs: Tensor) -> Tensor:
        ctx.source = source
        ctx.save_for_backward(*source.saved(ctx.needs_input_grad[1:]))
        ctx.set_materialize_grads(False)
        return LazyLogits(Plan.of(source), source.operands())

    @staticmethod
    def backward(ctx: Any, dlogits: Tensor | None) -> Any:
        source = ctx.source
        if not _torch.backward_keeps_graph():
            source.pinned, source.backward_to_come = None, False
        if dlogits is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, *source.gradients(dlogits, ctx.needs_input_grad[1:], *ctx.saved_tensors)


class _Route(torch.autograd.Function):
    """Sends the loss's gradient through the logits if anybody could see it there, and else to the fused loss."""

    @staticmethod
    def forward(ctx: Any, fused: Tensor, logits: LazyLogits, labels: Tensor, options: dict[str, Any]) -> Tensor:
        ctx.fused, ctx.source, ctx.steps, ctx.options = fused, logits.plan.source, logits.plan.steps, options
        ctx.save_for_backward(labels)
        ctx.set_materialize_grads(False)
        return fused.detach()

    @staticmethod
    def backward(ctx: Any, dloss: Tensor | None) -> Any:
        if dloss is None:
            return None, None, None, None
        if not _is_observed(ctx.source):
            # The logits' gradient is linear in the loss's, so a hook that would scale that one can scale this.
            for node in _nodes_from(ctx.next_functions[1][0]) if ctx.source.rescaled else ():
                for hook in node.metadata.get(_RESCALINGS, ()):
                    dloss = hook(dloss)
            return dloss, None, None, None
        logits = replay(ctx.source, ctx.steps, "the logits' gradient was asked for").requires_grad_()
        with torch.enable_grad():
            loss = cross_entropy(logits, *ctx.saved_tensors, **ctx.options)
        (dlogits,) = torch.autograd.grad(loss, logits, dloss.to(loss.device))
        return first_order(ctx, (None, dlogits), (dloss, ctx.fused))


def defer(call: Call, *inputs: Tensor, private: int = 0) -> Tensor:
    """Lazy logits, from real ones or from the head's input, weight and perhaps bias.

    Nobody else holds the first `private` of them.
    """
    is_head = len(inputs) > 1
    operands = Operands(cast_for_gemm(*inputs) if is_head else inputs, [None] * private + [*inputs[private:]])
    source = HeadSource(call, operands, len(inputs[1])) if is_head else RealSource(call, operands, inputs[0].shape[-1])
    return _Defer.apply(source, *operands.tensors)


def real(lazy: LazyLogits, reader: str) -> Tensor:
    """A plain view, through which gradients flow."""
    _value(lazy.plan, reader)
    with _torch.no_subclass_functions():
        return aten.alias.default(lazy)


def is_fsdp_hook(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed.fsdp")


def _value(plan: Plan, reader: str) -> Tensor:
    where = "in the model's forward" if plan.source.call.running else "after the call"
    return plan.value(f"`{reader}` read the logits {where}")


def _become(lazy: LazyLogits, value: Tensor) -> Tensor:
    """For `squeeze_`, `.data = ` and their like, which change one tensor and not others over the same memory."""
    lazy.plan = plan = copy.copy(lazy.plan)
    plan.base, plan.cache, plan.layout, plan.device = None, value, value, value.device
    with torch.inference_mode(lazy.is_inference()):
        lazy.data = LazyLogits(plan, None)
    return lazy


def _node(lazy: LazyLogits) -> Any:
    with _torch.no_subclass_functions():
        return Tensor.grad_fn.__get__(lazy)  # type: ignore[union-attr]


def _observe(lazy: LazyLogits) -> None:
    lazy.plan.source.observed = True
    lazy.plan.source.pin()


def _is_observed(source: Source) -> bool:
    with _torch.no_subclass_functions():  # `backward(inputs=...)` sets `retains_grad` too.
        return source.observed or any((lazy := each()) is not None and lazy.retains_grad for each in source.logits)


def _gradient_follows_plan(lazy: LazyLogits) -> bool:
    """False if `no_grad` or a custom autograd Function lies between the head and `lazy`: a plan records neither."""
    source, node = lazy.plan.source, _node(lazy)
    if node is None:
        return not (torch.is_grad_enabled() and any(each.requires_grad for each in source.inputs))
    *steps, last = _nodes_from(node)
    for marker in filter(zero.is_marker, steps):
        marker.set_materialize_grads(False)  # or it would turn the loss's None into zeros as large as the logits
    return getattr(last, "source", None) is source


def _nodes_from(node: Any) -> Iterator[Any]:
    """Towards the head, as far as the first custom Function that may change the gradient."""
    output = 0  # of `node`. DDP's has one for each of its inputs.
    while node is not None:
        yield node
        if isinstance(node, BackwardCFunction) and not (zero.is_marker(node) or _is_ddps(node)):
            return
        edges = node.next_functions[output if _is_ddps(node) else 0 :]
        node, output = edges[0] if edges else (None, 0)


def _is_ddps(node: Any) -> bool:
    """Whether it is the node that DDP puts on a model's outputs to find unused parameters. It passes gradients on."""
    return getattr(_torch.function_of(node), "__module__", None) == nn.parallel.DistributedDataParallel.__module__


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
    plan, call = input.plan, input.plan.source.call
    if reason := call.refusal():
        call.obstacle = call.obstacle or reason
        return None
    options: Any = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    if plan.built or not _gradient_follows_plan(input):
        loss = cross_entropy(real(input, "cross_entropy"), target, **options)
    elif (loss := plan.loss(target, **options)).requires_grad:
        loss = _Route.apply(loss, input, target, options)
    call.fused = True
    return loss.to(input.device, torch.float32 if torch.is_autocast_enabled(input.device.type) else input.dtype)
