"""Checks made at every call of a patched block. Each returns the reason to fall back, or None.

They run on the host before each kernel, so they are short, and Dynamo must be able to trace them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedops import _torch, runtime
from fusedops.arrays.dlpack import is_awaited_type, is_dtensor_type
from fusedops.autograd.recorded import is_exporting

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_usable_devices: set[torch.device] = set()


def unsupported(*tensors: Any) -> str | None:
    """Why the kernels cannot take these tensors together."""
    device = None
    for tensor in tensors:
        kind = type(tensor)
        if kind is not Tensor and kind is not nn.Parameter and not is_awaited_type(kind):
            return f"an input is a {kind.__name__}, not a plain tensor"
        if tensor.dtype not in DTYPES:
            return f"an input is {tensor.dtype}"
        if tensor.layout != torch.strided or tensor.is_nested:
            return "an input is sparse or nested"
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            return "the inputs are on different devices"
    assert device is not None
    if _torch.has_function_mode():
        for mode in _torch.function_modes():
            if not type(mode).__module__.startswith(("torch.", "fusedops.")):  # Those change no op's result.
                return f"{type(mode).__name__}, a TorchFunctionMode, has to see the block's own ops"
    if is_dynamo_compiling():
        return "an exported graph would have no backward pass" if is_exporting() else _unusable_reason(device)
    if _torch.in_func_transform() or _torch.is_jit_tracing():
        return "torch.func and torch.jit.trace cannot see into the kernels"
    if device not in _usable_devices:
        if reason := _unusable_reason(device):
            return reason
        _usable_devices.add(device)
    return None


def unless_sharded(
    reason: str, activations: Sequence[Any], others: Sequence[Any] = (), *, elementwise: bool = False
) -> str | None:
    """`reason`, which `unsupported` gave, unless all are DTensors and the kernels can work on their local shards.

    A call that needs communication runs the block's own code, since its caller may count on the result's placement.
    """
    tensors = (*activations, *others)
    if not all([is_dtensor_type(type(each)) for each in tensors]):
        return reason
    from fusedops.autograd.dtensors import would_move

    if would_move(activations, others, elementwise):
        return "its DTensors would have to be redistributed"
    return unsupported(*[_torch.local_tensor(each) for each in tensors])


def unsupported_gemm(first: Any, *others: Any) -> str | None:
    """As `unsupported`, for the operands of GEMMs, which only autocast brings to one dtype."""
    if reason := unsupported(first, *others):
        return reason
    for other in others:
        if other.dtype != first.dtype and not torch.is_autocast_enabled(first.device.type):
            return "the operands differ in dtype"
    return None


@torch.compiler.assume_constant_result
def _unusable_reason(device: torch.device) -> str | None:
    return runtime.unusable_reason(device.type, device.index)
