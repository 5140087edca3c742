from typing import Any

from torch import Tensor

from fusedops.autograd.function import Function, call, cast_for_products, first_order
from fusedops.ops import dense


class LinearFunction(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = dense.forward(x, weight, bias)
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        return first_order(ctx, dense.backward(dy, x, weight, needed=ctx.needs_input_grad), (dy, x, weight))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    return call(LinearFunction, *cast_for_products(x, weight, bias))
