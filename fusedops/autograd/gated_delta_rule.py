from typing import Any

from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, call, cast_for_gemm, first_order, snapshot
from fusedops.ops import gated_delta_rule


class GatedDeltaRuleFunction(Function):
    """Takes the result of `checked` in ops/gated_delta_rule.py."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        cu_seqlens: Tensor | None,
        scale: float,
        normalize_qk: bool,
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, g, beta, cu_seqlens)
        ctx.scale, ctx.normalize_qk = scale, normalize_qk
        return gated_delta_rule.forward_checked(backend_of(q), (q, k, v, g, beta, cu_seqlens, scale, normalize_qk))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        inputs = *ctx.saved_tensors, ctx.scale, ctx.normalize_qk
        gradients = gated_delta_rule.backward_checked(backend_of(dy), dy, inputs, ctx.needs_input_grad)
        return first_order(ctx, gradients, (dy, *inputs[:5]))


def apply(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    normalize_qk: bool,
    cu_seqlens: Tensor | None,
) -> Tensor:
    backend = backend_of(q, "gated_delta_rule: q")
    inputs = gated_delta_rule.checked(backend, (*cast_for_gemm(q, k, v), g, beta, cu_seqlens), scale, normalize_qk)
    return call(GatedDeltaRuleFunction, *inputs[:5], snapshot(cu_seqlens, *inputs[:5]), *inputs[6:])
