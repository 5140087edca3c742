from typing import Any

from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, first_order
from fusedops.ops import gated_activation, rms_norm


class GatedRMSNormFunction(Function):
    """rms_norm(x, weight) * activation(gate). Backward norms x again, which costs less than holding the result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, gate: Tensor, eps: float, activation: str) -> Tensor:
        backend = backend_of(x, "gated_rms_norm: x")
        normed = rms_norm.forward.on(backend, x, weight, eps, weight_in_fp32=True)
        ctx.save_for_backward(x, weight, gate)
        ctx.eps, ctx.activation = eps, activation
        return gated_activation.forward.on(backend_of(gate), gate, normed, activation)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (x, weight, gate), needed = ctx.saved_tensors, ctx.needs_input_grad
        normed = rms_norm.forward.on(backend_of(x), x, weight, ctx.eps, weight_in_fp32=True)
        dgate, dnormed = gated_activation.backward.on(
            backend_of(gate), dy, gate, normed, ctx.activation, needed=(needed[2], needed[0] or needed[1])
        )
        del normed  # dx can take its memory.
        dx = dweight = None
        if dnormed is not None:
            dx, dweight = rms_norm.backward.on(backend_of(x), dnormed, x, weight, ctx.eps, needed=needed)
        return first_order(ctx, (dx, dweight, dgate), (dy, x, weight, gate))
