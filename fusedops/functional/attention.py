"""Attention."""

from fusedops import ops
from fusedops.arrays import Array, is_torch


def attention(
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
) -> Array:
    """softmax(scale * q @ k.T) @ v over [sequences, positions, heads, channels]. Heads of q may share those of k and v.

    `window` counts keys, the query's own among them. `sinks` has one more logit for each head. `cu_seqlens` has the
    boundaries of packed documents in the flattened tokens. `key_ranges` has each query's first key and end.
    """
    if is_torch(q):
        import fusedops.autograd as adapter

        return adapter.attention.apply(q, k, v, sinks, scale, softcap, causal, window, cu_seqlens, key_ranges)
    mask = {"window": window, "cu_seqlens": cu_seqlens, "key_ranges": key_ranges}
    return ops.attention.forward(q, k, v, causal=causal, scale=scale, softcap=softcap, sinks=sinks, **mask).y
