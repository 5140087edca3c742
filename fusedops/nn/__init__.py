"""PyTorch modules, with the parameter names and shapes of those they replace, so that checkpoints load both ways."""

import importlib
from typing import TYPE_CHECKING, Any

import fusedops.autograd  # noqa: F401 (before its modules: see there)
from fusedops.nn.experts import Experts
from fusedops.nn.llama4 import Llama4MoE
from fusedops.nn.mlp import BlockSparseTop2MLP, PackedSwiGLUMLP, SwiGLUMLP
from fusedops.nn.norm import LayerNorm, PolyNorm, RMSNorm

if TYPE_CHECKING:
    from fusedops.nn.linear import BatchedLinear, GroupedLinear, Linear

__all__ = [
    "BatchedLinear",
    "BlockSparseTop2MLP",
    "Experts",
    "GroupedLinear",
    "LayerNorm",
    "Linear",
    "Llama4MoE",
    "PackedSwiGLUMLP",
    "PolyNorm",
    "RMSNorm",
    "SwiGLUMLP",
]


def __getattr__(name: str) -> Any:
    """The linear layers load FP8, which nothing else here needs."""
    if name not in ("BatchedLinear", "GroupedLinear", "Linear"):
        raise AttributeError(f"module 'fusedops.nn' has no attribute {name!r}")
    importlib.import_module("fusedops.fp8")
    globals()[name] = layer = getattr(importlib.import_module("fusedops.nn.linear"), name)
    return layer
