"""Gated activations, norms and RoPE."""

from typing import Any

from fusedops import ops
from fusedops.arrays import Array, is_torch


def _differentiable(name: str, *arguments: Any) -> Any:
    import fusedops.autograd as adapter

    return adapter.function.call(getattr(adapter, name), *arguments)


def _promoted(gate: Array, up: Array | None) -> tuple[Array, Array | None]:
    if getattr(up, "dtype", gate.dtype) == gate.dtype:
        return gate, up
    import fusedops.autograd as adapter

    return adapter.gated_activation.promote_under_autocast(gate, up)


def swiglu(gate: Array, up: Array) -> Array:
    """silu(gate) * up."""
    if is_torch(gate):
        return _differentiable("SwiGLUFunction", *_promoted(gate, up))
    return ops.swiglu.forward(gate, up)


def gated_activation(gate: Array, up: Array | None, activation: str) -> Array:
    """activation(gate) * up, or activation(gate) if `up` is None. `activation` is one of `ACTIVATIONS`."""
    if is_torch(gate):
        return _differentiable("GatedActivationFunction", *_promoted(gate, up), activation)
    return ops.gated_activation.forward(gate, up, activation)


def packed_gated_activation(gate_up: Array, activation: str = "silu") -> Array:
    """`gated_activation` of the two halves of the last dimension, gate first. Autograd has no halves to join."""
    if is_torch(gate_up):
        return _differentiable("PackedGatedActivationFunction", gate_up, activation)
    return ops.gated_activation.forward_packed(gate_up, activation)


def rope(
    q: Array,
    k: Array,
    cos: Array,
    sin: Array,
    *,
    unsqueeze_dim: int = 1,
    interleaved: bool = False,
    compute_in_fp32: bool = False,
) -> tuple[Array, Array]:
    """Rotates q and k, as Hugging Face's `apply_rotary_pos_emb` does.

    They are [batch, heads, positions, channels], or have the heads third if `unsqueeze_dim` is 2. The tables are
    [positions, width], [1, positions, width] or [batch, positions, width]; channels past `width` pass through.
    `compute_in_fp32` rounds only the results, and to q's dtype whatever the tables'.
    """
    if is_torch(q):
        import fusedops.autograd as adapter

        tables = adapter.rope.detach_without_grad(cos, sin)
        return _differentiable("RoPEFunction", q, k, *tables, unsqueeze_dim, interleaved, compute_in_fp32)
    return ops.rope.forward(
        q, k, cos, sin, unsqueeze_dim=unsqueeze_dim, interleaved=interleaved, compute_in_fp32=compute_in_fp32
    )


def rms_norm(
    x: Array, weight: Array | None, eps: float = 1e-6, *, offset: float = 0.0, weight_in_fp32: bool = False
) -> Array:
    """x / sqrt(mean(x^2) + eps) * (weight + offset), over the last dimension.

    The normed value is rounded to x's dtype before the weight, as in Llama, and the result has the promoted dtype.
    With `weight_in_fp32` only the result is rounded, to x's dtype, as in Gemma.
    """
    if is_torch(x):
        return _differentiable("RMSNormFunction", x, weight, eps, offset, weight_in_fp32)
    return ops.rms_norm.forward(x, weight, eps, offset=offset, weight_in_fp32=weight_in_fp32)


def add_rms_norm(
    x: Array,
    residual: Array,
    weight: Array | None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    weight_in_fp32: bool = False,
) -> tuple[Array, Array]:
    """(rms_norm(x + residual), x + residual)."""
    if is_torch(x):
        return _differentiable("AddRMSNormFunction", x, residual, weight, eps, offset, weight_in_fp32)
    return ops.add_rms_norm.forward(x, residual, weight, eps, offset=offset, weight_in_fp32=weight_in_fp32)


def norm_rope(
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
    """rope(rms_norm(q, q_weight), rms_norm(k, k_weight), cos, sin) in one pass, with those two functions' options.

    The norm is over each head's channels, as in Qwen3 and Gemma 3.
    """
    if is_torch(q):
        import fusedops.autograd as adapter

        options = eps, offset, weight_in_fp32, unsqueeze_dim, interleaved, compute_in_fp32
        tables = adapter.rope.detach_without_grad(cos, sin)
        return _differentiable("NormRoPEFunction", q, k, q_weight, k_weight, *tables, *options)
    norm: Any = {"eps": eps, "offset": offset, "weight_in_fp32": weight_in_fp32}
    rotation: Any = {"unsqueeze_dim": unsqueeze_dim, "interleaved": interleaved, "compute_in_fp32": compute_in_fp32}
    return ops.norm_rope.forward(q, k, q_weight, k_weight, cos, sin, **norm, **rotation)


def layer_norm(x: Array, weight: Array | None, bias: Array | None, eps: float = 1e-5) -> Array:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias, over the last dimension."""
    if is_torch(x):
        return _differentiable("LayerNormFunction", x, weight, bias, eps)
    return ops.layer_norm.forward(x, weight, bias, eps)


def poly_norm(x: Array, weight: Array, bias: Array, eps: float = 1e-6) -> Array:
    """weight[0] n(x^3) + weight[1] n(x^2) + weight[2] n(x) + bias, with n(u) = u / sqrt(mean(u^2) + eps)."""
    if is_torch(x):
        return _differentiable("PolyNormFunction", x, weight, bias, eps)
    return ops.poly_norm.forward(x, weight, bias, eps)
