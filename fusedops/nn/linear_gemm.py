"""The linear layers' GEMMs without FP8. Each parameter holds `batch` GEMMs, one below another."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedops import _torch
from fusedops.arrays import Backend
from fusedops.arrays.dlpack import NO_DTENSORS, is_dtensor_type
from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, call, cast_for_gemm, first_order
from fusedops.autograd.main_grad import MainGrads
from fusedops.fp8.parameter import Fp8Tensor
from fusedops.ops import dense, gemm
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
            if is_dtensor_type(type(m_splits)):
                raise TypeError(f"linear: m_splits is a DTensor; {NO_DTENSORS}")
            m_splits = m_splits.tolist()
        else:
            raise TypeError(f"linear: m_splits must be a list or a tensor, not {type(m_splits).__name__}")
    if getattr(m_splits, "ndim", 1) == 1 and isinstance(m_splits, (list, tuple, Tensor)) and len(m_splits) != gemms:
        raise ValueError(f"linear: m_splits has {len(m_splits)} groups but the layer has {gemms} GEMMs")
    offsets = backend.empty(x, (gemms,), torch.int32)
    kernel(m_splits, offsets, math.prod(x.shape[:-1]))
    return offsets


def _operands(parameters: Sequence[Tensor], cast: torch.dtype | None) -> Sequence[Tensor]:
    """As one launch can take them. They are copied only for another dtype, or if their strides differ."""
    strides = parameters[0].stride()
    for each in parameters:
        if type(each) is Fp8Tensor or each.stride() != strides or (cast and each.dtype is not cast):
            break
    else:
        return parameters
    values = [each.rounded() if isinstance(each, Fp8Tensor) else each for each in parameters]
    return [(each.to(cast) if cast and each.dtype is not torch.float64 else each).contiguous() for each in values]


def _gradient_dtype(parameter: Tensor, x: Tensor) -> torch.dtype:
    """A sum leaves the kernel in fp32 or in its operands' dtype."""
    return torch.float32 if parameter.dtype is torch.float32 else x.dtype


def _new_gradients(
    backend: Backend, dy: Tensor, x: Tensor, offsets: Tensor | None, count: int, batch: int, dtype: torch.dtype
) -> Sequence[Tensor]:
    """They are parts of one allocation, which costs the host far less than one each."""
    rows = batch * dy.shape[1]
    joined = backend.empty(x, (count * rows, x.shape[1]), dtype)
    if offsets is None:
        return (dense.gemm(backend, dy.T, x.T, joined),)
    gemm.weight_gradient(backend, dy, x, offsets, ([joined], count * batch, False))
    return torch.unsafe_split_with_sizes(joined, [rows] * count)


def _weight_gradients(
    backend: Backend, ctx: Any, dy: Tensor, x: Tensor, offsets: Tensor | None, weight: Tensor
) -> Sequence[Tensor | None]:
    count, batch, main_grads = ctx.settings
    x = backend.dense_rows(as_matrix(x))
    if main_grads is None:
        return _new_gradients(backend, dy, x, offsets, count, batch, _gradient_dtype(weight, x))

    def into(targets: list[Tensor], accumulate: bool) -> None:
        if offsets is None:
            dense.gemm(backend, dy.T, x.T, targets[0], accumulate=accumulate)
        else:
            gemm.weight_gradient(backend, dy, x, offsets, (targets, batch, False), accumulate=accumulate)

    needed = ctx.needs_input_grad[_SETTINGS : _SETTINGS + count]
    return main_grads.fill(needed, into, lambda: _new_gradients(backend, dy, x, offsets, count, batch, torch.float32))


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
        backend, given, biases = backend_of(x), parameters[:count], parameters[count:]
        if biases:
            ctx.bias_dtype, biases = _gradient_dtype(biases[0], x), tuple(_operands(biases, cast))
        weights = _operands(given, cast)
        batch = 1 if offsets is None else offsets.shape[0] // count
        *leading, _ = x.shape
        y = backend.empty(x, (*leading, weights[0].shape[0] // batch))
        rows, out = (x, y) if len(leading) == 1 else (as_matrix(x), as_matrix(y))
        rows = backend.dense_rows(rows)
        if offsets is None:
            dense.gemm(backend, rows, weights[0], out, biases[0] if biases else None)
        else:
            gemm.grouped(backend, rows, (weights, batch, False), offsets, (biases, batch, False), out=out)
        asked = ctx.needs_input_grad
        copies = weights if weights is not given and asked[0] else ()
        ctx.save_for_backward(x if any(asked[_SETTINGS : _SETTINGS + count]) else None, offsets, *given, *copies)
        ctx.settings = count, batch, main_grads
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, offsets, *weights = ctx.saved_tensors
        backend, (count, batch, _), asked = backend_of(dy), ctx.settings, ctx.needs_input_grad
        *leading, outputs = dy.shape
        rows = backend.dense_rows(dy if len(leading) == 1 else as_matrix(dy))
        dx = None
        if asked[0]:
            dx = backend.empty(dy, (*leading, weights[0].shape[1]))
            out = dx if len(leading) == 1 else as_matrix(dx)
            if offsets is None:
                dense.gemm(backend, rows, weights[-1].T, out)
            else:
                gemm.grouped(backend, rows, (weights[-count:], batch, True), offsets, out=out)
        dweights = (None,) * count if x is None else _weight_gradients(backend, ctx, rows, x, offsets, weights[0])
        dbiases: Sequence[Tensor] = ()
        if any(asked[_SETTINGS + count :]):
            joined = backend.empty(dy, (count * batch * outputs,), ctx.bias_dtype)
            backend.kernels.grouped_bias_gradient(rows, offsets, None, None, joined.view(-1, outputs))
            dbiases = torch.unsafe_split_with_sizes(joined, [batch * outputs] * count)
        return first_order(ctx, (dx, None, None, None, None, *dweights, *dbiases), (dy, x, *weights))


def layer_gemm(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], offsets: Tensor | None, main_grads: MainGrads | None
) -> Tensor:
    if main_grads is not None and main_grads.is_lazy and is_dynamo_compiling():
        return _eager_gemm(x, weights, biases, offsets, main_grads)
    cast = None
    if _torch.is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
        (x,), cast = cast_for_gemm(x), torch.get_autocast_dtype(x.device.type)
    return call(LayerFunction, x, offsets, len(weights), cast, main_grads, *weights, *biases)


_eager_gemm = torch.compiler.disable(layer_gemm, reason="get_main_grad() must be called when backward runs")
