"""Runs projections of one input as one op, where some have adapters or four bits. Their own weights must be frozen."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops import _torch
from fusedops.arrays.torch import DIRECT, backend_of
from fusedops.autograd import lora as lora_function
from fusedops.hf.core import DTYPES, unsupported
from fusedops.hf.linear import four_bit, lora, weights
from fusedops.hf.report import JoinCounter
from fusedops.ops.four_bit import FourBit
from fusedops.ops.lora import Adapter, Layer

TRAINED = "its own weight or bias is trained"
TRACED = "a tracer or a dispatch mode has to see its own ops"
MISFIT = "its shapes do not fit"

Dtypes = tuple[torch.dtype, torch.dtype]  # of the GEMMs, and of the result


def kinds_of(module: Any) -> list[str]:
    """Under which its calls are counted. With none, it is not this file's by itself."""
    return [lora.KIND] * lora.is_wrapper(module) + [four_bit.KIND] * four_bit.is_four_bit(lora.base_of(module))


def project(counter: JoinCounter, x: Any, modules: Sequence[Any], is_private: bool = False) -> Sequence[Tensor] | str:
    """Each one's result, or why they have to be called. If x `is_private`, nothing can write to it."""
    if isinstance(found := _read_all(x, modules), str):
        return found
    layers, (compute, result) = found
    if any([layer.weight.shape[1:] != x.shape[-1:] for layer in layers]):
        return MISFIT
    cast = x if x.dtype is compute else x.to(compute)
    ys = lora_function.project(cast, layers, cast is x and not is_private and _is_copied(x, layers))
    _count(counter, modules)
    return ys if result is compute else [y.to(result) for y in ys]


def mlp(counter: JoinCounter, x: Any, modules: Sequence[Any], activation: str) -> Tensor | None:
    """The gated MLP of (gate, up, down) or (gate_up, down), or None if they have to run one by one."""
    if isinstance(found := _read_all(x, modules), str):
        return None
    layers, (compute, result) = found
    shape = 2 * layers[-1].weight.shape[1] // (len(layers) - 1), x.shape[-1]
    if any([layer.weight.shape != shape for layer in layers[:-1]]):
        return None
    cast = x if x.dtype is compute else x.to(compute)
    y = lora_function.mlp(cast, layers, activation, cast is x and _is_copied(x, layers[:-1]))
    _count(counter, modules)
    return y if result is compute else y.to(result)


def _count(counter: JoinCounter, modules: Sequence[Any]) -> None:
    for module in modules:
        for kind in kinds_of(module):
            counter.joined[kind] += 1


def _is_copied(x: Tensor, layers: Sequence[Layer]) -> bool:
    """Whether PEFT would save a cast or a masked copy of x, so that x may be written to before backward."""
    copies = [each.dropout or each.a.dtype is not x.dtype for layer in layers for each in layer.adapters]
    return any(copies) and torch.is_grad_enabled()


def _read_all(x: Any, modules: Sequence[Any]) -> tuple[list[Layer], Dtypes] | str:
    linears, tensors, unchanged = [], [], set[type]()
    for module in modules:
        if isinstance(linear := weights.read(module, unchanged), str):
            return linear
        weight, bias, in_fp8, adapters = linear
        if in_fp8:
            return "its base layer runs in FP8"
        frozen = weight.scales if type(weight) is FourBit else weight
        if frozen.requires_grad or (bias is not None and bias.requires_grad):
            return TRAINED
        tensors += [frozen] if bias is None else [frozen, bias]
        for adapter in adapters:
            tensors += adapter[:2]
        linears.append(linear)
    if reason := unsupported(x, *tensors) or (MISFIT if not x.ndim else None if backend_of(x) is DIRECT else TRACED):
        return reason
    autocast = None
    if _torch.is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
        autocast = torch.get_autocast_dtype(x.device.type)
    layers, dtypes = [], set()
    for module, linear in zip(modules, linears, strict=True):
        if isinstance(found := _cast(x, module, linear, autocast), str):
            return found
        layers.append(found[0])
        dtypes.add(found[1])
    return (layers, dtypes.pop()) if len(dtypes) == 1 else "the layers differ in dtype"


def _cast(x: Tensor, module: Any, linear: weights.Linear, autocast: Any) -> tuple[Layer, Dtypes] | str:
    (weight, bias, _, adapters), given, backward_dtype = linear, x.dtype, None
    if type(weight) is FourBit:
        base = lora.base_of(module)
        if not base.training and x.is_cuda and x.numel() < four_bit.LEAST_INFERENCE_ROWS * x.shape[-1]:
            return "bitsandbytes is faster on so few tokens"
        dtype = four_bit.compute_dtype(base, x)
        if dtype not in DTYPES or (autocast and given not in (autocast, torch.float32)):
            return "the operands differ in dtype"
        dtype = autocast or dtype
        dtypes = autocast or (given if given is dtype else torch.promote_types(given, dtype)), given
        if dtype is not weight.dtype:
            weight, backward_dtype = weight._replace(dtype=dtype), weight.dtype if dtype is torch.float32 else None
    elif autocast is None and (weight.dtype is not given or (bias is not None and bias.dtype is not given)):
        return "the operands differ in dtype"
    else:
        dtype = autocast or given
        weight, dtypes = weight if weight.dtype is dtype else weight.to(dtype), (dtype, dtype)
    if reason := misfit(weight.shape, bias, adapters) or (None if autocast else inexact(dtypes[0], adapters)):
        return reason
    return Layer(weight, None if bias is None else bias.to(dtype), adapters, backward_dtype), dtypes


def misfit(shape: Sequence[int], bias: Tensor | None, adapters: Sequence[Adapter]) -> str | None:
    if len(shape) != 2 or (bias is not None and bias.shape != shape[:1]):
        return MISFIT
    for a, b, _, _ in adapters:
        rank = a.shape[0]
        if not rank or a.shape != (rank, shape[1]) or b.shape != (shape[0], rank):
            return MISFIT
    return None


def inexact(dtype: torch.dtype, adapters: Sequence[Adapter]) -> str | None:
    """An fp32 adapter is split into 16-bit high and low parts, for which fp16 has too little range."""
    for a, b, _, _ in adapters:
        is_split = dtype is torch.bfloat16 and b.dtype is torch.float32
        if a.dtype is not b.dtype or not (dtype is b.dtype or dtype is torch.float32 or is_split):
            return f"its adapter is {b.dtype} and its input {dtype}, with no autocast"
    return None
