"""Fused GPU ops for training language models."""

import importlib
from typing import TYPE_CHECKING, Any

from fusedops import ops, registration
from fusedops.functional.attention import attention
from fusedops.functional.convolution import causal_conv1d
from fusedops.functional.elementwise import (
    add_rms_norm,
    gated_activation,
    layer_norm,
    norm_rope,
    packed_gated_activation,
    poly_norm,
    rms_norm,
    rope,
    swiglu,
)
from fusedops.functional.gated_delta_rule import gated_delta_rule
from fusedops.functional.linear import gated_mlp, grouped_linear, moe_experts, packed_gated_mlp
from fusedops.functional.losses import cross_entropy, linear_cross_entropy, linear_divergence, token_log_probs
from fusedops.kernel_config import KernelConfig
from fusedops.ops.gated_activation import ACTIVATIONS
from fusedops.runtime import portable_kernels

if TYPE_CHECKING:
    from fusedops import autograd as autograd
    from fusedops import fp8 as fp8
    from fusedops import nn as nn
    from fusedops import optim as optim
    from fusedops.hf import patch as patch
    from fusedops.hf import unpatch as unpatch
    from fusedops.hf.moe.quantize import quantize_experts as quantize_experts

__version__ = "0.1.0"

__all__ = [
    "ACTIVATIONS",
    "KernelConfig",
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
    "ops",
    "packed_gated_activation",
    "packed_gated_mlp",
    "poly_norm",
    "portable_kernels",
    "rms_norm",
    "rope",
    "swiglu",
    "token_log_probs",
]


def _experts_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    # Not sooner: an adapter that cannot load must not break transformers for those who never select it.
    import fusedops.hf as hf

    return hf.moe.experts.selected_forward(module, args, kwargs)


def _attention_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    from fusedops.hf.attention import by_name

    return by_name.attend(module, args, kwargs)


def _attention_mask(*args: Any, **kwargs: Any) -> Any:
    from fusedops.hf.attention import by_name

    return by_name.make_mask(args, kwargs)


registration.register(_experts_forward, _attention_forward, _attention_mask)


def __getattr__(name: str) -> Any:
    """The parts that need torch load on first use."""
    if name in ("autograd", "fp8", "hf", "nn", "optim"):
        return importlib.import_module(f"fusedops.{name}")
    if name in ("patch", "unpatch"):
        return getattr(importlib.import_module("fusedops.hf"), name)
    if name == "quantize_experts":
        return importlib.import_module("fusedops.hf.moe.quantize").quantize_experts
    raise AttributeError(f"module 'fusedops' has no attribute {name!r}")
