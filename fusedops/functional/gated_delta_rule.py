"""The gated delta rule."""

from fusedops import ops
from fusedops.arrays import Array, is_torch


def gated_delta_rule(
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
    """For each token: S *= exp(g), S += outer(k, beta * (v - k @ S)), and y = scale * q @ S.

    q, k and v are [sequences, positions, heads, channels], and heads of v may share those of q and k. `g` and `beta`
    have a value for each head of v. `cu_seqlens` has the boundaries of packed documents in the flattened tokens.
    """
    if is_torch(q):
        import fusedops.autograd as adapter

        return adapter.gated_delta_rule.apply(q, k, v, g, beta, scale, normalize_qk, cu_seqlens)[0]
    return ops.gated_delta_rule.forward(q, k, v, g, beta, scale=scale, normalize_qk=normalize_qk, cu_seqlens=cu_seqlens)
