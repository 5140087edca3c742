"""Attention over [sequences, positions, heads, channels], in memory that is linear in the length."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusedops.arrays import Array, Backend, for_any_array
from fusedops.ops.checks import check, shape_of

NO_WINDOW = 2**31


class Mask(NamedTuple):
    """See csrc/ops/attention_mask.h. Calls on the same tokens can share one."""

    spans: Array
    bounds: Array | None


class Forward(NamedTuple):
    y: Array
    log_sums: Array
    mask: Mask


def make_mask(
    backend: Backend, like: Array, causal: bool, window: int | None, cu_seqlens: Array | None, key_ranges: Array | None
) -> Mask:
    """`like` starts with [sequences, positions]. With `cu_seqlens`, `key_ranges` too count the flattened tokens."""
    tokens, bounds = tuple(like.shape[:2]), None
    if cu_seqlens is not None:
        tokens, bounds = (1, math.prod(tokens)), backend.empty(like, (cu_seqlens.shape[0] + 1,), backend.int32)
        key_ranges = _joined(key_ranges)
    spans = backend.empty(like, (*tokens, 4), backend.int32)
    window = NO_WINDOW if window is None else window
    backend.kernels.attention_mask(cu_seqlens, key_ranges, spans, bounds, causal, window)
    return Mask(spans, bounds)


def numbers(q: Array, scale: float | None, softcap: float | None) -> tuple[float, float]:
    """The scale and the soft cap, as the kernels take them."""
    if scale is None:
        scale = max(1, int((1, *shape_of("attention: q", q))[-1])) ** -0.5
    return scale, math.inf if softcap is None else softcap


@for_any_array("attention", "q")
def forward(
    backend: Backend,
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    cu_seqlens: Array | None = None,
    key_ranges: Array | None = None,
) -> Forward:
    inputs = q, k, v, sinks, *numbers(q, scale, softcap)
    check(backend, "attention", *inputs, cu_seqlens, key_ranges)
    return forward_masked(backend, *inputs, make_mask(backend, q, causal, window, cu_seqlens, key_ranges))


def forward_masked(
    backend: Backend, q: Array, k: Array, v: Array, sinks: Array | None, scale: float, softcap: float, mask: Mask
) -> Forward:
    y = out = backend.empty(q, (*q.shape[:3], v.shape[3]))
    if q.shape[0] != mask.spans.shape[0]:
        q, k, v, out = _joined(q), _joined(k), _joined(v), _joined(y)
    log_sums = backend.empty(q, (q.shape[0], q.shape[2], q.shape[1]), backend.float32)
    backend.kernels.attention_forward(q, k, v, sinks, scale, softcap, *mask, out, log_sums)
    return Forward(y, log_sums, mask)


@for_any_array("attention", "q")
def backward(
    backend: Backend,
    dy: Array,
    q: Array,
    k: Array,
    v: Array,
    y: Array,
    log_sums: Array,
    mask: Mask,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    needed: Sequence[bool] = (True, True, True, True),
) -> tuple[Array | None, ...]:
    """(dq, dk, dv, dsinks). The arguments after v are `forward`'s results."""
    inputs = q, k, v, sinks, *numbers(q, scale, softcap)
    check(backend, "attention_backward", *inputs, y, dy)
    return backward_masked(backend, dy, inputs, Forward(y, log_sums, Mask(*mask)), needed)


def backward_masked(
    backend: Backend, dy: Array, inputs: Sequence[Any], kept: Forward, needed: Sequence[bool]
) -> tuple[Array | None, ...]:
    """`inputs` are those of `forward_masked`, up to the soft cap."""
    gradients = [
        backend.empty(x, x.shape) if is_needed and x is not None else None
        for x, is_needed in zip(inputs[:4], needed, strict=False)
    ]
    arrays: list[Any] = [*inputs[:3], kept.y, backend.dense_rows(dy), *gradients[:3]]
    if dy.shape[0] != kept.mask.spans.shape[0]:
        arrays = [_joined(each) for each in arrays]
    q, k, v, y, dy, dq, dk, dv = arrays
    deltas = backend.empty(q, (q.shape[0], q.shape[2], q.shape[1]), backend.float32)
    backend.kernels.attention_gradients(
        q, k, v, *inputs[3:], *kept.mask, y, kept.log_sums, dy, deltas, dq, dk, dv, gradients[3]
    )
    return tuple(gradients)


def _joined(x: Array | None) -> Array:
    """As one sequence, since a packed document may run on into the next. It is a view wherever strides allow."""
    return None if x is None else x.reshape((1, x.shape[0] * x.shape[1], *x.shape[2:]))
