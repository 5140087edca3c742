"""Where an op gets its memory and its kernels. Each array library has its own `Backend`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fusedops import _C

Array = Any  # a torch tensor, a NumPy, CuPy or JAX array, or another mutable DLPack array

DLPACK_CUDA_DEVICES = (2, 13)


@dataclass
class Backend:
    empty_like: Callable[..., Array]  # (array, dtype=None); keeps a dense array's order of dimensions
    empty: Callable[..., Array]  # (like, shape, dtype=None); contiguous, on like's device
    float32: Any
    int32: Any
    uint8: Any
    kernels: Any = _C
    traced: bool = False  # sizes may be symbolic, and arrays may have no memory
    immutable: bool = False  # Only the arrays that an op allocates can be written to.
    allows_tf32: Callable[[], bool] = bool
    in_transform: Callable[[], bool] = bool  # Under torch.func, arrays are wrappers with no memory.
    on_gpu: Callable[[Array], bool] = lambda array: array.__dlpack_device__()[0] in DLPACK_CUDA_DEVICES
    # Whether two arrays are the halves of one's last dimension.
    are_halves: Callable[[Array, Array], bool] = lambda first, second: False
    # The array, or a copy of it if the fast GEMMs cannot take it: its rows are strided, broadcast or unaligned.
    dense_rows: Callable[[Array], Array] = lambda array: array
    # Whether the Hopper kernel would take these 16-bit GPU matrices as the weights of one launch.
    suit_hopper: Callable[[Sequence[Array]], bool] = lambda weights: False


def promoted(backend: Backend, array: Array, other: Array | None) -> Any:
    """The dtype of `array * other`: fp32 for any two that differ. What is no array is left for the kernel to refuse."""
    return array.dtype if getattr(other, "dtype", array.dtype) == array.dtype else backend.float32
