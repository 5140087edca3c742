"""Heads that PEFT has wrapped, for LoRA or for trainable tokens. Each is brought to one product, which is put off."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedops import _torch
from fusedops.autograd.dense import linear
from fusedops.autograd.function import cast_for_gemm
from fusedops.hf.core import unsupported, unsupported_gemm
from fusedops.hf.linear import frozen, lora
from fusedops.nn.plain import has_linear_forward
from fusedops.ops.lora import PACKET


def is_adapted(head: nn.Module) -> bool:
    return lora.is_wrapper(head) or "token_adapter" in head._modules


def inner_modules(head: Any) -> list[nn.Module]:
    """The wrappers that a call of it passes through, and then the linear layer."""
    inner = head._modules.get("token_adapter", head._modules.get("base_layer"))
    return [] if inner is None else [inner, *inner_modules(inner)]


def lora_operands(head: Any, hidden: Any) -> tuple[Any, ...] | str | None:
    """([hidden, low], [weight, b], bias), why there are none, or None if no LoRA adapter is to be applied.

    Merging b @ a into the weight would round small updates away.
    """
    if not lora.is_wrapper(head):
        return None
    if isinstance(adapters := lora.adapters_of(head), str):
        return f"the head's adapter has to be called, as {adapters}"
    if not has_linear_forward(base := head.base_layer):
        return f"the head's base layer is a {type(base).__module__}.{type(base).__name__}, not a plain torch.nn.Linear"
    if not adapters:
        return None
    matrices = [matrix for each in adapters for matrix in each[:2]]
    if reason := unsupported_gemm(hidden, base.weight) or unsupported(hidden, *matrices):
        return reason
    if hidden.shape[-1:] != base.weight.shape[1:] or frozen.misfit(base.weight.shape, None, adapters):
        return frozen.MISFIT
    if not torch.is_autocast_enabled(hidden.device.type) and (reason := frozen.inexact(hidden.dtype, adapters)):
        return reason
    hidden, weight = cast_for_gemm(hidden, base.weight)
    inputs, weights = [hidden], [weight]
    for a, b, scale, dropout in adapters:
        zeros = -len(a) % PACKET  # The GEMMs need aligned rows.
        dropped = nn.functional.dropout(hidden, dropout) if dropout else hidden
        inputs.append(linear(dropped, nn.functional.pad(a.to(hidden.dtype), (0, 0, 0, zeros))))
        weights.append(nn.functional.pad((scale * b).to(hidden.dtype), (0, zeros)))
    return torch.cat(inputs, -1), torch.cat(weights, 1), base.bias


class ReplacingLinear(TorchFunctionMode):
    """Lets a wrapper make its weight in any way that it likes. `replacement` takes the arguments of `F.linear`."""

    def __init__(self, replacement: Callable[..., Tensor]) -> None:
        super().__init__()
        self.replacement = replacement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.replacement if func is _torch.linear else func)(*args, **(kwargs or {}))
