"""The PyTorch adapter's autograd Functions. Each `apply` takes its op's arguments, by position.

Code that is loaded on first use imports this package before any module in it. A thread that began with such a module
would wait for the package while another, loading the package, waited for the module.
"""

from fusedops.autograd import attention as attention
from fusedops.autograd import causal_conv1d as causal_conv1d
from fusedops.autograd import gated_delta_rule as gated_delta_rule
from fusedops.autograd import gated_mlp as gated_mlp
from fusedops.autograd import linear_divergence as linear_divergence
from fusedops.autograd.add_rms_norm import AddRMSNormFunction
from fusedops.autograd.cross_entropy import CrossEntropyFunction
from fusedops.autograd.gated_activation import GatedActivationFunction, PackedGatedActivationFunction, SwiGLUFunction
from fusedops.autograd.grouped_linear import GroupedLinearFunction
from fusedops.autograd.layer_norm import LayerNormFunction
from fusedops.autograd.linear_cross_entropy import LinearCrossEntropyFunction, TokenLossesFunction
from fusedops.autograd.moe_experts import ExpertsDownFunction, ExpertsUpFunction
from fusedops.autograd.norm_rope import NormRoPEFunction
from fusedops.autograd.poly_norm import PolyNormFunction
from fusedops.autograd.rms_norm import RMSNormFunction
from fusedops.autograd.rope import RoPEFunction

__all__ = [
    "AddRMSNormFunction",
    "CrossEntropyFunction",
    "ExpertsDownFunction",
    "ExpertsUpFunction",
    "GatedActivationFunction",
    "GroupedLinearFunction",
    "LayerNormFunction",
    "LinearCrossEntropyFunction",
    "NormRoPEFunction",
    "PackedGatedActivationFunction",
    "PolyNormFunction",
    "RMSNormFunction",
    "RoPEFunction",
    "SwiGLUFunction",
    "TokenLossesFunction",
]
