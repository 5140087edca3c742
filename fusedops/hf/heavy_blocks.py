"""Finds the blocks that hold much of a model's weights and run the model's own code, and says what would help."""

import math
import sys
import weakref
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from fusedops import _torch
from fusedops.hf.attention.patch import AttentionPatch
from fusedops.hf.core import patch_of, probe
from fusedops.hf.core.patch import class_forward, forward_slot
from fusedops.hf.linear import four_bit
from fusedops.hf.mixer.patch import MixerPatch
from fusedops.hf.mlp.patch import MLPPatch
from fusedops.hf.report import Left

_LEAST_SHARE = 0.05  # for all the blocks of a class together
_KINDS = ("attention", "moe", "mlp")
_WRAPPED = (*_torch.WRAPPED, "base_layer")


class HeavyBlocks:
    """Iterates over them as the models are now. It keeps no model alive."""

    def __init__(self, wanted: Collection[str]) -> None:
        self.wanted = wanted
        self.models: list[tuple[str, weakref.ref[nn.Module]]] = []

    def watch(self, name: str, model: nn.Module) -> None:
        self.models.append((name, weakref.ref(model)))

    def __iter__(self) -> Iterator[Left]:
        for prefix, reference in self.models:
            if (model := reference()) is None:
                continue
            blocks = list(_blocks(prefix, model, is_fused=False))
            total, stock = sum(size for _, _, size, _ in blocks), Counter[type]()
            for _, module, size, is_fused in blocks:
                stock[type(module)] += 0 if is_fused else size
            for name, module, _, is_fused in blocks:
                if not is_fused and (share := stock[type(module)] / max(total, 1)) >= _LEAST_SHARE:
                    kind, remedy = _remedy(module)
                    if kind in self.wanted or kind not in _KINDS:  # Otherwise the user has chosen that.
                        yield Left(kind, name, type(module).__name__, f"{share:.0%} of the layers' weights; {remedy}")

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _remedy(module: nn.Module) -> tuple[str, str]:
    if _is_layer(module):
        return "linear", "its class multiplies by itself, where an nn.Linear or bitsandbytes' 4 bits would be fused"
    if any(isinstance(child, nn.Conv1d) for child in module.children()):
        return "mixer", "install the packages that transformers uses for it, such as `causal-conv1d`"
    kind = _kind_of(module)
    if patch_of(module) is None and vars(module).get(forward_slot(module)) not in (None, class_forward(module)):
        return kind, "turn off the library or hub kernel that has replaced its forward"
    implementation = getattr(getattr(module, "config", None), "_attn_implementation", None)
    if kind == "attention" and implementation and "transformers" in sys.modules:
        if sys.modules["transformers"].__version__.startswith("4."):
            return kind, "upgrade to transformers 5"
        if implementation not in ("sdpa", "eager"):
            return kind, 'load the model with `attn_implementation="sdpa"`'
    return kind, "`torch.compile` would fuse the work between its GEMMs"


def _kind_of(module: nn.Module) -> str:
    if "Experts" in type(module).__name__:
        return "moe"
    return "attention" if AttentionPatch.resembles(module) else "mlp" if MLPPatch.resembles(module) else "other"


def _blocks(name: str, module: nn.Module, is_fused: bool) -> Iterator[tuple[str, nn.Module, int, bool]]:
    """Each module that multiplies, the number of weights by which it does, and whether it is fused."""
    patch = patch_of(module)
    is_fused = is_fused or getattr(patch, "kind", None) in _KINDS
    is_fused = is_fused or (isinstance(patch, MixerPatch) and patch.functions.has_delta_rule)
    size = _own_weights(module)
    for key, child in module.named_children():
        path = f"{name}.{key}".lstrip(".")
        while (inner := next(filter(child._modules.__contains__, _WRAPPED), None)) is not None:
            child = child.get_submodule(inner)
        if isinstance(child, nn.Embedding) or key == "lm_head":
            continue
        if not _is_layer(child):
            yield from _blocks(path, child, is_fused)
        elif is_fused and type(child).forward is not nn.Linear.forward and not four_bit.is_four_bit(child):
            yield path, child, _own_weights(child), False
        else:
            size += _own_weights(child)
    if size and not hasattr(type(module), "config_class"):  # A model's own layers are its heads.
        yield name, module, size, is_fused


def _is_layer(module: nn.Module) -> bool:
    return not module._modules and isinstance(module._parameters.get("weight"), nn.Parameter)


def _own_weights(module: nn.Module) -> int:
    if isinstance(module, nn.Linear):  # A quantised weight has another shape.
        return module.in_features * module.out_features
    shapes = [probe.full_shape(each) for each in module.parameters(recurse=False)]
    return sum(math.prod(shape) for shape in shapes if len(shape) > 1)
