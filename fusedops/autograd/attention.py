from typing import Any

from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, call, cast_for_gemm, first_order
from fusedops.ops import attention
from fusedops.ops.attention import Forward, Mask
from fusedops.ops.checks import check


class AttentionFunction(Function):
    """Takes the results of `numbers` and `make_mask` in ops/attention.py, which a model's layers can share."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        scale: float,
        softcap: float,
        spans: Tensor,
        bounds: Tensor | None,
    ) -> Tensor:
        y, log_sums, _ = attention.forward_masked(backend_of(q), q, k, v, sinks, scale, softcap, Mask(spans, bounds))
        ctx.save_for_backward(q, k, v, sinks, y, log_sums, spans, bounds)
        ctx.scale, ctx.softcap = scale, softcap
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        q, k, v, sinks, y, log_sums, spans, bounds = ctx.saved_tensors
        inputs, kept = (q, k, v, sinks, ctx.scale, ctx.softcap), Forward(y, log_sums, Mask(spans, bounds))
        gradients = attention.backward_masked(backend_of(dy), dy, inputs, kept, ctx.needs_input_grad)
        return first_order(ctx, gradients, (dy, q, k, v, sinks))


def apply(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    scale: float | None,
    softcap: float | None,
    causal: bool,
    window: int | None,
    cu_seqlens: Tensor | None,
    key_ranges: Tensor | None,
) -> Tensor:
    backend = backend_of(q, "attention: q")
    inputs = *cast_for_gemm(q, k, v), sinks, *attention.numbers(q, scale, softcap)
    check(backend, "attention", *inputs, cu_seqlens, key_ranges)
    return call(AttentionFunction, *inputs, *attention.make_mask(backend, q, causal, window, cu_seqlens, key_ranges))
