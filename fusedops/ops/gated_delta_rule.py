"""The gated delta rule over [sequences, positions, heads, channels]. Backward needs only the inputs."""

from collections.abc import Sequence
from typing import Any

from fusedops._C import DELTA_CHUNK
from fusedops.arrays import Array, Backend, for_any_array
from fusedops.ops.checks import check, shape_of


def checked(backend: Backend, arrays: Sequence[Array], scale: float | None, normalize_qk: bool) -> tuple[Any, ...]:
    """The kernels' leading arguments. `arrays` are q, k, v, g, beta and cu_seqlens."""
    if scale is None:
        scale = max(1, int((1, *shape_of("gated_delta_rule: q", arrays[0]))[-1])) ** -0.5
    check(backend, "gated_delta_rule", *arrays, scale, normalize_qk)
    return *arrays, scale, normalize_qk


def _scratch(backend: Backend, inputs: Sequence[Any], is_backward: bool) -> Array:
    """See `delta_scratch_floats` in csrc/ops/gated_delta_rule.h."""
    q, v, cu_seqlens = inputs[0], inputs[2], inputs[5]
    (sequences, positions, key_heads, width), (heads, v_width) = q.shape, v.shape[2:]
    tokens, extra = sequences * positions, int(is_backward)  # A traced size cannot multiply a bool.
    floats = 2 * key_heads * (width * v_width + (extra * tokens + 2) * 2 * (width + v_width))
    if q.dtype != backend.float32:
        boxes, v_boxes = (width + DELTA_CHUNK - 1) // DELTA_CHUNK, (v_width + DELTA_CHUNK - 1) // DELTA_CHUNK
        slots = tokens // DELTA_CHUNK + (sequences if cu_seqlens is None else cu_seqlens.shape[0])
        tiles = key_heads * 2 * boxes + heads * (5 + extra * 2 * (boxes + 2) * v_boxes)
        floats = max(floats, slots * tiles * (DELTA_CHUNK * DELTA_CHUNK // 2))
    return backend.empty(q, (floats if tokens > 0 else 0,), backend.float32)


@for_any_array("gated_delta_rule", "q")
def forward(
    backend: Backend,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    cu_seqlens: Array | None = None,
) -> Array:
    return forward_checked(backend, checked(backend, (q, k, v, g, beta, cu_seqlens), scale, normalize_qk))[0]


def forward_checked(backend: Backend, inputs: Sequence[Any], keeps_state: bool = False) -> tuple[Array, Array | None]:
    """y, and on request each sequence's last state."""
    q, v = inputs[0], inputs[2]
    y = backend.empty(v, v.shape)
    state = backend.empty(v, (v.shape[0], v.shape[2], q.shape[3], v.shape[3]), backend.float32) if keeps_state else None
    backend.kernels.gated_delta_rule_forward(*inputs, y, state, _scratch(backend, inputs, False))
    return y, state


@for_any_array("gated_delta_rule", "q")
def backward(
    backend: Backend,
    dy: Array,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    cu_seqlens: Array | None = None,
    needed: Sequence[bool] = (True, True, True, True, True),
) -> tuple[Array | None, ...]:
    """(dq, dk, dv, dg, dbeta)."""
    inputs = checked(backend, (q, k, v, g, beta, cu_seqlens), scale, normalize_qk)
    return backward_checked(backend, dy, None, inputs, needed)


def backward_checked(
    backend: Backend,
    dy: Array,
    dstate: Array | None,
    inputs: Sequence[Any],
    needed: Sequence[bool],
    allocated: Sequence[Array] = (),
) -> tuple[Array | None, ...]:
    """The first gradients may be `allocated` already."""
    rest = range(len(allocated), 5)
    gradients = *allocated, *[backend.empty(inputs[at], inputs[at].shape) if needed[at] else None for at in rest]
    backend.kernels.gated_delta_rule_gradients(*inputs, dy, dstate, *gradients, _scratch(backend, inputs, True))
    return gradients
