"""The memory that every norm's backward kernel writes."""

import math
from collections.abc import Sequence

from fusedops import _C
from fusedops.arrays import Array, Backend, backend_of

# Enough rows of partial sums for every block that a GPU can hold at once, in at most 16 MiB.
_MOST_BLOCKS = 4096
_MOST_PARTIALS = 1 << 22
# Up to so many rows and parameters, one block sums the gradients by itself, which spares a second launch.
_FEW_ROWS, _OWN_SLOTS = _C.NORM_FEW_ROWS, _C.NORM_OWN_SLOTS


def allocate(
    backend: Backend, op: str, x: Array, weight: Array | None, bias: Array | None, needed: Sequence[bool]
) -> tuple[Array | None, Array | None, Array | None, Array | None]:
    """(dx, dweight, dbias, partials), with None for what is not needed."""
    dx = backend.empty_like(x) if needed[0] else None
    dweight = dbias = None
    slots = 0
    if weight is not None and needed[1]:
        dweight = gradient_for(backend, x, weight, op + ": weight")
        slots += math.prod(weight.shape)
    if bias is not None and needed[2]:
        dbias = gradient_for(backend, x, bias, op + ": bias")
        slots += math.prod(bias.shape)
    rows = math.prod(x.shape[:-1])
    # A tracer would guard on the comparison, and recompile when the token count crossed it.
    if not slots or (not backend.traced and rows <= _FEW_ROWS and slots <= _OWN_SLOTS):
        return dx, dweight, dbias, None
    return dx, dweight, dbias, allocate_partials(backend, x, rows, slots)


def gradient_for(backend: Backend, x: Array, other: Array, name: str) -> Array:
    """`backend` is x's. Another library's array gets that library's memory, so that the kernel can refuse the mix."""
    return (backend if isinstance(other, type(x)) else backend_of(other, name)).empty_like(other)


def allocate_partials(backend: Backend, like: Array, rows: int, slots: int) -> Array:
    blocks = max(1, min(rows, _MOST_BLOCKS, _MOST_PARTIALS // slots))
    return backend.empty(like, (blocks, slots), dtype=backend.float32)
