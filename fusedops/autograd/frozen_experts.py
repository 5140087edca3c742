"""Frozen experts with adapters, for plain tensors and no tracer. As in lora.py, the caller fills the result."""

from typing import Any

from torch import Tensor

from fusedops.arrays.torch import DIRECT
from fusedops.autograd.function import Function, copy_to_save, first_order
from fusedops.autograd.lora import join_weights, split_weights
from fusedops.ops import frozen_experts as op
from fusedops.ops.frozen_experts import Experts, Factors
from fusedops.ops.routing import Routing, route

_FIRST_MATRIX = 4  # among the Function's arguments


class _FrozenExpertsFunction(Function):
    @staticmethod
    def forward(ctx: Any, call: list[Any], x: Tensor, weights: Tensor, addend: Any, *matrices: Tensor) -> Tensor:
        """Appends to `call` what its caller needs."""
        (experts, routing, dtype), needed = call, ctx.needs_input_grad
        x, last_up = DIRECT.dense_rows(x), _FIRST_MATRIX + 2 * len(experts.up.adapters)
        ctx.needed = *needed[1:3], any(needed[_FIRST_MATRIX:last_up]), any(needed[last_up:])
        pre, hidden, up, down = op.up_forward(DIRECT, x, experts, routing)
        call += hidden, down
        layers, dense = split_weights(experts[:2])
        ctx.experts, ctx.matrices = experts._replace(up=layers[0], down=layers[1]), matrices
        # Eager experts save the rows that they gather, so the caller may write to x and to the weights.
        reads_x = ctx.needed[2] or (needed[2] and experts.plan.scales_input)
        ctx.save_for_backward(
            copy_to_save(x) if reads_x else x.data, weights.data, pre, *up, *down, *routing[:4], *dense
        )
        return DIRECT.empty(x, x.shape, dtype)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        x, weights, pre, *saved = ctx.saved_tensors
        factors, routing = (Factors(*saved[:3]), Factors(*saved[3:6])), Routing(*saved[6:10])
        up, down = join_weights(ctx.experts[:2], saved[10:])
        experts = ctx.experts._replace(up=up, down=down)
        dy = DIRECT.dense_rows(dout.to(pre.dtype))
        dx, dweights, *gradients = op.backward(DIRECT, dy, x, weights, pre, experts, factors, routing, ctx.needed)
        daddend = dout if ctx.needs_input_grad[3] else None
        return first_order(ctx, (None, dx, dweights, daddend, *gradients), (dout, x, *ctx.matrices))


def frozen_experts(
    x: Tensor, index: Tensor, weights: Tensor, experts: Experts, dtype: Any, addend: Tensor | None = None
) -> Tensor:
    """For arguments that have been cast and checked. The result has `dtype`."""
    routing = route(DIRECT, index, weights, experts.down.weight.shape[0])
    matrices = [adapter[factor] for layer in experts[:2] for factor in (0, 1) for adapter in layer.adapters]
    call: list[Any] = [experts, routing, dtype]
    out = _FrozenExpertsFunction.apply_in_c(call, x, weights, addend, *matrices)
    op.down_forward(DIRECT, call[3], experts, call[4], addend, routing, out)
    return out
