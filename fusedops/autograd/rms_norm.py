from typing import Any

from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, Sharding, first_order
from fusedops.ops import rms_norm


class RMSNormFunction(Function):
    sharding = Sharding("rms_norm", ("x",), ("weight",))

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, eps: float = 1e-6, offset: float = 0.0, weight_in_fp32: bool = False
    ) -> Tensor:
        y = rms_norm.forward.on(
            backend_of(x, "rms_norm: x"), x, weight, eps, offset=offset, weight_in_fp32=weight_in_fp32
        )
        ctx.save_for_backward(x, weight)
        ctx.eps, ctx.offset = eps, offset
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        gradients = rms_norm.backward.on(
            backend_of(x), dy, x, weight, ctx.eps, offset=ctx.offset, needed=ctx.needs_input_grad
        )
        return first_order(ctx, gradients, (dy, x, weight))
