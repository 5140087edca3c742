"""Rotary position embedding of queries and keys."""

from collections.abc import Sequence
from typing import Any

from fusedops.arrays import Array, Backend, backend_of, for_any_array, promoted


@for_any_array("rope", "q")
def forward(
    backend: Backend,
    q: Array,
    k: Array,
    cos: Array,
    sin: Array,
    *,
    unsqueeze_dim: int = 1,
    interleaved: bool = False,
    compute_in_fp32: bool = False,
) -> tuple[Array, Array]:
    dtype = q.dtype if compute_in_fp32 else promoted(backend, q, cos)
    q_out, k_out = backend.empty_like(q, dtype=dtype), output_for(backend, k, "rope: k", q, dtype)
    backend.kernels.rope_rotate(q, k, cos, sin, q_out, k_out, unsqueeze_dim, interleaved, compute_in_fp32, False)
    return q_out, k_out


def forward_one(
    backend: Backend, x: Array, cos: Array, sin: Array, *, unsqueeze_dim: int, interleaved: bool, compute_in_fp32: bool
) -> Array:
    """`forward` for a q that comes without a k."""
    out = backend.empty_like(x, dtype=x.dtype if compute_in_fp32 else promoted(backend, x, cos))
    backend.kernels.rope_rotate(x, None, cos, sin, out, None, unsqueeze_dim, interleaved, compute_in_fp32, False)
    return out


@for_any_array("rope", "dq", "dk", "cos")
def backward(
    backend: Backend,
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
    q_out = backend.empty_like(dq, dtype=dtype) if needed[0] else None
    k_out = output_for(backend, dk, "rope: dk", first, dtype) if needed[1] else None
    backend.kernels.rope_rotate(dq, dk, cos, sin, q_out, k_out, unsqueeze_dim, interleaved, compute_in_fp32, True)
    return q_out, k_out


def output_for(backend: Backend, k: Array, name: str, q: Array, dtype: Any) -> Array:
    if type(k) is type(q):
        return backend.empty_like(k, dtype=dtype)
    # Another library would not know q's dtype. The kernel refuses the mix.
    return backend_of(k, name).empty_like(k, dtype=dtype if type(k.dtype) is type(q.dtype) else None)
