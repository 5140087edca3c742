"""The 4-bit linear layers of bitsandbytes, which is never imported from here."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fusedops import _torch
from fusedops.arrays.torch import DIRECT
from fusedops.hf.core import DTYPES, class_probe
from fusedops.hf.core.probe import noise
from fusedops.nn.plain import is_plain
from fusedops.ops.four_bit import FourBit, decoded

KIND = "four_bit"

# With fewer rows, as in generation, its own kernel wins: that never writes the decoded weight to memory.
LEAST_INFERENCE_ROWS = 64

_HOME = "bitsandbytes.nn.modules"
_SHARDED = "its weight is sharded or wrapped"


def is_four_bit(layer: Any) -> bool:
    return type(layer).__module__ == _HOME and type(layer).__name__ in ("Linear4bit", "LinearNF4", "LinearFP4")


def state_of(layer: Any) -> Any:
    """FSDP replaces the weight with a plain parameter, and the layer keeps the state for that."""
    state = getattr(layer._parameters.get("weight"), "quant_state", None)
    return layer.quant_state if state is None else state


def weight_of(layer: Any, unchanged: set[type] | None = None) -> FourBit | str:
    """With the dtype that the weight had before it was quantised; or why it cannot be read."""
    weight = _stored(layer)
    return weight if isinstance(weight, str) else class_probe.refusal(layer, _passes_probe, unchanged) or weight


def compute_dtype(layer: Any, x: Tensor) -> Any:
    """A layer that was given none takes it from its first input."""
    if not layer.compute_type_is_set:
        layer.set_compute_type(x)
        layer.compute_type_is_set = True
    return layer.compute_dtype or x.dtype


def _stored(layer: Any) -> FourBit | str:
    weight, state = layer._parameters.get("weight"), state_of(layer)
    if state is None:
        return "its weight has yet to be quantised"
    if type(weight).__module__ != _HOME and not is_plain(weight):
        return _SHARDED
    with _torch.no_subclass_functions():  # That of bitsandbytes is slow, and concerns only `chunk` and `split`.
        data = weight.data
    if not data.is_contiguous():
        return _SHARDED
    if getattr(state, "packing_format_for_cpu", False) or state.quant_type not in ("nf4", "fp4"):
        return "its weight is in another format"
    if len(state.shape) != 2 or data.nbytes != (state.shape[0] * state.shape[1] + 1) // 2 or state.dtype not in DTYPES:
        return "its weight is not the matrix that its state describes"
    if state.absmax.device != data.device:
        return "its weight and its scales are on different devices"
    scales, outer = (state.absmax, None, None, None), state.state2
    if state.nested:
        scales = outer.absmax, state.absmax, outer.code, state.offset
    blocks = state.blocksize, outer.blocksize if state.nested else 0
    codes = data if data.dtype is torch.uint8 and data.ndim == 2 else data.view(-1).view(torch.uint8)
    return FourBit(codes, *scales, *blocks, state.quant_type, state.shape, state.dtype)


def _passes_probe(layer: Any) -> bool:
    """On the layer's own device: on the CPU, bitsandbytes may compile its kernels."""
    state, probed, device = state_of(layer), copy.copy(layer), layer._parameters["weight"].device
    x, bias, scales, codes = (noise(shape, 1).to(device) for shape in ((16, 64), (8,), (8,), (256, 1)))
    weight = nn.Parameter((codes.abs() * 1e4 % 256).byte(), requires_grad=False)
    state = type(state)(scales.abs(), torch.Size((8, 64)), state.code, 64, state.quant_type, torch.float32)
    vars(probed).update(_parameters={"weight": weight, "bias": nn.Parameter(bias)}, quant_state=state, training=True)
    vars(probed).update(compute_dtype=torch.float32, compute_type_is_set=True, quant_storage=torch.uint8)
    expected = nn.functional.linear(x, decoded(DIRECT, _stored(probed)), bias)
    return bool((type(layer).forward(probed, x) - expected).norm() < 4e-3 * expected.norm())  # It may use TF32.
