"""Gated MLPs, grouped GEMMs and experts."""

import math

from fusedops import ops
from fusedops.arrays import Array, is_torch
from fusedops.kernel_config import DEFAULT, KernelConfig
from fusedops.ops.gemm import Gate


def gated_mlp(x: Array, gate_weight: Array, up_weight: Array, down_weight: Array, *, activation: str = "silu") -> Array:
    """down(activation(gate(x)) * up(x)), with each weight [outputs, inputs], as `nn.Linear` holds it."""
    if is_torch(x):
        import fusedops.autograd as adapter

        return adapter.gated_mlp.apply("gated_mlp", x, (gate_weight, up_weight, down_weight), activation)
    return ops.gated_mlp.forward(x, gate_weight, up_weight, down_weight, activation=activation)


def packed_gated_mlp(x: Array, gate_up_weight: Array, down_weight: Array, *, activation: str = "silu") -> Array:
    """`gated_mlp` with gate's and up's rows in one weight, gate first. That weight gets one gradient."""
    if is_torch(x):
        import fusedops.autograd as adapter

        return adapter.gated_mlp.apply("packed_gated_mlp", x, (gate_up_weight, down_weight), activation)
    return ops.gated_mlp.forward_packed(x, gate_up_weight, down_weight, activation=activation)


def grouped_linear(
    x: Array,
    weight: Array,
    offsets: Array,
    bias: Array | None = None,
    *,
    main_grad: Array | None = None,
    config: KernelConfig = DEFAULT,
) -> Array:
    """x[rows of group g] @ weight[g].T + bias[g]. `offsets` holds each group's end row; later rows give zeros.

    With `main_grad`, an fp32 tensor of the weight's shape, backward adds the weight's gradient to that instead.
    """
    if is_torch(x):
        import fusedops.autograd as adapter

        x, weight, bias = adapter.function.cast_for_gemm(x, weight, bias)
        return adapter.function.call(adapter.GroupedLinearFunction, x, weight, offsets, bias, main_grad, config)
    if main_grad is not None:
        raise TypeError("grouped_linear: main_grad needs autograd; give it to fusedops.ops.grouped_linear.backward")
    return ops.grouped_linear.forward(x, weight, offsets, bias, config=config)


def moe_experts(
    x: Array,
    gate_up: Array,
    down: Array,
    top_k_index: Array,
    top_k_weights: Array,
    *,
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    activation: str = "silu",
    layout: str = "halves",
    limit: float = math.inf,
    up_offset: float = 0.0,
) -> Array:
    """For each token of x [tokens, H], the weighted sum of its k experts' gated MLPs.

    gate_up is [E, 2I, H] and down [E, H, I], with any strides; top_k_index and top_k_weights are [tokens, k]. An id
    equal to E adds nothing, and any other outside [0, E) stops the program. An expert's hidden value is
    activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset), where gate and up are the "halves" of
    gate_up's outputs or "interleaved"; if `layout` is "ungated", gate_up is [E, I, H] and it is activation(gate).
    """
    arrays = (x, gate_up, down, top_k_index, top_k_weights)
    gate = Gate(activation, layout, limit, up_offset)
    if is_torch(x):
        import fusedops.autograd as adapter

        return adapter.moe_experts.moe_experts(*arrays, (gate_up_bias, down_bias), gate)
    return ops.moe_experts.forward(*arrays, gate_up_bias=gate_up_bias, down_bias=down_bias, **gate._asdict())
