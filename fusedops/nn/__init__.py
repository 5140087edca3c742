"""PyTorch modules, with the parameter names and shapes of those they replace, so that checkpoints load both ways."""

import fusedops.fp8  # noqa: F401 (before its modules: see fusedops.autograd)
from fusedops.nn.experts import Experts
from fusedops.nn.linear import BatchedLinear, GroupedLinear, Linear
from fusedops.nn.llama4 import Llama4MoE
from fusedops.nn.mlp import BlockSparseTop2MLP, PackedSwiGLUMLP, SwiGLUMLP
from fusedops.nn.norm import LayerNorm, PolyNorm, RMSNorm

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
