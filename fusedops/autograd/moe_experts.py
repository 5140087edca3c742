"""The experts as two autograd nodes, which meet at the pre-activations.

Only the second saves those, so they are freed before the first allocates the largest gradient, that of gate_up.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops import _torch
from fusedops.arrays.torch import backend_of
from fusedops.autograd.autotune import tuning
from fusedops.autograd.function import Function, call, cast_for_gemm, first_order, mark_outputs, snapshot, unwatched
from fusedops.ops import moe_experts as op
from fusedops.ops.checks import check
from fusedops.ops.gemm import Gate
from fusedops.ops.moe_experts import Plan
from fusedops.ops.routing import Routing, route


def _backend(tensor: Tensor, plan: Plan) -> Any:
    return tuning(backend_of(tensor)) if plan.autotune else backend_of(tensor)


def _reads_tokens(gate_up: Tensor, weights: Tensor | None) -> bool:
    return gate_up.requires_grad or (weights is not None and weights.requires_grad)


class ExpertsUpFunction(Function):
    """(pre, hidden). The gradient of both comes back through `pre`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate_up: Tensor, bias: Tensor | None, weights: Tensor | None, routing: Routing, plan: Plan
    ) -> tuple[Tensor, Tensor]:
        outputs = op.up_forward(_backend(x, plan), x, gate_up, bias, weights, routing, plan)
        needed = ctx.needs_input_grad
        saved_x = x if _reads_tokens(gate_up, weights) else unwatched(x)[0]
        saved_gate_up = gate_up if needed[0] or needed[3] else unwatched(gate_up)[0]
        ctx.save_for_backward(saved_x, saved_gate_up, weights, *routing[:4])
        ctx.plan = plan
        mark_outputs(ctx, outputs, (True, False))
        return outputs

    @staticmethod
    def backward(ctx: Any, dpre: Tensor, _: Tensor | None) -> Any:
        x, gate_up, weights, *routing = ctx.saved_tensors
        backend, needed = _backend(x, ctx.plan), ctx.needs_input_grad[:4]
        gradients = op.up_backward(backend, dpre, x, gate_up, weights, Routing(*routing), ctx.plan, needed)
        return first_order(ctx, gradients, (dpre, x, gate_up, weights))


class ExpertsDownFunction(Function):
    """Unless it is being traced, its forward leaves the result for the caller to fill.

    Saved tensors are packed only once a forward has returned, and checkpointing stops its second run at the last of
    them. GEMMs launched inside would be run again for nothing.
    """

    @staticmethod
    def forward(
        ctx: Any,
        pre: Tensor,
        down: Tensor,
        bias: Tensor | None,
        weights: Tensor | None,
        addend: Tensor | None,
        hidden: Tensor,
        routing: Routing,
        plan: Plan,
        dtype: torch.dtype,
        traced: bool,
    ) -> Tensor:
        backend = backend_of(pre)
        out = backend.empty(pre, (routing.row_of_slot.shape[0], down.shape[1]), dtype)
        if traced:
            op.down_forward(backend, hidden, down, bias, addend, routing, plan, out)
        needed = ctx.needs_input_grad
        ctx.save_for_backward(pre if needed[0] or needed[3] else hidden, down, bias, weights, *routing[:4])
        ctx.plan = plan
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        activations, down, bias, weights, *routing = ctx.saved_tensors
        backend, needed = _backend(activations, ctx.plan), ctx.needs_input_grad
        dy = backend.dense_rows(dout if dout.dtype == down.dtype else dout.to(down.dtype))
        gradients = op.down_backward(
            backend, dy, activations, down, bias, weights, Routing(*routing), ctx.plan, needed[:4]
        )
        return first_order(ctx, (*gradients, dout if needed[4] else None), (dout, activations, down, weights))


def apply_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    index: Tensor,
    weights: Tensor,
    plan: Plan,
    dtype: torch.dtype,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    addend: Tensor | None = None,
    scatter: bool = False,
) -> Tensor:
    """For arguments that have been cast and checked. The result has `dtype`."""
    backend = _backend(x, plan)
    # Eager experts save the rows that they gather from these, and the caller may write to the originals.
    trained = x, gate_up, down, weights, gate_up_bias, down_bias, addend
    kept, down_bias = snapshot(weights, *trained), snapshot(down_bias, *trained)
    before, after = (kept, None) if plan.scales_input else (None, kept)
    x = backend.dense_rows(snapshot(x, gate_up, before) if _reads_tokens(gate_up, before) else x)
    routing = route(backend, index, weights.detach() if backend.traced else weights, down.shape[0], needs_slots=scatter)
    # Even under no_grad the Functions are needed to refuse forward-mode AD, and to guard an exported graph.
    if not torch.is_grad_enabled() and not _torch.in_forward_ad() and not backend.traced:
        hidden = op.up_forward(backend, x, gate_up, gate_up_bias, before, routing, plan)[1]
        out = backend.empty(x, x.shape, dtype)
    else:
        pre, hidden = call(ExpertsUpFunction, x, gate_up, gate_up_bias, before, routing, plan)
        out = call(
            ExpertsDownFunction, pre, down, down_bias, after, addend, hidden, routing, plan, dtype, backend.traced
        )
        if backend.traced:
            return out
    return op.down_forward(backend, hidden, down, down_bias, addend, routing, plan, out)


def moe_experts(
    x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, weights: Tensor, biases: Sequence[Any], gate: Gate
) -> Tensor:
    dtype = x.dtype  # Eager sums the experts' results into zeros like x, whatever autocast made of the GEMMs.
    x, gate_up, down, *biases = cast_for_gemm(x, gate_up, down, *biases)
    check(backend_of(x, "moe_experts: x"), "moe_experts", x, gate_up, down, index, weights, *biases, *gate)
    return apply_experts(x, gate_up, down, index, weights, op.default_plan(gate), dtype, *biases)
