"""RMSNorm over each head of the queries and keys, then their rotary position embedding."""

import math
from collections.abc import Sequence
from typing import Any

from fusedops.arrays import Array, Backend, for_any_array, promoted
from fusedops.ops.norm_gradients import allocate_partials, gradient_for
from fusedops.ops.rope import output_for


@for_any_array("norm_rope", "q")
def forward(
    backend: Backend,
    q: Array,
    k: Array,
    q_weight: Array | None,
    k_weight: Array | None,
    cos: Array,
    sin: Array,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    weight_in_fp32: bool = False,
    unsqueeze_dim: int = 1,
    interleaved: bool = False,
    compute_in_fp32: bool = False,
    dtype: Any = None,
) -> tuple[Array, Array]:
    """The results have `dtype`, or else the one that the two ops would give."""
    if dtype is None:
        dtype = q.dtype if weight_in_fp32 else promoted(backend, q, q_weight)
        if dtype == q.dtype and not compute_in_fp32:
            dtype = promoted(backend, q, cos)
    outputs = backend.empty_like(q, dtype=dtype), output_for(backend, k, "norm_rope: k", q, dtype)
    options = eps, offset, weight_in_fp32, unsqueeze_dim, interleaved, compute_in_fp32
    backend.kernels.norm_rope_forward(q, k, q_weight, k_weight, cos, sin, *outputs, *options)
    return outputs


@for_any_array("norm_rope", "q")
def backward(
    backend: Backend,
    dq_out: Array | None,
    dk_out: Array | None,
    q: Array,
    k: Array,
    q_weight: Array | None,
    k_weight: Array | None,
    cos: Array,
    sin: Array,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    weight_in_fp32: bool = False,
    unsqueeze_dim: int = 1,
    interleaved: bool = False,
    compute_in_fp32: bool = False,
    needed: Sequence[bool] = (True, True, True, True),
) -> tuple[Array | None, ...]:
    """(dq, dk, dq_weight, dk_weight), from the gradients of the results. If one of those is None, so are its two."""
    dq_out, dq, dq_weight = _allocate(backend, "norm_rope: q", q, dq_out, q, q_weight, needed[0], needed[2])
    dk_out, dk, dk_weight = _allocate(backend, "norm_rope: k", q, dk_out, k, k_weight, needed[1], needed[3])
    slots = 0
    for dweight in (dq_weight, dk_weight):
        slots += 0 if dweight is None else math.prod(dweight.shape)
    partials = allocate_partials(backend, q, math.prod(q.shape[:-1]), slots) if slots else None
    gradients = dq, dk, dq_weight, dk_weight
    options = eps, offset, weight_in_fp32, unsqueeze_dim, interleaved, compute_in_fp32
    backend.kernels.norm_rope_backward(
        q, k, q_weight, k_weight, cos, sin, dq_out, dk_out, *gradients, partials, *options
    )
    return gradients


def _allocate(
    backend: Backend,
    name: str,
    q: Array,
    dy: Array | None,
    x: Array,
    weight: Array | None,
    needs_dx: bool,
    needs_dweight: bool,
) -> tuple[Array | None, Array | None, Array | None]:
    """(dy, dx, dweight) of q or k. Without dy the kernel passes it over."""
    needs_dweight = needs_dweight and weight is not None
    if dy is None or not (needs_dx or needs_dweight):
        return None, None, None
    dx = gradient_for(backend, q, x, name) if needs_dx else None
    return dy, dx, gradient_for(backend, q, weight, name + "_weight") if needs_dweight else None
