import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusedops.arrays import numpy
from fusedops.arrays.backend import Array


def _empty_like(array: Array, dtype: Any = None) -> Array:
    with array.device:
        return sys.modules["cupy"].empty_like(array, dtype=dtype)


def _empty(like: Array, shape: Sequence[int], dtype: Any = None) -> Array:
    with like.device:
        return sys.modules["cupy"].empty(shape, like.dtype if dtype is None else dtype)


def _dense_rows(matrix: Array) -> Array:
    with matrix.device:
        return matrix if matrix.strides[-1] == matrix.itemsize and matrix.strides[0] else matrix.copy("C")


BACKEND = replace(
    numpy.BACKEND,
    empty_like=_empty_like,
    empty=_empty,
    are_halves=lambda first, second: numpy.are_halves(first, second, lambda array: array.data.ptr),
    dense_rows=_dense_rows,
)
