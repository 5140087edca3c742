from typing import Any

from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, call, cast_for_gemm, first_order
from fusedops.ops import causal_conv1d


class CausalConv1dFunction(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, cu_seqlens: Tensor | None
    ) -> Tensor:
        backend = backend_of(x, "causal_conv1d: x")
        y = causal_conv1d.forward.on(backend, x, weight, bias, activation=activation, cu_seqlens=cu_seqlens)
        ctx.save_for_backward(x, weight, bias, cu_seqlens)
        ctx.activation = activation
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight, bias, cu_seqlens = ctx.saved_tensors
        options = {"activation": ctx.activation, "cu_seqlens": cu_seqlens, "needed": ctx.needs_input_grad}
        backend = backend_of(x)
        gradients = causal_conv1d.backward.on(backend, backend.dense_rows(dy), x, weight, bias, **options)
        return first_order(ctx, gradients, (dy, x, weight, bias))


def apply(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, cu_seqlens: Tensor | None) -> Tensor:
    if x.ndim == 3 and x.stride(2) > 1:  # One copy is faster than reading across the channels in both passes.
        x = x.contiguous()
    return call(CausalConv1dFunction, *cast_for_gemm(x, weight, bias), activation, cu_seqlens)
