from typing import Any

from torch import Tensor

from fusedops.autograd.function import (
    Function,
    call,
    cast_for_gemm,
    first_order,
    gemm_operands,
    leave_unused_gradients_none,
    unwatched,
)
from fusedops.ops import dense


class LinearFunction(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = dense.forward(x, weight, bias)
        ctx.save_for_backward(*gemm_operands(ctx, x, weight))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        return first_order(ctx, dense.backward(dy, x, weight, needed=ctx.needs_input_grad), (dy, x, weight))


class SharedInputFunction(Function):
    """Several linear layers of one x, given as weight, bias, weight, ... Backward sums dx inside the products."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor | None) -> tuple[Tensor, ...]:
        weights, needed = parameters[::2], ctx.needs_input_grad
        outputs = tuple([dense.forward(x, *parameters[at : at + 2]) for at in range(0, len(parameters), 2)])
        ctx.save_for_backward(x if any(needed[1::2]) else None, *(weights if needed[0] else unwatched(*weights)))
        ctx.x_shape = x.shape
        differentiable = [needed[0] or needed[at] or needed[at + 1] for at in range(1, len(needed), 2)]
        leave_unused_gradients_none(ctx, outputs, differentiable)
        return outputs

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> Any:
        x, *weights = ctx.saved_tensors
        gradients = dense.backward_shared(dys, x, ctx.x_shape, weights, ctx.needs_input_grad)
        return first_order(ctx, gradients, (*dys, x, *weights))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    return call(LinearFunction, *cast_for_gemm(x, weight, bias))
