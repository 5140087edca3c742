from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd import remake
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


class JoinedConv1dFunction(Function):
    """For x in parts, each with some of its channels."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None, activation: str | None, *parts: Tensor
    ) -> Tensor:
        y = _convolve_parts(activation, weight, bias, cu_seqlens, *parts)
        ctx.save_for_backward(weight, bias, cu_seqlens, *parts)
        ctx.activation = activation
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (weight, bias, cu_seqlens, *parts), needed, backend = ctx.saved_tensors, ctx.needs_input_grad, backend_of(dy)
        options = {"activation": ctx.activation, "cu_seqlens": cu_seqlens}
        results = [
            causal_conv1d.backward.on(backend, own, *inputs, **options, needed=(flag, *needed[:2]))
            for (*inputs, own), flag in zip(_by_part(parts, weight, bias, dy.contiguous()), needed[4:], strict=True)
        ]
        dparts, *of_parameters = zip(*results, strict=True)
        dweight, dbias = (None if each[0] is None else torch.cat(each) for each in of_parameters)
        return first_order(ctx, (dweight, dbias, None, None, *dparts), (dy, weight, bias, *parts))


def _convolve_parts(
    activation: str | None, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None, *parts: Tensor
) -> Tensor:
    backend, y = backend_of(weight), parts[0].new_empty(*parts[0].shape[:2], len(weight))
    for x, own_weight, own_bias, own_y in _by_part(parts, weight, bias, y):
        inputs = causal_conv1d.checked(backend, x, own_weight, own_bias, cu_seqlens, activation)
        backend.kernels.causal_conv1d_forward(*inputs, own_y)
    return y


def _by_part(parts: Sequence[Tensor], weight: Tensor, bias: Tensor | None, y: Tensor) -> Iterator[tuple[Any, ...]]:
    """Each part, with its channels of the others."""
    widths = [each.shape[2] for each in parts]
    biases = [None] * len(parts) if bias is None else bias.split_with_sizes(widths)
    return zip(parts, weight.split_with_sizes(widths), biases, y.split_with_sizes(widths, 2), strict=True)


def apply_to_parts(
    parts: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    cu_seqlens: Tensor | None,
    offers: bool,
) -> Tensor:
    weight, bias, *parts = cast_for_gemm(weight, bias, *parts)
    y = call(JoinedConv1dFunction, weight, bias, cu_seqlens, activation, *parts)
    return remake.offer(y, partial(_convolve_parts, activation), weight, bias, cu_seqlens, *parts) if offers else y


def apply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    cu_seqlens: Tensor | None,
    offers: bool = False,
) -> Tensor:
    """With `offers`, a delta rule that reads the result may make it again in backward instead of saving it."""
    if x.ndim == 3 and x.stride(2) > 1:  # One copy is faster than reading across the channels in both passes.
        x = x.contiguous()
    x, weight, bias = cast_for_gemm(x, weight, bias)
    y = call(CausalConv1dFunction, x, weight, bias, activation, cu_seqlens)
    return remake.offer(y, partial(_convolve_parts, activation), weight, bias, cu_seqlens, x) if offers else y
