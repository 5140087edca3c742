"""Where an op gets its memory and its kernels, for each kind of array."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from fusedops import _C
from fusedops.arrays.dlpack import DLPACK_CUDA_DEVICES, is_jax_type, is_tensor_type
from fusedops.arrays.strided import Strided

Array = Any  # a torch tensor, a NumPy, CuPy or JAX array, or another mutable DLPack array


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
    is_jax: bool = False  # Then the op has to go through `on_jax`.
    allows_tf32: Callable[[], bool] = bool
    on_gpu: Callable[[Array], bool] = lambda array: array.__dlpack_device__()[0] in DLPACK_CUDA_DEVICES
    # A matrix, or a copy of it if the fast GPU products cannot take it: its rows are strided, broadcast or unaligned.
    dense_rows: Callable[[Array], Array] = lambda matrix: matrix
    # Whether the Hopper kernel would take these 16-bit GPU matrices as the weights of one launch.
    suit_hopper: Callable[[Sequence[Array]], bool] = lambda weights: False


def is_torch(array: Array) -> bool:
    return is_tensor_type(type(array))


def library_of(array: Array) -> str:
    if is_torch(array):
        return "torch"
    return "numpy" if isinstance(array, np.ndarray) else type(array).__module__.partition(".")[0]


def backend_of(array: Array, name: str = "the input") -> Backend:
    if is_tensor_type(type(array)):
        import fusedops.arrays.torch as adapter

        return adapter.backend_of(array, name)
    if isinstance(array, np.ndarray):
        return _NUMPY
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(array, cupy.ndarray):
        return _cupy_backend(cupy)
    if isinstance(array, Strided):
        return _STRIDED
    if is_jax_type(type(array)):
        return _jax_backend(name)
    if hasattr(array, "__dlpack__") and hasattr(array, "__array_namespace__"):
        return _standard_backend(array.__array_namespace__())
    raise TypeError(f"{name} must be an array, not {type(array).__name__}")


def on_jax(function: Callable[..., Any], variables: dict[str, Any]) -> Any:
    """Calls a function of `fusedops.ops` again, on views of its JAX arrays. `variables` are its `locals()`.

    A decorator would be neater, but would cost every call on torch tensors a frame.
    """
    from fusedops.arrays import jax as jax_arrays

    code = function.__code__
    arguments = {name: variables[name] for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
    return jax_arrays.call(function.__module__.rpartition(".")[2], function, arguments)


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


def _empty_strided(like: Strided, shape: Sequence[int], dtype: Any = None) -> Strided:
    return like.lender.empty(shape, like.dtype if dtype is None else dtype)


_STRIDED = replace(
    _NUMPY,
    empty_like=lambda array, dtype=None: _empty_strided(array, array.shape, dtype),
    empty=_empty_strided,
    are_halves=lambda first, second: False,
)


def _jax_backend(name: str) -> Backend:
    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        raise TypeError(f"{name} is a JAX array among arrays of a different library")

    return replace(_STRIDED, empty_like=refuse, empty=refuse, is_jax=True)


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


def _standard_backend(namespace: Any) -> Backend:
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
