from typing import Any

import torch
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
        dtype: torch.dtype | None = None,
    ) -> tuple[Tensor, Tensor]:
        y, summed = add_rms_norm.forward.on(
            backend_of(x, "add_rms_norm: x"),
            x,
            residual,
            weight,
            eps,
            offset=offset,
            weight_in_fp32=weight_in_fp32,
            dtype=dtype,
        )
        ctx.save_for_backward(summed, weight)
        ctx.eps, ctx.offset, ctx.dtypes = eps, offset, (x.dtype, residual.dtype)
        mark_outputs(ctx, (y, summed), (True, x.requires_grad or residual.requires_grad))
        return y, summed

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dsum: Tensor | None) -> Any:
        summed, weight = ctx.saved_tensors
        needs_x, needs_residual, needs_weight = ctx.needs_input_grad[:3]
        dx, dresidual, dweight = dsum, dsum, None
        narrow = 0 if ctx.dtypes[0] != summed.dtype else 1  # the term whose gradient autograd might have to cast
        if dy is not None and ctx.dtypes[narrow] != summed.dtype and ctx.needs_input_grad[narrow]:
            needed = (ctx.needs_input_grad[1 - narrow], needs_weight)
            wide, copy, dweight = add_rms_norm.backward_mixed(
                backend_of(summed), dy, dsum, summed, weight, ctx.eps, ctx.offset, needed, ctx.dtypes[narrow]
            )
            dx, dresidual = (wide, copy) if narrow else (copy, wide)
        elif dy is not None:
            needed = (needs_x or needs_residual, needs_weight)
            dx, dweight = add_rms_norm.backward.on(
                backend_of(summed), dy, dsum, summed, weight, ctx.eps, offset=ctx.offset, needed=needed
            )
            dresidual = dx
        gradients = (dx if needs_x else None, dresidual if needs_residual else None, dweight)
        return first_order(ctx, gradients, (dy, dsum, summed, weight))
