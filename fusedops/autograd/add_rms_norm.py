from typing import Any

from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, Sharding, first_order, mark_outputs
from fusedops.ops import add_rms_norm


class AddRMSNormFunction(Function):
    sharding = Sharding("add_rms_norm", ("x", "residual"), ("weight",))

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor,
        weight: Tensor | None,
        eps: float = 1e-6,
        offset: float = 0.0,
        weight_in_fp32: bool = False,
    ) -> tuple[Tensor, Tensor]:
        y, summed = add_rms_norm.forward.on(
            backend_of(x, "add_rms_norm: x"), x, residual, weight, eps, offset=offset, weight_in_fp32=weight_in_fp32
        )
        ctx.save_for_backward(summed, weight)
        ctx.eps, ctx.offset = eps, offset
        mark_outputs(ctx, (y, summed), (True, x.requires_grad or residual.requires_grad))
        return y, summed

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dsum: Tensor | None) -> Any:
        summed, weight = ctx.saved_tensors
        needs_x, needs_residual, needs_weight = ctx.needs_input_grad[:3]
        dx, dweight = dsum, None
        if dy is not None:
            needed = (needs_x or needs_residual, needs_weight)
            dx, dweight = add_rms_norm.backward.on(
                backend_of(summed), dy, dsum, summed, weight, ctx.eps, offset=ctx.offset, needed=needed
            )
        gradients = (dx if needs_x else None, dx if needs_residual else None, dweight)
        return first_order(ctx, gradients, (dy, dsum, summed, weight))
