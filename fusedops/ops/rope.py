"""Rotary position embedding of queries and keys."""

from collections.abc import Sequence
from typing import Any

from fusedops.arrays import Array, backend_of, on_jax, promoted


def forward(
    q: Array,
    k: Array,
    cos: Array,
    sin: Array,
    *,
    unsqueeze_dim: int = 1,
    interleaved: bool = False,
    compute_in_fp32: bool = False,
) -> tuple[Array, Array]:
    backend = backend_of(q, "rope: q")
    if backend.is_jax:
        return on_jax(forward, locals())
    dtype = q.dtype if compute_in_fp32 else promoted(backend, q, cos)
    q_out, k_out = backend.empty_like(q, dtype=dtype), output_for(k, "rope: k", q, dtype)
    backend.kernels.rope_rotate(q, k, cos, sin, q_out, k_out, unsqueeze_dim, interleaved, compute_in_fp32, False)
    return q_out, k_out


def forward_one(
    x: Array, cos: Array, sin: Array, *, unsqueeze_dim: int, interleaved: bool, compute_in_fp32: bool
) -> Array:
    """`forward` for a q that comes without a k."""
    backend = backend_of(x, "rope: q")
    out = backend.empty_like(x, dtype=x.dtype if compute_in_fp32 else promoted(backend, x, cos))
    backend.kernels.rope_rotate(x, None, cos, sin, out, None, unsqueeze_dim, interleaved, compute_in_fp32, False)
    return out


def backward(
    dq: Array,
    dk: Array,
    cos: Array,
    sin: Array,
    *,
    unsqueeze_dim: int = 1,
    interleaved: bool = False,
    compute_in_fp32: bool = False,
    dtype: Any = None,
    needed: Sequence[bool] = (True, True),
) -> tuple[Array | None, Array | None]:
    """The gradients of q and k, from those of the results. `dtype` is that of q and k, where the results' differs."""
    if not (needed[0] or needed[1]):
        return None, None
    dq, dk = dq if needed[0] else None, dk if needed[1] else None
    first = dq if needed[0] else dk
    backend = backend_of(first, "rope: dq" if needed[0] else "rope: dk")
    if backend.is_jax:
        return on_jax(backward, locals())
    q_out = backend.empty_like(dq, dtype=dtype) if needed[0] else None
    k_out = output_for(dk, "rope: dk", first, dtype) if needed[1] else None
    backend.kernels.rope_rotate(dq, dk, cos, sin, q_out, k_out, unsqueeze_dim, interleaved, compute_in_fp32, True)
    return q_out, k_out


def output_for(k: Array, name: str, q: Array, dtype: Any) -> Array:
    # Another library would not know q's dtype. The kernel refuses the mix.
    backend = backend_of(k, name)
    return backend.empty_like(k, dtype=dtype if type(k.dtype) is type(q.dtype) else None)
