"""The experts of a sparse block, without its router."""

from typing import Any

import torch
from torch import Tensor, nn

from fusedops.functional.linear import moe_experts
from fusedops.nn.mlp import activation_of

# What model families call the number of experts.
_COUNT_NAMES = ("num_local_experts", "num_experts", "n_routed_experts")


def initialise(config: Any, *weights: Tensor) -> None:
    for weight in weights:
        nn.init.normal_(weight, std=getattr(config, "initializer_range", 0.02))


class Experts(nn.Module):
    """As MixtralExperts."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        counts = [count for name in _COUNT_NAMES if (count := getattr(config, name, None)) is not None]
        if not counts:
            raise ValueError(f"Experts: the config must have one of: {', '.join(_COUNT_NAMES)}")
        self.config = config
        self.num_experts: int = counts[0]
        self.hidden_dim: int = config.hidden_size
        self.intermediate_dim: int = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
        self.activation = activation_of(config)
        self.gate_up_proj = nn.Parameter(torch.empty(self.num_experts, 2 * self.intermediate_dim, self.hidden_dim))
        self.down_proj = nn.Parameter(torch.empty(self.num_experts, self.hidden_dim, self.intermediate_dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialise(self.config, self.gate_up_proj, self.down_proj)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return moe_experts(
            hidden_states, self.gate_up_proj, self.down_proj, top_k_index, top_k_weights, activation=self.activation
        )

    def extra_repr(self) -> str:
        return f"{self.num_experts} x {self.hidden_dim} x {self.intermediate_dim}, activation={self.activation}"
