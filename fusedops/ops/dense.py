"""y = x @ weight.T + bias, by cuBLASLt on the GPU."""

import math
from collections.abc import Sequence
from typing import Any

from fusedops.arrays import Array, Backend

# In fp32 elements. The most, 32 MiB, is what cuBLASLt asks for on Hopper.
_LEAST_WORKSPACE, _MOST_WORKSPACE = 2**18, 2**23
_SPLITS = 16  # A small GEMM is split along K, and each part needs an fp32 copy of the result.


def scratch(backend: Backend, like: Array, results: int) -> tuple[Array | None, bool]:
    """The kernels' `workspace` and `tf32`, for GEMMs with up to so many elements in a result. The CPU needs neither."""
    if not backend.on_gpu(like):
        return None, False
    size = min(_LEAST_WORKSPACE + _SPLITS * results, _MOST_WORKSPACE)
    return backend.empty(like, (size,), backend.float32), like.dtype == backend.float32 and backend.allows_tf32()


def gemm(
    backend: Backend, x: Array, weight: Array, y: Array, bias: Array | None = None, *, accumulate: bool = False
) -> Array:
    """Writes x @ weight.T + bias to y, or adds it. y has the operands' dtype or is fp32."""
    room, tf32 = scratch(backend, x, math.prod(y.shape))
    backend.kernels.dense_gemm(x, weight, bias, y, room, accumulate, tf32)
    return y


def as_matrix(array: Array) -> Array:
    """With the leading dimensions as rows. It is a view where the array is contiguous."""
    shape = array.shape
    return array if len(shape) == 2 else array.reshape(math.prod(shape[:-1]), shape[-1])


def forward(backend: Backend, x: Array, parameters: Sequence[Array | None]) -> list[Array]:
    """The results of several linear layers of one x. `parameters` are weight, bias, weight, ..."""
    x, leading, outputs = backend.dense_rows(x), x.shape[:-1], []
    weights: Sequence[Array] = parameters[::2]
    room, tf32 = scratch(backend, x, math.prod(leading) * weights[0].shape[0])
    for weight, bias in zip(weights, parameters[1::2], strict=True):
        outputs.append(backend.empty(x, (*leading, weight.shape[0])))
        backend.kernels.dense_gemm(x, weight, bias, outputs[-1], room, False, tf32)
    return outputs


def backward(
    backend: Backend,
    dys: Sequence[Array | None],
    x: Array | None,
    weights: Sequence[Array],
    needed: Sequence[bool],
    dtype: Any = None,
) -> list[Array | None]:
    """dx, then each layer's dweight and dbias. dx is summed inside the GEMMs, and only the dweights need x.

    The parameters' gradients have their dtype, unless `dtype` is fp32.
    """
    gradients: list[Array | None] = [None] * (1 + 2 * len(weights))
    x, room, tf32, is_first = None if x is None else backend.dense_rows(x), None, False, True
    for index, dy in enumerate(dys):
        if dy is None:
            continue
        dy, weight = backend.dense_rows(dy), weights[index]
        if is_first:
            shape = (*dy.shape[:-1], weight.shape[1])
            gradients[0] = backend.empty(dy, shape) if needed[0] else None
            room, tf32 = scratch(backend, dy, max(math.prod(shape), math.prod(weight.shape)))
        dweight = gradients[1 + 2 * index] = backend.empty_like(weight, dtype=dtype) if needed[1 + 2 * index] else None
        backend.kernels.dense_gradients(dy, x, weight, gradients[0], dweight, room, not is_first, tf32)
        if needed[2 + 2 * index]:
            gradients[2 + 2 * index] = dbias = backend.empty(dy, dy.shape[-1:], dtype)
            backend.kernels.grouped_bias_gradient(as_matrix(dy), None, None, None, dbias)
        is_first = False
    return gradients
