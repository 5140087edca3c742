"""Runs projections of one input as one op, where some have adapters or four bits. Their own weights must be frozen."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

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


class _Dtypes(NamedTuple):
    compute: torch.dtype
    result: torch.dtype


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


def _read_all(x: Any, modules: Sequence[Any]) -> tuple[list[Layer], _Dtypes] | str:
    if reason := unsupported(x) or (MISFIT if not x.ndim else None if backend_of(x) is DIRECT else TRACED):
        return reason
    kind = x.device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    layers, dtypes = [], set()
    for module in modules:
        if isinstance(found := _read(x, module, autocast), str):
            return found
        layers.append(found[0])
        dtypes.add(found[1])
    return (layers, dtypes.pop()) if len(dtypes) == 1 else "the layers differ in dtype"


def _read(x: Tensor, module: Any, autocast: Any) -> tuple[Layer, _Dtypes] | str:
    if isinstance(linear := weights.read(module), str):
        return linear
    weight, bias, in_fp8, adapters = linear
    if in_fp8:
        return "its base layer runs in FP8"
    is_packed, backward_dtype = type(weight) is FourBit, None
    tensors = [weight.scales if is_packed else weight, *([] if bias is None else [bias])]
    if any([each.requires_grad for each in tensors]):
        return TRAINED
    if reason := unsupported(x, *tensors, *[matrix for each in adapters for matrix in each[:2]]):
        return reason
    if is_packed:
        base = lora.base_of(module)
        if not base.training and x.is_cuda and x.numel() < four_bit.LEAST_INFERENCE_ROWS * x.shape[-1]:
            return "bitsandbytes is faster on so few tokens"
        dtype = four_bit.compute_dtype(base, x)
        if dtype not in DTYPES or (autocast and x.dtype not in (autocast, torch.float32)):
            return "the operands differ in dtype"
        dtype = autocast or dtype
        dtypes = _Dtypes(autocast or torch.promote_types(x.dtype, dtype), x.dtype)
        if dtype is torch.float32 is not weight.dtype:
            backward_dtype = weight.dtype
        weight = weight._replace(dtype=dtype)
    elif autocast is None and any([each.dtype is not x.dtype for each in tensors]):
        return "the operands differ in dtype"
    else:
        dtype = autocast or x.dtype
        weight, dtypes = weight if weight.dtype is dtype else weight.to(dtype), _Dtypes(dtype, dtype)
    if reason := misfit(weight.shape, bias, adapters) or (None if autocast else inexact(dtypes.compute, adapters)):
        return reason
    return Layer(weight, None if bias is None else bias.to(dtype), adapters, backward_dtype), dtypes


def misfit(shape: Sequence[int], bias: Tensor | None, adapters: Sequence[Adapter]) -> str | None:
    if len(shape) != 2 or (bias is not None and bias.shape != shape[:1]):
        return MISFIT
    fits = [a.shape[1:] == shape[1:] and b.shape == (shape[0], a.shape[0]) and a.shape[0] for a, b, _, _ in adapters]
    return None if all(fits) else MISFIT


def inexact(dtype: torch.dtype, adapters: Sequence[Adapter]) -> str | None:
    """An fp32 adapter is split into 16-bit high and low parts, for which fp16 has too little range."""
    for a, b, _, _ in adapters:
        is_split = dtype is torch.bfloat16 and b.dtype is torch.float32
        if a.dtype is not b.dtype or not (dtype is b.dtype or dtype is torch.float32 or is_split):
            return f"its adapter is {b.dtype} and its input {dtype}, with no autocast"
    return None
