"""Experts whose weights are separate parameters.

The kernels need them stacked. Handing `moe_experts` a stack would keep a second copy of every layer's weights until
backward, so this node saves the parameters themselves and stacks them again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, call, cast_for_gemm, first_order, snapshot, unwatched
from fusedops.ops import moe_experts as op
from fusedops.ops.gemm import Gate
from fusedops.ops.moe_experts import Plan
from fusedops.ops.routing import Routing, route


def stack_gate_up(weights: Sequence[Tensor]) -> Tensor:
    halves = [weight for position, weight in enumerate(weights) if position % 3 != 2]
    return torch.cat(halves).unflatten(0, (len(weights) // 3, -1))


def stack_down(weights: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(weights[2::3]))


class StackedExpertsFunction(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scores: Tensor, index: Tensor, plan: Plan, dtype: torch.dtype, *weights: Tensor
    ) -> Tensor:
        backend = backend_of(x)
        routing = route(backend, index, scores, len(weights) // 3)
        pre, hidden = op.up_forward(backend, x, stack_gate_up(weights), None, None, routing, plan)
        out = backend.empty(x, x.shape, dtype)
        op.down_forward(backend, hidden, stack_down(weights), None, None, routing, plan, out)
        kept: list[Tensor | None] = list(weights)
        if not ctx.needs_input_grad[0]:  # Only x's gradient reads gate and up.
            kept[0::3], kept[1::3] = unwatched(*weights[0::3]), unwatched(*weights[1::3])
        ctx.save_for_backward(x, scores, pre, *routing[:4], *kept)
        ctx.plan = plan
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        x, scores, pre, *rest = ctx.saved_tensors
        routing, weights, backend = Routing(*rest[:4]), rest[4:], backend_of(x)
        needs_dx, needs_dscores, _, _, _, *wanted = ctx.needs_input_grad
        needs_dgate_up = any(wanted[0::3]) or any(wanted[1::3])
        # dpre is always asked for: its GEMM is what turns `pre` back into the hidden values.
        needed = (True, any(wanted[2::3]), False, needs_dscores)
        with torch.no_grad():
            dy = backend.dense_rows(dout.to(x.dtype))
            dpre, ddown, _, dscores = op.down_backward(
                backend, dy, pre, stack_down(weights), None, scores, routing, ctx.plan, needed
            )
            needed = (needs_dx, needs_dgate_up, False, False)
            dx, dgate_up, _, _ = op.up_backward(
                backend, dpre, x, stack_gate_up(weights), None, routing, ctx.plan, needed
            )
            # Each gradient is a view of the stacked one, which autograd adopts without a copy.
            width = weights[0].shape[0]
            dweights: list[Tensor | None] = [None] * len(weights)
            if dgate_up is not None:
                dweights[0::3], dweights[1::3] = dgate_up[:, :width].unbind(), dgate_up[:, width:].unbind()
            if ddown is not None:
                dweights[2::3] = ddown.unbind()
        dweights = [each if flag else None for each, flag in zip(dweights, wanted, strict=True)]
        return first_order(ctx, (dx, dscores, None, None, None, *dweights), (dout, x, scores, *weights))


def stacked_experts(x: Tensor, index: Tensor, scores: Tensor, weights: Sequence[Tensor], activation: str) -> Tensor:
    """As `moe_experts`. `weights` holds gate, up and down of each expert in turn, as nn.Linear lays them out."""
    # Eager experts save the tokens that they gather and the weights that autocast makes, not the originals.
    cast, *weights = cast_for_gemm(x, *weights)
    cast = backend_of(x).dense_rows(snapshot(x, scores, *weights) if cast is x else cast)
    return call(StackedExpertsFunction, cast, scores, index, op.default_plan(Gate(activation)), x.dtype, *weights)
