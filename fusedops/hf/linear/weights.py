"""Whether a layer's weight may be read in place of calling it: `plain.dense_parameters`, with FP8, 4 bits and adapters.

It is asked at every call, since hooks, adapters and wrappers can be added at any time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedops.hf.core import patch_of
from fusedops.hf.linear import four_bit, lora
from fusedops.nn import plain
from fusedops.ops.lora import Adapter

OBSERVED = "it has hooks, or a forward of its own"


class Linear(NamedTuple):
    """What calling a layer would compute: x @ weight.T + bias, and then its adapters' updates."""

    weight: Any  # a tensor or a `FourBit`
    bias: Tensor | None
    in_fp8: bool = False
    adapters: Sequence[Adapter] = ()


def read(layer: Any, unchanged: set[type] | None = None) -> Linear | str:
    """Or why the layer has to be called. `unchanged` is as for `class_probe.refusal`."""
    if type(layer) is nn.Linear:
        if (parameters := plain.dense_parameters(layer)) is not None:
            return Linear(*parameters)
        patch = patch_of(layer)
        if patch is not None and patch.fp8 is not None and patch.is_whole_call(layer) and plain.is_plain(layer.weight):
            return Linear(layer.weight, layer.bias, in_fp8=True)
        return "it has hooks or a forward of its own, or its weight is sharded or wrapped"
    if is_dynamo_compiling() or not ((is_packed := four_bit.is_four_bit(layer)) or lora.is_wrapper(layer)):
        return f"it is a {type(layer).__name__}"
    if plain.is_observed(layer):
        return OBSERVED
    if is_packed:
        weight = four_bit.weight_of(layer, unchanged)
        return weight if isinstance(weight, str) else Linear(weight, layer.bias)
    if isinstance(adapters := lora.adapters_of(layer, unchanged), str):
        return adapters
    if isinstance(base := read(layer._modules["base_layer"], unchanged), str):
        return f"in its base layer, {base}"
    return Linear(*base[:3], [*base.adapters, *adapters])


def fp8_state(layer: Any) -> Any:
    """The `Fp8State` of an nn.Linear that is patched for FP8, or None."""
    patch = patch_of(layer) if type(layer) is nn.Linear else None
    return None if patch is None else patch.fp8


def bare_weights(*layers: Any, in_fp8: bool = False) -> list[Tensor] | None:
    """Their weights, if each is an nn.Linear with no bias."""
    weights = []
    for layer in layers:
        if type(layer) is not nn.Linear or isinstance(linear := read(layer), str):
            return None
        if linear.bias is not None or linear.in_fp8 != in_fp8:
            return None
        weights.append(linear.weight)
    return weights
