"""The norm of many gradients, and the factor that clips them. csrc/ops/gradient_norm.h has the formulas."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from fusedops import _C
from fusedops.arrays import Array, Backend
from fusedops.arrays.backend import ALL


class Clipping(NamedTuple):
    total: Array  # of the squares
    norm: Array
    factor: Array


def sums_of_squares(backend: Backend, gradients: Sequence[Array]) -> Array:
    """Partial sums, for `clipping`. The gradients are contiguous, and on one device."""
    run = _C.SQUARES_RUN
    ends = [0, *itertools.accumulate([-(-math.prod(each.shape) // run) for each in gradients])]
    sums = backend.empty(gradients[0], (1, ends[-1]), backend.float32)
    windows = (backend.window(sums, ALL, columns, False) for columns in map(slice, ends, ends[1:]))
    backend.launch_each("gradient_squares", list(zip(gradients, windows, strict=True)))
    return sums


def clipping(
    backend: Backend, sums: Array, max_norm: float = math.inf, loss_scale: Array = None, found_inf: Array = None
) -> Clipping:
    results = Clipping(*(backend.empty(sums, ()) for _ in Clipping._fields))
    backend.kernels.gradient_factor(sums, loss_scale, found_inf, *results, max_norm)
    return results
