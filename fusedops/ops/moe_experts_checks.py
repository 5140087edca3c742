"""The experts' arguments are checked before the first of their several launches, under the names the caller used."""

import math
from collections.abc import Sequence
from numbers import Real

from fusedops.arrays import Array
from fusedops.ops.gated_activation import ACTIVATIONS
from fusedops.ops.products import Gate
from fusedops.ops.routing import MOST_EXPERTS

LAYOUTS = ("halves", "interleaved", "ungated")
_FLOATS = ("float32", "bfloat16", "float16")
_INTEGERS = ("int32", "int64")


def _check_dtype(op: str, name: str, array: Array, allowed: tuple[str, ...]) -> None:
    if str(array.dtype).removeprefix("torch.") not in allowed:
        raise TypeError(f"{op}: {name} has dtype {array.dtype} but must be one of: {', '.join(allowed)}")


def _check_companion(op: str, name: str, array: Array, x: Array, rank: int) -> None:
    if not hasattr(array, "ndim") or not hasattr(array, "dtype"):
        raise TypeError(f"{op}: {name} must be an array, not {type(array).__name__}")
    if type(array.dtype) is not type(x.dtype) and hasattr(array.dtype, "kind") != hasattr(x.dtype, "kind"):
        raise TypeError(f"{op}: {name} and x are arrays of different libraries")
    if getattr(array, "device", None) != getattr(x, "device", None):
        raise ValueError(f"{op}: {name} is on device {array.device} but x is on {x.device}")
    if array.ndim != rank:
        raise ValueError(f"{op}: {name} has shape {list(array.shape)} but must have {rank} dimensions")


def _refuse_shape(op: str, name: str, array: Array, shape: Sequence[int], source: str) -> ValueError:
    return ValueError(f"{op}: {name} has shape {list(array.shape)} but must have {list(shape)}, to match {source}")


def check_gate(op: str, gate: Gate) -> None:
    for name, value, allowed in (("activation", gate.activation, ACTIVATIONS), ("layout", gate.layout, LAYOUTS)):
        if value not in allowed:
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
    _check_companion(op, "x", x, x, 2)
    _check_companion(op, "gate_up", gate_up, x, 3)
    _check_companion(op, "down", down, x, 3)
    _check_dtype(op, "x", x, _FLOATS)
    experts, outputs, hidden = gate_up.shape
    if hidden != x.shape[1]:
        raise ValueError(f"{op}: gate_up has {hidden} columns but x has {x.shape[1]}")
    if not 1 <= experts <= MOST_EXPERTS:
        raise ValueError(f"{op}: gate_up has {experts} experts but must have from 1 to {MOST_EXPERTS}")
    if gate.layout != "ungated" and outputs % 2:
        raise ValueError(f"{op}: gate_up has {outputs} rows for each expert, which is not even")
    if cast:
        _check_dtype(op, "gate_up", gate_up, _FLOATS)
    elif gate_up.dtype != x.dtype:
        raise TypeError(f"{op}: gate_up has dtype {gate_up.dtype} but x has {x.dtype}")
    _check_like_gate_up(op, "down", down, gate_up, (experts, hidden, outputs // (1 if gate.layout == "ungated" else 2)))
    for name, bias, columns in (("gate_up_bias", biases[0], outputs), ("down_bias", biases[1], hidden)):
        if bias is not None:
            _check_companion(op, name, bias, x, 2)
            _check_like_gate_up(op, name, bias, gate_up, (experts, columns))


def _check_like_gate_up(op: str, name: str, array: Array, gate_up: Array, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise _refuse_shape(op, name, array, shape, f"gate_up's {list(gate_up.shape)}")
    if array.dtype != gate_up.dtype:
        raise TypeError(f"{op}: {name} has dtype {array.dtype} but gate_up has {gate_up.dtype}")


def check_routing(op: str, x: Array, index: Array, weights: Array, weights_name: str = "top_k_weights") -> None:
    _check_companion(op, "top_k_index", index, x, 2)
    _check_companion(op, weights_name, weights, x, 2)
    _check_dtype(op, "top_k_index", index, _INTEGERS)
    _check_dtype(op, weights_name, weights, _FLOATS)
    if index.shape[0] != x.shape[0]:
        raise ValueError(f"{op}: top_k_index has {index.shape[0]} tokens but x has {x.shape[0]}")
    if weights.shape != index.shape:
        raise _refuse_shape(op, weights_name, weights, index.shape, "top_k_index")


def check_like_x(op: str, name: str, array: Array, x: Array) -> None:
    """Any float dtype will do."""
    _check_companion(op, name, array, x, 2)
    _check_dtype(op, name, array, _FLOATS)
    if array.shape != x.shape:
        raise _refuse_shape(op, name, array, x.shape, "x")
