"""Moves tokens to their experts and back. A row is a slot's place once all tokens' slots are sorted by expert."""

from typing import Any, NamedTuple

from fusedops import _C
from fusedops.arrays import Array, Backend

MOST_EXPERTS = _C.MOST_EXPERTS
_ONE_BLOCK_ROWS = 4096  # Up to here one block sorts them all: a second launch would cost more than it saves.
_MOST_BLOCKS = 128


class Routing(NamedTuple):
    offsets: Array  # [experts]: each expert's end row
    token_of_row: Array  # [rows]; -1 past the last expert
    row_of_slot: Array  # [tokens, k]; -1 for a remote slot
    scales: Array  # [rows]: the routing weights, in fp32
    slot_of_row: Array | None = None  # [rows], counted over all tokens


def route(backend: Backend, index: Array, weights: Array, experts: int, *, needs_slots: bool = False) -> Routing:
    """Sorts the slots by expert, keeping their order within each. It stops at an id outside [0, experts]."""
    empty, int32 = backend.empty, backend.int32
    tokens, k = index.shape
    rows = tokens * k
    offsets = empty(index, (experts,), int32)
    token_of_row = empty(index, (rows,), int32)
    row_of_slot = empty(index, (tokens, k), int32)
    scales = empty(index, (rows,), backend.float32)
    slot_of_row = empty(index, (rows,), int32) if needs_slots else None
    partials = empty(index, (_MOST_BLOCKS, experts), int32) if backend.traced or rows > _ONE_BLOCK_ROWS else None
    backend.kernels.route(index, weights, offsets, token_of_row, slot_of_row, row_of_slot, scales, partials)
    return Routing(offsets, token_of_row, row_of_slot, scales, slot_of_row)


def gather_rows(
    backend: Backend, x: Array, gather: Array | None, scales: Array | None = None, dtype: Any = None
) -> Array:
    """y[r] = x[gather[r]] * scales[r]."""
    y = backend.empty(x, ((x if gather is None else gather).shape[0], x.shape[1]), dtype)
    backend.kernels.gather_rows(x, gather, scales, y)
    return y


def combine(
    backend: Backend,
    y: Array,
    row_of_slot: Array,
    scales: Array | None,
    out: Array,
    *,
    addend: Array | None = None,
    scattered: bool = False,
) -> Array:
    """out[t] = addend[t] + the sum of scales[r] * y[r] over t's rows. A `scattered` y is in the slots' order."""
    backend.kernels.combine_rows(y, row_of_slot, scales, addend, out, scattered)
    return out


def weight_gradient(
    backend: Backend,
    weights: Array,
    row_of_slot: Array,
    dscales: Array | None,
    x: Array | None = None,
    partners: Array | None = None,
    offsets: Array | None = None,
) -> Array:
    """For each slot, dscales[row].sum() + x[token] @ partners[row], or partners[expert] if there are offsets."""
    dweights = backend.empty(weights, weights.shape)
    backend.kernels.routing_weight_gradient(row_of_slot, dscales, x, partners, offsets, dweights)
    return dweights
