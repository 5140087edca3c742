"""PEFT's LoRA layers, which is never imported from here. They are read at every call, so may come at any time."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fusedops.hf.core import class_probe
from fusedops.hf.core.probe import noise
from fusedops.hf.linear import dropout
from fusedops.nn import plain
from fusedops.ops.lora import Adapter

KIND = "lora"

_LINEAR = {("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit")}


def is_wrapper(layer: Any) -> bool:
    """Of any of PEFT's methods."""
    return "base_layer" in getattr(layer, "_modules", ())


def base_of(layer: Any) -> Any:
    return base_of(layer._modules["base_layer"]) if is_wrapper(layer) else layer


def adapters_of(layer: Any, unchanged: set[type] | None = None) -> list[Adapter] | str:
    """Those that a linear layer's wrapper would apply, or why it has to be called. Its own hooks are not looked at."""
    if not _is_linear(layer):
        return f"it is a {type(layer).__module__}.{type(layer).__name__}"
    return class_probe.refusal(layer, _passes_probe, unchanged) or active_adapters(layer)


def active_adapters(layer: Any) -> list[Adapter] | str:
    if layer.disable_adapters:
        return "its disabled adapters have yet to be unmerged" if layer.merged else []
    if layer.merged:
        return []
    if not getattr(layer, "cast_input_dtype_enabled", True):
        return "its casts are switched off"
    adapters, children = [], layer._modules
    tables = children["lora_A"]._modules, children["lora_B"]._modules, children["lora_dropout"]._modules
    for name in layer.active_adapters:
        if name not in tables[0]:
            continue
        if variant := _variant(layer, name):
            return f"its adapter is {variant}"
        matrices, rate = plain.dense_parameters(tables[0][name], tables[1][name]), dropout.rate_of(tables[2][name])
        if matrices is None:
            return "its adapter's matrices have hooks, or are wrapped or sharded"
        if matrices[1] is not None or matrices[3] is not None:
            return "its adapter has a bias"
        if rate is None:
            return "its dropout has hooks, works in place or is not torch's"
        if not isinstance(scale := layer.scaling[name], (int, float)):
            return "its scale is not a number"
        adapters.append(Adapter(matrices[0], matrices[2], scale, rate))
    return adapters


def take_dropouts(layer: Any) -> None:
    """Before a layer runs apart that another pass might fuse. Variants always keep torch's masks."""
    if _is_linear(layer):
        for name, module in layer.lora_dropout.items():
            if _variant(layer, name) is None:
                dropout.take(module)
        take_dropouts(layer.base_layer)


def _is_linear(layer: Any) -> bool:
    return (type(layer).__module__, type(layer).__name__) in _LINEAR


def _variant(layer: Any, name: str) -> str | None:
    if name in getattr(layer, "lora_variant", ()):
        return f"a {type(layer.lora_variant[name]).__name__}"
    return "DoRA" if getattr(layer, "use_dora", {}).get(name) else None  # Older releases have only this flag.


def holding(weight: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    return linear


def in_each_state(layer: Any, base: nn.Module, a: Tensor, b: Tensor, before: nn.Module) -> list[tuple[Any, float]]:
    """Copies of `layer` for a probe, each with the scale at which it should apply the adapter."""
    children = {"lora_A": holding(a), "lora_B": holding(b), "lora_dropout": before}
    tables = {key: nn.ModuleDict({"first": child, "second": child}) for key, child in children.items()}
    usual: dict[str, Any] = {"_modules": {**layer._modules, **tables, "base_layer": base}}
    usual |= {"_active_adapter": ["first"], "_disable_adapters": False, "merged_adapters": [], "lora_variant": {}}
    usual |= {"use_dora": {"first": False, "second": False}, "scaling": {"first": 1.5, "second": 0.25}}
    states: list[tuple[dict[str, Any], float]] = [({}, 1.5), ({"_active_adapter": ["first", "second"]}, 1.75)]
    states += [({"_disable_adapters": True}, 0.0), ({"merged_adapters": ["first"]}, 0.0)]
    copies = [(copy.copy(layer), scale) for _, scale in states]
    for (probed, _), (changes, _) in zip(copies, states, strict=True):
        vars(probed).update(usual | changes)
    return copies


def _passes_probe(layer: Any) -> bool:
    x, weight, a, b = (noise(shape, seed) for seed, shape in enumerate(((3, 5), (4, 5), (2, 5), (4, 2))))
    return all(
        torch.allclose(type(layer).forward(probed, x), x @ weight.T + scale * x.tanh() @ a.T @ b.T, 1e-4, 1e-5)
        for probed, scale in in_each_state(layer, holding(weight), a, b, nn.Tanh())
    )
