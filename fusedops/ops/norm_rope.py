"""RMSNorm over each head of the queries and keys, then their rotary position embedding."""

import math
from collections.abc import Sequence

from fusedops.arrays import Array, backend_of, on_jax, promoted
from fusedops.ops.norm_gradients import allocate_partials
from fusedops.ops.rope import output_for


def forward(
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
) -> tuple[Array, Array]:
    backend = backend_of(q, "norm_rope: q")
    if backend.is_jax:
        return on_jax(forward, locals())
    dtype = q.dtype if weight_in_fp32 else promoted(backend, q, q_weight)
    if dtype == q.dtype and not compute_in_fp32:
        dtype = promoted(backend, q, cos)
    outputs = backend.empty_like(q, dtype=dtype), output_for(k, "norm_rope: k", q, dtype)
    options = eps, offset, weight_in_fp32, unsqueeze_dim, interleaved, compute_in_fp32
    backend.kernels.norm_rope_forward(q, k, q_weight, k_weight, cos, sin, *outputs, *options)
    return outputs


def backward(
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
    backend = backend_of(q, "norm_rope: q")
    if backend.is_jax:
        return on_jax(backward, locals())
    dq_out, dq, dq_weight = _allocate("norm_rope: q", dq_out, q, q_weight, needed[0], needed[2])
    dk_out, dk, dk_weight = _allocate("norm_rope: k", dk_out, k, k_weight, needed[1], needed[3])
    slots = sum(math.prod(each.shape) for each in (dq_weight, dk_weight) if each is not None)
    partials = allocate_partials(backend, q, math.prod(q.shape[:-1]), slots) if slots else None
    gradients = dq, dk, dq_weight, dk_weight
    options = eps, offset, weight_in_fp32, unsqueeze_dim, interleaved, compute_in_fp32
    backend.kernels.norm_rope_backward(
        q, k, q_weight, k_weight, cos, sin, dq_out, dk_out, *gradients, partials, *options
    )
    return gradients


def _allocate(
    name: str, dy: Array | None, x: Array, weight: Array | None, dx_needed: bool, dweight_needed: bool
) -> tuple[Array | None, Array | None, Array | None]:
    """(dy, dx, dweight) of q or k. Without dy the kernel passes it over."""
    dweight_needed = dweight_needed and weight is not None
    if dy is None or not (dx_needed or dweight_needed):
        return None, None, None
    dx = backend_of(x, name).empty_like(x) if dx_needed else None
    return dy, dx, backend_of(weight, f"{name}_weight").empty_like(weight) if dweight_needed else None
