"""A frozen linear layer with a low-rank adapter: y = x @ weight.T + bias + scale * (x @ a.T) @ b.T.

The adapter's matrices are multiplied as the slots of csrc/ops/lora.h, so no large matrix is ever widened to fp32.
`low` is x @ a.T, and every array here is a matrix.
"""

from typing import Any

from fusedops import _C
from fusedops.arrays import Array, Backend
from fusedops.ops import dense

SLOTS = _C.LORA_SLOTS


def slots_of(
    backend: Backend, terms: Array, like: Array, rank: int, count: int, scale: float = 1.0, swapped: bool = False
) -> Array:
    """`count` slots, in the dtype of `like`."""
    slots = backend.empty(like, (terms.shape[0], count * rank))
    backend.kernels.lora_slots(terms, slots, rank, scale, swapped)
    return slots


def terms_of(backend: Backend, matrix: Array, slots: Array) -> Array:
    """matrix @ slots, in fp32."""
    terms = backend.empty(matrix, (matrix.shape[0], slots.shape[1]), backend.float32)
    return dense.gemm(backend, matrix, slots.T, terms)


def summed(
    backend: Backend, terms: Array, rank: int, dtype: Any, scale: float = 1.0, transposed: bool = False
) -> Array:
    rows = terms.shape[0]
    sums = backend.empty(terms, (rank, rows) if transposed else (rows, rank), dtype)
    backend.kernels.lora_slots(terms, sums.T if transposed else sums, rank, scale, False)
    return sums


def adapted_gemm(
    backend: Backend, x: Array, weight: Array, bias: Array | None, low: Array | None, other: Array | None, y: Array
) -> None:
    """y = x @ weight.T + bias, rounded, and then y += low @ other.T, for slots and swapped slots."""
    dense.gemm(backend, x, weight, y, bias)
    if low is not None:
        dense.gemm(backend, low, other, y, accumulate=True)
