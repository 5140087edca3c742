"""Each op's forward and backward pass on any array, with no autograd.

A backward function takes `needed`, a flag for each of its results. One that is not needed is None, and costs nothing.
"""

from fusedops.ops import (
    add_rms_norm,
    attention,
    causal_conv1d,
    cross_entropy,
    gated_activation,
    gated_delta_rule,
    gated_mlp,
    grouped_linear,
    layer_norm,
    linear_cross_entropy,
    linear_divergence,
    moe_experts,
    norm_rope,
    poly_norm,
    rms_norm,
    rope,
    swiglu,
    token_log_probs,
)

__all__ = [
    "add_rms_norm",
    "attention",
    "causal_conv1d",
    "cross_entropy",
    "gated_activation",
    "gated_delta_rule",
    "gated_mlp",
    "grouped_linear",
    "layer_norm",
    "linear_cross_entropy",
    "linear_divergence",
    "moe_experts",
    "norm_rope",
    "poly_norm",
    "rms_norm",
    "rope",
    "swiglu",
    "token_log_probs",
]
