"""Gated MLPs, built from a Hugging Face config or any object with its attributes."""

from typing import Any

from torch import Tensor, nn

from fusedops.functional.elementwise import gated_activation, packed_gated_activation
from fusedops.functional.linear import gated_mlp, packed_gated_mlp
from fusedops.nn.plain import mlp_weights
from fusedops.ops.gated_activation import ACTIVATIONS

_HUGGING_FACE_NAMES = {
    "swish": "silu",
    "gelu_python": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def activation_of(config: Any) -> str:
    name = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", "silu")
    activation = _HUGGING_FACE_NAMES.get(name, name)
    if activation not in ACTIVATIONS:
        known = ", ".join([*ACTIVATIONS, *_HUGGING_FACE_NAMES])
        raise ValueError(f"the config's hidden_act is {name!r} but the activation must be one of: {known}")
    return activation


class _GatedMLP(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.hidden_size: int = config.hidden_size
        self.intermediate_size: int = config.intermediate_size
        self.activation = activation_of(config)

    def _linear(self, in_features: int, out_features: int) -> nn.Linear:
        return nn.Linear(in_features, out_features, bias=getattr(self.config, "mlp_bias", False))

    def _separate(self, x: Tensor, gate: nn.Module, up: nn.Module, down: nn.Module) -> Tensor:
        if weights := mlp_weights(x, gate, up, down):
            return gated_mlp(x, *weights, activation=self.activation)
        return down(gated_activation(gate(x), up(x), self.activation))

    def extra_repr(self) -> str:
        return f"activation={self.activation}"


class SwiGLUMLP(_GatedMLP):
    """As LlamaMLP."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.gate_proj = self._linear(self.hidden_size, self.intermediate_size)
        self.up_proj = self._linear(self.hidden_size, self.intermediate_size)
        self.down_proj = self._linear(self.intermediate_size, self.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self._separate(x, self.gate_proj, self.up_proj, self.down_proj)


class PackedSwiGLUMLP(_GatedMLP):
    """As Phi3MLP."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.gate_up_proj = self._linear(self.hidden_size, 2 * self.intermediate_size)
        self.down_proj = self._linear(self.intermediate_size, self.hidden_size)

    def forward(self, hidden_states: Tensor) -> Tensor:
        if weights := mlp_weights(hidden_states, self.gate_up_proj, self.down_proj):
            return packed_gated_mlp(hidden_states, *weights, activation=self.activation)
        return self.down_proj(packed_gated_activation(self.gate_up_proj(hidden_states), self.activation))


class BlockSparseTop2MLP(_GatedMLP):
    """As one expert of transformers 4's Mixtral: w1 is the gate, w3 up and w2 down."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.w1 = self._linear(self.hidden_size, self.intermediate_size)
        self.w2 = self._linear(self.intermediate_size, self.hidden_size)
        self.w3 = self._linear(self.hidden_size, self.intermediate_size)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self._separate(hidden_states, self.w1, self.w3, self.w2)
