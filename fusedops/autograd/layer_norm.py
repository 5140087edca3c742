from typing import Any

from torch import Tensor, strided
from torch.compiler import is_dynamo_compiling

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, Sharding, first_order, fp32_under_cuda_autocast
from fusedops.ops import layer_norm


def _needs_no_reordering(x: Any) -> bool:
    """Then allocating like x is quicker. A tracer may be unable to tell, and the kernel refuses what is sparse."""
    return type(x) is Tensor and not is_dynamo_compiling() and (x.layout is not strided or x.is_contiguous())


class LayerNormFunction(Function):
    """The result is contiguous, as torch's is. With `keep_layout` it is laid out as x is, as a hand-written norm's."""

    sharding = Sharding("layer_norm", ("x",), ("weight", "bias"))

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float = 1e-5, keep_layout: bool = False
    ) -> Tensor:
        reorder = not (keep_layout or _needs_no_reordering(x))
        y = layer_norm.forward.on(
            backend_of(x, "layer_norm: x"), x, weight, bias, eps, dtype=fp32_under_cuda_autocast(x), contiguous=reorder
        )
        ctx.save_for_backward(x, weight, bias)
        ctx.eps = eps
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight, bias = ctx.saved_tensors
        gradients = layer_norm.backward.on(backend_of(x), dy, x, weight, bias, ctx.eps, needed=ctx.needs_input_grad)
        return first_order(ctx, gradients, (dy, x, weight))
