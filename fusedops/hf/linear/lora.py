"""PEFT's plain LoRA layer as one op. Patched blocks ask at every call, so it may be added before or after the patch."""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from fusedops import _torch
from fusedops.arrays.torch import DIRECT, backend_of
from fusedops.autograd.function import cast_for_gemm
from fusedops.autograd.lora import lora_linear
from fusedops.hf.core import Guard, unsupported, unsupported_gemm
from fusedops.hf.core.probe import UnrecognisedError, failures_as_unrecognised, neutral_state, noise
from fusedops.hf.linear import weights
from fusedops.nn.plain import is_observed

KIND = "lora"

_findings: dict[Any, tuple[bool, Guard | None]] = {}  # by forward


def fused(layer: Any, x: Any, copies: dict[int, Tensor] | None) -> Tensor | None:
    """layer(x), or None if it has to be called. See `dense.project` for `copies`."""
    linear, children = weights.read(layer), layer._modules
    if linear is None or linear.in_fp8 or (name := linear.adapter) is None:
        return None
    down, dropout = children["lora_A"][name], children["lora_dropout"][name]
    adapter, scale = weights.bare_weights(down, children["lora_B"][name]), layer.scaling[name]
    weight, bias = linear[:2]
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
        if (version := _torch.version_of(x)) not in copies:
            copies[version] = x.clone()
        cast = copies[version]
    return lora_linear(cast, weight, bias, a if low is None else None, low, b, scale)


def _suit_kernels(x: Any, frozen: list[Tensor], a: Tensor, b: Tensor) -> bool:
    if unsupported_gemm(x, *frozen) or unsupported(x, a, b) or backend_of(x) is not DIRECT:
        return False
    if any(each.requires_grad for each in frozen):
        return False
    weight = frozen[0]
    if x.shape[-1:] != weight.shape[1:] or (b.shape[0], a.shape[-1]) != weight.shape or a.shape[0] != b.shape[-1]:
        return False
    # An fp32 adapter is split into 16-bit high and low parts, for which fp16 has too little range.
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
    probed = copy.copy(layer)
    children = {"lora_A": _holding(a), "lora_B": _holding(b), "lora_dropout": nn.Tanh()}
    tables = {key: nn.ModuleDict({name: child}) for key, child in children.items()}
    vars(probed).update(_modules={**layer._modules, **tables, "base_layer": _holding(weight)}, scaling={name: 1.5})
    ours = lora_linear(x, weight, None, None, probed.lora_A[name](x.tanh()), b, 1.5)
    return torch.allclose(type(layer).forward(probed, x), ours, rtol=1e-4, atol=1e-5)


def _holding(weight: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    return linear
