from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd import remake
from fusedops.autograd.function import Function, call, cast_for_gemm, first_order, mark_outputs, snapshot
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
        keeps_state: bool,
        source: remake.Remake | None = None,
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*((q, k, v) if source is None else source.inputs), g, beta, cu_seqlens)
        ctx.remake = None if source is None else source.views
        ctx.scale, ctx.normalize_qk = scale, normalize_qk
        inputs = q, k, v, g, beta, cu_seqlens, scale, normalize_qk
        y, state = gated_delta_rule.forward_checked(backend_of(q), inputs, keeps_state)
        if state is None:
            return (y,)
        mark_outputs(ctx, (y, state), (True, True))
        return y, state

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dstate: Tensor | None = None) -> Any:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad
        qkv = saved[:3] if ctx.remake is None else ctx.remake(*saved[:-3])
        inputs = *qkv, *saved[-3:], ctx.scale, ctx.normalize_qk
        dy = torch.zeros_like(inputs[2]) if dy is None else dy
        backend = backend_of(dy)
        allocated = _side_by_side(inputs[:3]) if not backend.traced and all(needed[:3]) else ()
        gradients = gated_delta_rule.backward_checked(backend, dy, dstate, inputs, needed, allocated)
        return first_order(ctx, gradients, (dy, dstate, *saved[:-1]))


def _side_by_side(parts: Sequence[Tensor]) -> Sequence[Tensor]:
    """Memory for the gradients of the parts of one array, laid out as they are, so that nothing need join them."""
    widths = [each.shape[2] * each.shape[3] for each in parts]
    if any([each.stride(1) != sum(widths) for each in parts]):
        return ()
    gradients = parts[0].new_empty(*parts[0].shape[:2], sum(widths)).split_with_sizes(widths, 2)
    return [gradient.view(each.shape) for gradient, each in zip(gradients, parts, strict=True)]


def apply(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    normalize_qk: bool,
    cu_seqlens: Tensor | None,
    keeps_state: bool = False,
) -> tuple[Tensor, ...]:
    """y, and on request each sequence's last state."""
    backend = backend_of(q, "gated_delta_rule: q")
    inputs = gated_delta_rule.checked(backend, (*cast_for_gemm(q, k, v), g, beta, cu_seqlens), scale, normalize_qk)
    cu_seqlens, source = snapshot(cu_seqlens, *inputs[:5]), remake.take(*inputs[:3])
    return call(GatedDeltaRuleFunction, *inputs[:5], cu_seqlens, *inputs[6:], keeps_state, source)
