"""Whether a layer's weight may be read in place of calling it: `plain.dense_parameters`, with FP8 and adapters too.

It is asked at every call, since hooks, adapters and wrappers can be added at any time.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedops.hf.core import patch_of
from fusedops.nn import plain


class Linear(NamedTuple):
    """What calling a layer would compute: x @ weight.T + bias, and then its adapter's update."""

    weight: Tensor
    bias: Tensor | None
    in_fp8: bool = False
    adapter: str | None = None  # the name of PEFT's one active, plain LoRA adapter


def read(layer: Any) -> Linear | None:
    """None if the layer has to be called: it has hooks, is wrapped, quantised or sharded, or is of another class."""
    if (parameters := plain.dense_parameters(layer)) is not None:
        return Linear(*parameters)
    if type(layer) is nn.Linear:
        patch = patch_of(layer)
        if patch is not None and patch.fp8 is not None and patch.is_whole_call(layer) and plain.is_plain(layer.weight):
            return Linear(layer.weight, layer.bias, in_fp8=True)
    elif is_lora(layer) and not plain.is_observed(layer) and (name := _sole_adapter(layer)) is not None:
        base = read(layer._modules["base_layer"])
        return None if base is None else Linear(*base[:3], name)
    return None


def bare_weights(*layers: Any, in_fp8: bool = False) -> list[Tensor] | None:
    """Their weights, if none has a bias or an adapter."""
    weights = []
    for layer in layers:
        linear = read(layer)
        if linear is None or linear.bias is not None or linear.in_fp8 != in_fp8 or linear.adapter is not None:
            return None
        weights.append(linear.weight)
    return weights


def is_lora(layer: Any) -> bool:
    return (type(layer).__module__, type(layer).__name__) == ("peft.tuners.lora.layer", "Linear")


def _sole_adapter(layer: Any) -> str | None:
    """Its name, if just one is applied, and that is no variant such as DoRA."""
    if layer.disable_adapters or layer.merged or not getattr(layer, "cast_input_dtype_enabled", True):
        return None
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1 or names[0] in getattr(layer, "lora_variant", ()) or layer.use_dora.get(names[0]):
        return None
    return names[0]
