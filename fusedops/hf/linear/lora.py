"""PEFT's plain LoRA layer as one op. Patched blocks ask at every call, so it may be added before or after the patch."""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedops.arrays.torch import DIRECT, backend_of
from fusedops.autograd.function import cast_for_gemm
from fusedops.autograd.lora import lora_linear
from fusedops.hf.core.guard import Guard
from fusedops.hf.core.inputs import unsupported, unsupported_mix
from fusedops.hf.core.patch import patch_of
from fusedops.hf.core.probe import UnrecognisedError, failures_as_unrecognised, neutral_state, noise
from fusedops.hf.report import JoinCounter
from fusedops.nn.plain import is_observed, is_plain_linear, plain_weights

KIND = "lora"

_findings: dict[Any, tuple[bool, Guard | None]] = {}  # by forward


def project(counter: JoinCounter, layer: Any, x: Any, copies: dict[int, Tensor] | None) -> Any:
    """layer(x). The layers of one x share `copies` of it, by its version. None: nothing else can write to x."""
    if type(layer) is nn.Linear or is_dynamo_compiling() or not _is_lora(type(layer)):
        return layer(x)
    y = _fused(layer, x, copies)
    counter.count(KIND, y is not None)
    return layer(x) if y is None else y


def gives_new_tensor(layer: Any) -> bool:
    """Whether nothing but its caller sees what `layer` returns."""
    if type(layer) is not nn.Linear and _is_lora(type(layer)) and not is_observed(layer):
        layer = layer._modules["base_layer"]
    if is_plain_linear(layer):
        return True
    patch = patch_of(layer) if type(layer) is nn.Linear else None  # FP8's
    return patch is not None and patch.is_whole_call(layer)


def _is_lora(layer_type: type) -> bool:
    return (layer_type.__module__, layer_type.__name__) == ("peft.tuners.lora.layer", "Linear")


def _fused(layer: Any, x: Any, copies: dict[int, Tensor] | None) -> Tensor | None:
    name = _sole_adapter(layer)
    children = layer._modules
    if name is None or is_observed(layer) or not is_plain_linear(base := children["base_layer"]):
        return None
    down, dropout = children["lora_A"][name], children["lora_dropout"][name]
    adapter, scale = plain_weights(down, children["lora_B"][name]), layer.scaling[name]
    weight, bias = base.weight, base.bias
    frozen = [weight] if bias is None else [weight, bias]
    if adapter is None or not isinstance(scale, int | float) or not _suit_kernels(x, frozen, *adapter):
        return None
    # PEFT's base layer reads x before a dropout can write to it, and ours after.
    if dropout.__dict__.get("inplace") or not _follows_formula(layer, name):
        return None
    a, b = adapter
    low = None if _passes_through(dropout) else down(dropout(x.to(a.dtype)))  # The stock call draws the stock mask.
    cast, weight, bias = cast_for_gemm(x, weight, bias)
    # PEFT saves x cast to the adapter's dtype, so x may be written to.
    saves_x = low is None and cast is x and a.requires_grad and torch.is_grad_enabled()
    if saves_x and copies is not None and x.dtype != a.dtype:
        if (version := 0 if x.is_inference() else x._version) not in copies:
            copies[version] = x.clone()
        cast = copies[version]
    return lora_linear(cast, weight, bias, a if low is None else None, low, b, scale)


def _sole_adapter(layer: Any) -> str | None:
    """Its name, if just one is applied, and that is no variant such as DoRA."""
    if layer.disable_adapters or layer.merged or not getattr(layer, "cast_input_dtype_enabled", True):
        return None
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1 or names[0] in getattr(layer, "lora_variant", ()) or layer.use_dora.get(names[0]):
        return None
    return names[0]


def _suit_kernels(x: Any, frozen: list[Tensor], a: Tensor, b: Tensor) -> bool:
    if unsupported(x, *frozen, a, b) or unsupported_mix(x, *frozen) or backend_of(x) is not DIRECT:
        return False
    if any(each.requires_grad for each in frozen):
        return False
    weight = frozen[0]
    if x.shape[-1:] != weight.shape[1:] or (b.shape[0], a.shape[-1]) != weight.shape or a.shape[0] != b.shape[-1]:
        return False
    # fp16 has too little range to hold the parts of an fp32 value.
    exact = b.dtype is x.dtype or (x.dtype is torch.bfloat16 and b.dtype is torch.float32)
    return a.dtype is b.dtype and (exact or torch.is_autocast_enabled(x.device.type))


def _passes_through(dropout: nn.Module) -> bool:
    idle = type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not (dropout.training and dropout.p))
    return idle and not is_observed(dropout)


def _follows_formula(layer: Any, name: str) -> bool:
    """Probed again whenever its code changes, since releases of PEFT differ and other libraries replace parts of it."""
    forward = type(layer).forward
    follows, guard = _findings.get(forward, (None, None))
    if follows is None or (guard is not None and guard.changed(layer)):
        follows, guard = False, None
        with suppress(UnrecognisedError), neutral_state(), torch.no_grad(), failures_as_unrecognised():
            guard = Guard(layer)
            follows = _passes_probe(layer, name)
        _findings[forward] = follows, guard
    return follows


def _passes_probe(layer: Any, name: str) -> bool:
    x, weight, a, b = (noise(shape, seed) for seed, shape in enumerate(((3, 5), (4, 5), (2, 5), (4, 2))))
    stand_in = copy.copy(layer)
    children = {"lora_A": _holding(a), "lora_B": _holding(b), "lora_dropout": nn.Tanh()}
    tables = {key: nn.ModuleDict({name: child}) for key, child in children.items()}
    vars(stand_in).update(_modules={**layer._modules, **tables, "base_layer": _holding(weight)}, scaling={name: 1.5})
    ours = lora_linear(x, weight, None, None, stand_in.lora_A[name](x.tanh()), b, 1.5)
    return torch.allclose(type(layer).forward(stand_in, x), ours, rtol=1e-4, atol=1e-5)


def _holding(weight: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    return linear
