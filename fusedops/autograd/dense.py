from typing import Any

from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, call, cast_for_gemm, first_order, mark_outputs, unwatched
from fusedops.ops import dense


class LinearFunction(Function):
    """The results of one or more linear layers of one x, given as weight, bias, weight, ..."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor | None) -> tuple[Tensor, ...]:
        weights, needed = parameters[::2], ctx.needs_input_grad
        outputs = tuple(dense.forward(backend_of(x), x, parameters))
        ctx.save_for_backward(x if any(needed[1::2]) else None, *(weights if needed[0] else unwatched(*weights)))
        if len(outputs) > 1:
            trained = (True,) if needed[0] else [needed[at] or needed[at + 1] for at in range(1, len(needed), 2)]
            mark_outputs(ctx, outputs, trained)
        return outputs

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> Any:
        x, *weights = ctx.saved_tensors
        gradients = dense.backward(backend_of(weights[0]), dys, x, weights, ctx.needs_input_grad)
        return first_order(ctx, tuple(gradients), (*dys, x, *weights))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    return call(LinearFunction, *cast_for_gemm(x, weight, bias))[0]
