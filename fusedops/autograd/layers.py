"""The linear layers' products without FP8. Each parameter holds `batch` GEMMs, one below another."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from fusedops.arrays import Backend
from fusedops.autograd.backend import backend_of
from fusedops.autograd.function import Function, call, cast_for_products, first_order
from fusedops.autograd.layers_main_grad import MainGrads
from fusedops.fp8.parameter import Fp8Tensor
from fusedops.ops import dense, products
from fusedops.ops.dense import as_matrix

_SETTINGS = 5  # LayerFunction's arguments before the parameters.


def offsets_of(x: Tensor, m_splits: Sequence[int] | Tensor, gemms: int) -> Tensor:
    """Each GEMM's end row, on x's device."""
    backend = backend_of(x)
    kernel = backend.kernels.host_split_offsets
    if not isinstance(m_splits, (list, tuple)):
        if isinstance(m_splits, Tensor) and (not m_splits.is_cpu or (backend.traced and x.is_cpu)):
            kernel = backend.kernels.split_offsets
        elif hasattr(m_splits, "tolist"):
            m_splits = m_splits.tolist()
        else:
            raise TypeError(f"linear: m_splits must be a list or a tensor, not {type(m_splits).__name__}")
    offsets = backend.empty(x, (gemms,), torch.int32)
    kernel(m_splits, offsets, math.prod(x.shape[:-1]))
    return offsets


def _operands(parameters: Sequence[Tensor], cast: torch.dtype | None) -> Sequence[Tensor]:
    """As one launch can take them. They are copied only for another dtype, or if their strides differ."""
    strides = parameters[0].stride()
    for each in parameters:
        if isinstance(each, Fp8Tensor) or (cast and each.dtype is not cast) or each.stride() != strides:
            break
    else:
        return parameters
    values = [each.dequantize() if isinstance(each, Fp8Tensor) else each for each in parameters]
    return [(each.to(cast) if cast and each.dtype is not torch.float64 else each).contiguous() for each in values]


def _by_gemm(parameters: Sequence[Tensor], batch: int) -> Sequence[Tensor]:
    return parameters if batch == 1 else [torch.unflatten(each, 0, (batch, -1)) for each in parameters]


def _gradient_dtype(parameter: Tensor, x: Tensor) -> torch.dtype:
    """A sum leaves the kernel in fp32 or in its operands' dtype."""
    return torch.float32 if parameter.dtype is torch.float32 else x.dtype


def _weight_gradients(
    backend: Backend, ctx: Any, dy: Tensor, x: Tensor, offsets: Tensor | None, weight: Tensor, needed: Sequence[bool]
) -> Sequence[Tensor | None]:
    """The gradients are parts of one allocation, which costs the host far less than one each."""
    count, main_grads, dtype = len(needed), ctx.main_grads, _gradient_dtype(weight, x)
    if main_grads is not None:
        targets, accumulate = main_grads.targets(needed), main_grads.accumulate
        if offsets is None:
            dense.product(backend, dy.T, x.T, targets[0], accumulate=accumulate)
        else:
            products.weight_gradient(backend, dy, x, offsets, _by_gemm(targets, ctx.batch), accumulate=accumulate)
        return main_grads.stand_ins(needed)
    if offsets is None:
        return (dense.product(backend, dy.T, x.T, backend.empty(x, weight.shape, dtype)),)
    joined = backend.empty(x, (count * ctx.batch, dy.shape[1], x.shape[1]), dtype)
    products.weight_gradient(backend, dy, x, offsets, joined)
    return (joined if ctx.batch == 1 else joined.view(count, *weight.shape)).unbind()


class LayerFunction(Function):
    """Takes `count` weights, and then as many biases or none. Without offsets there is one GEMM, by cuBLASLt.

    Parameters are cast in here, so that an fp32 one's gradient comes from the kernel unrounded.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        offsets: Tensor | None,
        count: int,
        cast: torch.dtype | None,
        main_grads: MainGrads | None,
        *parameters: Tensor,
    ) -> Tensor:
        backend = backend_of(x)
        weights, biases = _operands(parameters[:count], cast), parameters[count:]
        biases = biases and _operands(biases, cast)
        ctx.batch = batch = 1 if offsets is None else offsets.shape[0] // count
        y = backend.empty(x, (*x.shape[:-1], weights[0].shape[0] // batch))
        rows = backend.dense_rows(as_matrix(x))
        if offsets is None:
            dense.product(backend, rows, weights[0], as_matrix(y), biases[0] if biases else None)
        else:
            weights = _by_gemm(weights, batch)
            products.grouped(backend, rows, weights, offsets, _by_gemm(biases, batch), out=as_matrix(y))
        asked = ctx.needs_input_grad
        kept = x if any(asked[_SETTINGS : _SETTINGS + count]) else None
        ctx.save_for_backward(kept, offsets, *parameters[:count], *(weights if asked[0] else ()))
        ctx.count, ctx.main_grads = count, main_grads
        ctx.bias_dtype = _gradient_dtype(parameters[count], x) if biases else None
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, offsets, *saved = ctx.saved_tensors
        backend, count, asked = backend_of(dy), ctx.count, ctx.needs_input_grad
        parameters, weights, needed = saved[:count], saved[count:], asked[_SETTINGS:]
        rows = backend.dense_rows(as_matrix(dy))
        dx = None
        gradients: list[Tensor | None] = [None] * len(needed)
        if asked[0]:
            dx = backend.empty(dy, (*dy.shape[:-1], weights[0].shape[-1]))
            if offsets is None:
                dense.product(backend, rows, weights[0].T, as_matrix(dx))
            else:
                products.grouped(backend, rows, [weight.mT for weight in weights], offsets, out=as_matrix(dx))
        if x is not None:
            inputs = backend.dense_rows(as_matrix(x))
            gradients[:count] = _weight_gradients(backend, ctx, rows, inputs, offsets, parameters[0], needed[:count])
        if any(needed[count:]):
            joined = backend.empty(dy, (count * ctx.batch, rows.shape[1]), ctx.bias_dtype)
            backend.kernels.grouped_bias_gradient(rows, offsets, None, None, joined)
            gradients[count:] = joined.view(count, -1).unbind()
        return first_order(ctx, (dx, None, None, None, None, *gradients), (dy, x, *parameters))


def layer_product(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], offsets: Tensor | None, main_grads: MainGrads | None
) -> Tensor:
    cast = None
    if _is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
        (x,), cast = cast_for_products(x), torch.get_autocast_dtype(x.device.type)
    return call(LayerFunction, x, offsets, len(weights), cast, main_grads, *weights, *biases)
