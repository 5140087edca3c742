from typing import Any

import torch
from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, Sharding, first_order, mark_outputs
from fusedops.ops import add_rms_norm, rms_norm


class ResidualNormFunction(Function):
    """(rms_norm(x), x), so that the norm's backward kernel adds the gradient that comes by way of the second.

    That one is a view, which autograd does not allow to be written to. With `copy`, backward reads a copy of x, so x
    may be. The copy is a third output, which keeps it in the graph: a second derivative then raises.
    """

    sharding = Sharding("rms_norm", ("x",), ("weight",))

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        eps: float,
        offset: float,
        weight_in_fp32: bool,
        copy: bool = False,
        dtype: torch.dtype | None = None,
    ) -> tuple[Tensor, ...]:
        outputs = (
            rms_norm.forward.on(
                backend_of(x), x, weight, eps, offset=offset, weight_in_fp32=weight_in_fp32, dtype=dtype
            ),
            x.view_as(x),
        )
        kept = x.clone() if copy else x
        ctx.save_for_backward(kept, weight)
        ctx.eps, ctx.offset = eps, offset
        mark_outputs(ctx, outputs, (True, True))
        return (*outputs, kept) if copy else outputs

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dresidual: Tensor | None, *unused: Tensor | None) -> Any:
        x, weight = ctx.saved_tensors
        gradients = dresidual, None
        if dy is not None:
            needed = ctx.needs_input_grad
            gradients = add_rms_norm.backward.on(
                backend_of(x), dy, dresidual, x, weight, ctx.eps, offset=ctx.offset, needed=needed
            )
        return first_order(ctx, gradients, (dy, dresidual, x, weight))
