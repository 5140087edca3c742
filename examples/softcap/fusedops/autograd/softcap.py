from typing import Any

from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, Sharding, first_order
from fusedops.ops import softcap


class SoftcapFunction(Function):
    sharding = Sharding("softcap", ("x",), elementwise=True)  # Without this it would refuse DTensors.

    @staticmethod
    def forward(ctx: Any, x: Tensor, cap: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.cap = cap
        return softcap.forward.on(backend_of(x, "softcap: x"), x, cap)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (x,) = ctx.saved_tensors
        dx = softcap.backward.on(backend_of(x), dy, x, ctx.cap)
        return first_order(ctx, (dx,), (dy, x))  # This makes a second derivative raise an error.
