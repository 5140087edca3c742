"""Where an op gets its memory and its kernels. Each array library has its own `Backend`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fusedops import _C

Array = Any  # a torch tensor, a NumPy, CuPy or JAX array, or another mutable DLPack array

DLPACK_CUDA_DEVICES = (2, 13)
ALL = slice(None)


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

    def window(self, array: Array, rows: slice, columns: slice, transposed: bool) -> Any:
        """A view of the last two dimensions, for a kernel alone. The binding makes one faster than a library does."""
        if self.kernels is _C:
            return array, rows, columns, transposed
        return array[..., rows, columns].mT if transposed else array[..., rows, columns]

    def launch_each(self, kernel: str, calls: Sequence[tuple[Any, ...]]) -> None:
        """For calls that do not depend on one another."""
        if self.kernels is _C:
            _C.launch_each(getattr(_C, kernel), calls)
            return
        for arguments in calls:
            getattr(self.kernels, kernel)(*arguments)


def promoted(backend: Backend, array: Array, other: Array | None) -> Any:
    """The dtype of `array * other`: fp32 for any two that differ. What is no array is left for the kernel to refuse."""
    return array.dtype if getattr(other, "dtype", array.dtype) == array.dtype else backend.float32
