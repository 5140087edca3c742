"""Stacked experts with four bits, or with the adapters of PEFT's `target_parameters`, whose wrappers are bypassed."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedops.arrays.torch import DIRECT, backend_of
from fusedops.autograd.frozen_experts import frozen_experts
from fusedops.autograd.function import snapshot
from fusedops.hf.core import class_probe, unsupported
from fusedops.hf.core.probe import noise
from fusedops.hf.linear import lora
from fusedops.hf.linear.frozen import MISFIT, TRACED, TRAINED
from fusedops.hf.linear.weights import OBSERVED
from fusedops.nn.four_bit import FourBitTensor
from fusedops.nn.plain import is_observed
from fusedops.ops.frozen_experts import Experts
from fusedops.ops.lora import Adapter, Layer
from fusedops.ops.moe_experts import Plan
from fusedops.ops.routing import MOST_EXPERTS

KIND = "expert_lora"
IN_FP8 = "its weights have to be merged or decoded for FP8"

# By the name of a parameter, to which each adds scale * b @ a.
Adapters = Mapping[str, Sequence[Adapter]]


def unwrapped(module: Any) -> tuple[Any, Adapters] | str:
    """The experts within any wrappers and those wrappers' adapters, or why they have to be called."""
    adapters: dict[str, list[Adapter]] = {}
    while lora.is_wrapper(module):
        if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "ParamWrapper"):
            return f"it is a {type(module).__module__}.{type(module).__name__}"
        if reason := OBSERVED if is_observed(module) else class_probe.refusal(module, _passes_probe):
            return reason
        if isinstance(found := lora.active_adapters(module), str):
            return found
        if module.num_experts < 2 or any([each.dropout for each in found]):
            return "it is not a plain adapter of stacked weights"
        adapters.setdefault(module.parameter_name, []).extend([_by_expert(module, each) for each in found])
        module = module._modules["base_layer"]
    return module, adapters


def _by_expert(wrapper: Any, adapter: Adapter) -> Adapter:
    count = wrapper.num_experts
    a, b = adapter.a.unflatten(0, (count, -1)), adapter.b.unflatten(1, (-1, count)).permute(2, 0, 1)
    as_stored = Adapter(a, b, adapter.scale)
    return as_stored if getattr(wrapper, "_did_swap_in_out_features", False) else _transposed(as_stored)


def _transposed(adapter: Adapter) -> Adapter:
    return Adapter(adapter.b.mT, adapter.a.mT, adapter.scale)


def applies(stored: Sequence[Any], adapters: Adapters | None) -> bool:
    return adapters is not None or type(stored[0]) is FourBitTensor or type(stored[1]) is FourBitTensor


def read(x: Any, stored: Mapping[str, Any], adapters: Adapters | None, transposed: bool, plan: Plan) -> Experts | str:
    """`stored` has gate and up, down, and then perhaps their biases."""
    (up, down, *biases), adapters = stored.values(), adapters or {}
    if not set(list(stored)[:2]).issuperset(adapters):
        return "an adapter is on another parameter than the two weights"
    tensors = [each.four_bit.scales if type(each) is FourBitTensor else each for each in stored.values()]
    matrices = [matrix for found in adapters.values() for each in found for matrix in each[:2]]
    if reason := unsupported(x, *tensors, *matrices) or (None if backend_of(x) is DIRECT else TRACED):
        return reason
    if torch.is_grad_enabled() and any([each.requires_grad for each in stored.values()]):
        return TRAINED
    if up.ndim != 3 or down.ndim != 3 or down.shape[0] > MOST_EXPERTS:
        return f"the weights are not gathered, or have more than {MOST_EXPERTS} experts"
    is_cast, layers = torch.is_autocast_enabled(x.device.type), []
    dtype = torch.get_autocast_dtype(x.device.type) if is_cast else up.dtype
    if not is_cast and any([each.dtype is not dtype for each in stored.values()]):
        return "the operands differ in dtype"
    for name, weight, bias in zip(stored, (up, down), biases or (None, None), strict=False):
        found = adapters.get(name, ())
        if any([(*each.b.shape[:2], each.a.shape[2]) != weight.shape for each in found]):
            return MISFIT
        weight = weight.four_bit._replace(dtype=dtype) if type(weight) is FourBitTensor else weight.to(dtype)
        found = [_transposed(each) for each in found] if transposed else found
        layers.append(Layer(weight, None if bias is None else bias.to(dtype), found))
    return Experts(layers[0], layers[1], transposed, plan)


def compute(x: Tensor, index: Tensor, scores: Tensor, experts: Experts, addend: Tensor | None = None) -> Tensor:
    """The result has the dtype of the addend, or else of x."""
    dtype, down = experts.up.weight.dtype, experts.down
    experts = experts._replace(down=down._replace(bias=snapshot(down.bias, scores)))
    tokens = x if experts.plan.scales_input else x.to(dtype)  # Eager code scales x before autocast rounds it.
    return frozen_experts(tokens, index, scores, experts, (x if addend is None else addend).dtype, addend)


class _Stack(nn.Module):
    def __init__(self, name: str, weight: Tensor) -> None:
        super().__init__()
        self.name = name
        self.register_parameter(name, nn.Parameter(weight))

    def forward(self, x: Tensor) -> Tensor:
        return x * getattr(self, self.name)


def _passes_probe(wrapper: Any) -> bool:
    x, weight, a, b = (noise(shape, seed) for seed, shape in enumerate(((3, 4, 4), (3, 4, 4), (6, 4), (4, 6))))
    flags = [{"_did_swap_in_out_features": flag} for flag in (False, True)]
    for flag in flags if flags[0].keys() <= vars(wrapper).keys() else [{}]:
        for probed, scale in lora.in_each_state(wrapper, _Stack(wrapper.parameter_name, weight), a, b, nn.Identity()):
            vars(probed).update(flag, num_experts=3, _param_ndim=3)
            adapter = _by_expert(probed, Adapter(a, b, scale))
            if not torch.allclose(
                type(wrapper).forward(probed, x), x * (weight + scale * adapter.b @ adapter.a), 1e-4, 1e-5
            ):
                return False
    return True
