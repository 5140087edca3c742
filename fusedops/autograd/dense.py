from typing import Any

import torch
from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Casts, Function, call, cast_with_masters, first_order, mark_outputs, unwatched
from fusedops.ops import dense


class LinearFunction(Function):
    """The results of one or more linear layers of one x, given as weight, bias, weight, ..."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, casts: Casts, *parameters: Tensor | None) -> tuple[Tensor, ...]:
        parameters, ctx.dtype = casts or parameters, torch.float32 if casts else None
        weights, needed = parameters[::2], ctx.needs_input_grad
        outputs = tuple(dense.forward(backend_of(x), x, parameters))
        ctx.save_for_backward(x if any(needed[2::2]) else None, *(weights if needed[0] else unwatched(*weights)))
        if len(outputs) > 1:
            trained = (True,) if needed[0] else [needed[at] or needed[at + 1] for at in range(2, len(needed), 2)]
            mark_outputs(ctx, outputs, trained)
        return outputs

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> Any:
        x, *weights = ctx.saved_tensors
        needed = ctx.needs_input_grad[:1] + ctx.needs_input_grad[2:]
        dx, *dparameters = dense.backward(backend_of(weights[0]), dys, x, weights, needed, ctx.dtype)
        return first_order(ctx, (dx, None, *dparameters), (*dys, x, *weights))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    return call(LinearFunction, *cast_with_masters(x, weight, bias))[0]
