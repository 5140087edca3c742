"""Where an op gets its memory and its kernels, for each kind of array."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedops import _C
from fusedops.producers import DLPACK_CUDA_DEVICES, is_tensor_type

Array = Any  # a torch tensor, a NumPy or CuPy array, or another mutable DLPack array


@dataclass
class Backend:
    empty_like: Callable[..., Array]  # (array, dtype=None); keeps a dense array's order of dimensions
    empty: Callable[..., Array]  # (like, shape, dtype=None); contiguous, on like's device
    are_halves: Callable[[Array, Array], bool]  # whether two arrays are the halves of one's last dimension
    float32: Any
    int32: Any
    uint8: Any
    kernels: Any = _C
    traced: bool = False  # sizes may be symbolic, and arrays may have no memory
    allows_tf32: Callable[[], bool] = bool
    on_gpu: Callable[[Array], bool] = lambda array: array.__dlpack_device__()[0] in DLPACK_CUDA_DEVICES
    # A matrix, or a copy of it if the fast GPU products cannot take it: its rows are strided, broadcast or unaligned.
    dense_rows: Callable[[Array], Array] = lambda matrix: matrix
    # Whether the Hopper kernel would take these 16-bit GPU matrices as the weights of one launch.
    suit_hopper: Callable[[Sequence[Array]], bool] = lambda weights: False


def is_torch(array: Array) -> bool:
    return is_tensor_type(type(array))


def backend_of(array: Array, name: str = "the input") -> Backend:
    if is_torch(array):
        import fusedops.autograd.backend as adapter

        return adapter.backend_of(array, name)
    if isinstance(array, np.ndarray):
        return _NUMPY
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(array, cupy.ndarray):
        return _cupy_backend(cupy)
    if hasattr(array, "__dlpack__") and hasattr(array, "__array_namespace__"):
        return _standard_backend(array.__array_namespace__(), name)
    raise TypeError(f"{name} must be an array, not {type(array).__name__}")


def promoted(backend: Backend, array: Array, other: Array | None) -> Any:
    """The dtype of `array * other`: fp32 for any two that differ. What is no array is left for the kernel to refuse."""
    return array.dtype if getattr(other, "dtype", array.dtype) == array.dtype else backend.float32


def _are_halves(first: Array, second: Array, address: Callable[[Array], int]) -> bool:
    if type(first) is not type(second) or not first.ndim or first.strides != second.strides:
        return False
    return address(second) - address(first) == first.shape[-1] * first.strides[-1]


_NUMPY = Backend(
    empty_like=lambda array, dtype=None: np.empty_like(array, dtype=dtype, subok=False),
    empty=lambda like, shape, dtype=None: np.empty(shape, like.dtype if dtype is None else dtype),
    are_halves=lambda first, second: _are_halves(first, second, lambda array: array.ctypes.data),
    float32=np.dtype(np.float32),
    int32=np.dtype(np.int32),
    uint8=np.dtype(np.uint8),
)


def _cupy_backend(cupy: Any) -> Backend:
    def empty_like(array: Array, dtype: Any = None) -> Array:
        with array.device:
            return cupy.empty_like(array, dtype=dtype)

    def empty(like: Array, shape: Sequence[int], dtype: Any = None) -> Array:
        with like.device:
            return cupy.empty(shape, like.dtype if dtype is None else dtype)

    def are_halves(first: Array, second: Array) -> bool:
        return _are_halves(first, second, lambda array: array.data.ptr)

    def dense_rows(matrix: Array) -> Array:
        with matrix.device:
            return matrix if matrix.strides[-1] == matrix.itemsize and matrix.strides[0] else matrix.copy("C")

    return Backend(empty_like, empty, are_halves, _NUMPY.float32, _NUMPY.int32, _NUMPY.uint8, dense_rows=dense_rows)


def _standard_backend(namespace: Any, name: str) -> Backend:
    if namespace.__name__.partition(".")[0] == "jax":
        raise TypeError(f"{name} is a JAX array; those are immutable, and not supported")

    def empty(like: Array, shape: Sequence[int], dtype: Any = None) -> Array:
        return namespace.empty(shape, dtype=like.dtype if dtype is None else dtype, device=like.device)

    return Backend(
        empty_like=lambda array, dtype=None: empty(array, array.shape, dtype),
        empty=empty,
        are_halves=lambda first, second: False,
        float32=namespace.float32,
        int32=namespace.int32,
        uint8=namespace.uint8,
    )
