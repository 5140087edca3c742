from typing import Any

import torch
from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Casts, Function, call, cast_for_gemm, first_order
from fusedops.ops import attention, dense
from fusedops.ops.attention import Forward, Mask
from fusedops.ops.checks import check


class AttentionFunction(Function):
    """Takes the results of `numbers` and `make_mask` in ops/attention.py."""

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


class ModelAttentionFunction(Function):
    """For q, k and v with heads before positions, as models hold them. Given a `weight`, it projects the result too.

    The kernels are those of the separate ops. What it saves is host time: the nodes of four views and the projection.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        casts: Casts,
        weight: Tensor | None,
        bias: Tensor | None,
        scale: float,
        softcap: float,
        mask: Mask,
    ) -> Tensor:
        (weight, bias), ctx.dtype = casts or (weight, bias), torch.float32 if casts else None
        backend, inputs = backend_of(q), (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), sinks)
        y, log_sums, _ = attention.forward_masked(backend, *inputs, scale, softcap, mask)
        ctx.save_for_backward(q, k, v, sinks, weight, y, log_sums, *mask)
        ctx.scale, ctx.softcap = scale, softcap
        return y if weight is None else dense.forward(backend, y.flatten(2), (weight, bias))[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        q, k, v, sinks, weight, y, log_sums, *mask = ctx.saved_tensors
        backend, needed, sources = backend_of(dy), ctx.needs_input_grad, (dy, q, k, v, sinks, weight)
        dparameters: list[Any] = []
        if weight is not None:
            dx, *dparameters = dense.backward(backend, (dy,), y.flatten(2), (weight,), (True, *needed[5:7]), ctx.dtype)
            dy = dx.view_as(y)  # type: ignore[union-attr]
        inputs = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), sinks, ctx.scale, ctx.softcap
        *found, dsinks = attention.backward_masked(backend, dy, inputs, Forward(y, log_sums, Mask(*mask)), needed)
        dqkv = [None if each is None else each.transpose(1, 2) for each in found]
        return first_order(ctx, (*dqkv, dsinks, None, *dparameters), sources)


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
