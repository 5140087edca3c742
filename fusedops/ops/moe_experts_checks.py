"""The experts' arguments are checked before the first of their several launches, under the names the caller used."""

import math
from collections.abc import Sequence
from numbers import Real

from fusedops.arrays import Array, backend_of
from fusedops.ops.gated_activation import ACTIVATIONS
from fusedops.ops.gemm import Gate
from fusedops.ops.operands import FLOATS, INTEGERS, require_dtype, require_like, require_rank
from fusedops.ops.routing import MOST_EXPERTS

LAYOUTS = ("halves", "interleaved", "ungated")


def check_gate(op: str, gate: Gate) -> None:
    for name, value, allowed in (("activation", gate.activation, ACTIVATIONS), ("layout", gate.layout, LAYOUTS)):
        if not isinstance(value, str) or value not in allowed:
            raise ValueError(f"{op}: {name} is {value!r} but must be one of: {', '.join(allowed)}")
    for name, number, least in (("limit", gate.limit, 0), ("up_offset", gate.up_offset, -math.inf)):
        if not isinstance(number, (int, float, Real)):
            raise TypeError(f"{op}: {name} must be a number, not {type(number).__name__}")
        if not number > least or (name == "up_offset" and number == math.inf):
            raise ValueError(f"{op}: {name} is {number} but must be {'positive' if name == 'limit' else 'finite'}")


def check_weights(
    op: str, x: Array, gate_up: Array, down: Array, biases: Sequence[Array | None], gate: Gate, *, cast: bool = False
) -> None:
    """With `cast`, x is yet to be given the weights' dtype."""
    check_gate(op, gate)
    require_rank(f"{op}: x", x, 2, "tokens, hidden")
    require_rank(f"{op}: gate_up", gate_up, 3, "experts, outputs, hidden")
    require_dtype(f"{op}: x", x, FLOATS)
    experts, outputs, hidden = gate_up.shape
    if hidden != x.shape[1]:
        raise ValueError(f"{op}: gate_up has {hidden} columns but x has {x.shape[1]}")
    if not 1 <= experts <= MOST_EXPERTS:
        raise ValueError(f"{op}: gate_up has {experts} experts but must have from 1 to {MOST_EXPERTS}")
    if gate.layout != "ungated" and outputs % 2:
        raise ValueError(f"{op}: gate_up has {outputs} rows for each expert, which is not even")
    if cast:
        require_dtype(f"{op}: gate_up", gate_up, FLOATS)
    dtype, width = gate_up.dtype, outputs // (1 if gate.layout == "ungated" else 2)
    require_like(f"{op}: gate_up", gate_up, (experts, outputs, hidden), None if cast else x.dtype, x, "x")
    require_like(f"{op}: down", down, (experts, hidden, width), dtype, gate_up, "gate_up")
    for name, bias, columns in (("gate_up_bias", biases[0], outputs), ("down_bias", biases[1], hidden)):
        if bias is not None:
            require_like(f"{op}: {name}", bias, (experts, columns), dtype, gate_up, "gate_up")


def check_routing(op: str, x: Array, index: Array, weights: Array, weights_name: str = "top_k_weights") -> None:
    require_rank(f"{op}: top_k_index", index, 2, "tokens, k")
    shape = x.shape[0], index.shape[1]
    require_like(f"{op}: top_k_index", index, shape, None, x, "x")
    require_dtype(f"{op}: top_k_index", index, INTEGERS)
    require_like(f"{op}: {weights_name}", weights, shape, None, index, "top_k_index")
    require_dtype(f"{op}: {weights_name}", weights, FLOATS)
    tokens, k = shape
    # A trace leaves this to the kernel: asking would put a bound on a symbolic size, which `torch.export` refuses.
    if not backend_of(x, f"{op}: x").traced and tokens * k >= 2**31:
        raise ValueError(f"{op}: top_k_index has {tokens} tokens of {k} slots but must have under 2^31 slots in all")


def check_like_x(op: str, name: str, array: Array, x: Array) -> None:
    """Any float dtype will do."""
    require_like(f"{op}: {name}", array, x.shape, None, x, "x")
    require_dtype(f"{op}: {name}", array, FLOATS)
