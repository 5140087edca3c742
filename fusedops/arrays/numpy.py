from collections.abc import Callable

import numpy as np

from fusedops.arrays.backend import Array, Backend


def are_halves(first: Array, second: Array, address: Callable[[Array], int]) -> bool:
    if type(first) is not type(second) or not first.ndim or first.strides != second.strides:
        return False
    return address(second) - address(first) == first.shape[-1] * first.strides[-1]


BACKEND = Backend(
    empty_like=lambda array, dtype=None: np.empty_like(array, dtype=dtype, subok=False),
    empty=lambda like, shape, dtype=None: np.empty(shape, like.dtype if dtype is None else dtype),
    float32=np.dtype(np.float32),
    int32=np.dtype(np.int32),
    uint8=np.dtype(np.uint8),
    are_halves=lambda first, second: are_halves(first, second, lambda array: array.ctypes.data),
)
