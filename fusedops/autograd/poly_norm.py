from typing import Any

from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, Sharding, first_order, fp32_under_cuda_autocast, unwatched
from fusedops.ops import poly_norm


class PolyNormFunction(Function):
    sharding = Sharding("poly_norm", ("x",), ("weight", "bias"))

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-6) -> Tensor:
        y = poly_norm.forward.on(backend_of(x, "poly_norm: x"), x, weight, bias, eps, dtype=fp32_under_cuda_autocast(x))
        ctx.save_for_backward(x, weight, *unwatched(bias))
        ctx.eps = eps
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight, bias = ctx.saved_tensors
        gradients = poly_norm.backward.on(backend_of(x), dy, x, weight, bias, ctx.eps, needed=ctx.needs_input_grad)
        return first_order(ctx, gradients, (dy, x, weight))
