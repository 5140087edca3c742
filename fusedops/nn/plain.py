"""When a projection's weight may be read in place of calling it. Asked at every call, as wrappers can come any time."""

from types import ModuleType
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from fusedops import _torch
from fusedops.nn import zero

# Tokens x hidden x intermediate. With less on a GPU, an MLP calls its projections instead of `gated_mlp`.
LEAST_GPU_WORK: float = 0

_PLAIN = (nn.Parameter, Tensor)


def is_from(function: Any, home: ModuleType) -> bool:
    """Whether it is that file's own, and not another library's replacement."""
    return getattr(function, "__globals__", None) is vars(home)


_LINEAR_FORWARD = nn.Linear.forward if is_from(nn.Linear.forward, nn.modules.linear) else None


def is_observed(module: nn.Module) -> bool:
    """Whether calling `module` does more than run its class's forward, so that it must not be bypassed."""
    return _torch.has_hooks(module) or "forward" in module.__dict__


def is_plain(tensor: object) -> TypeGuard[Tensor]:
    return type(tensor) in _PLAIN and tensor.layout == torch.strided  # type: ignore[attr-defined]


def has_linear_forward(module: nn.Module) -> bool:
    """Whether its class's forward is torch's own nn.Linear's, down to the function that it calls."""
    linear = nn.functional.linear
    return type(module).forward is _LINEAR_FORWARD and (linear is _torch.linear or zero.is_linear(linear))


def dense_parameters(*modules: Any) -> list[Any] | None:
    """Each one's weight and bias in turn, if calling it would do nothing but multiply and add."""
    parameters: list[Any] = []
    weight: Any
    for module in modules:
        if type(module) is not nn.Linear or "forward" in module.__dict__:
            return None
        weight, bias = module._parameters.get("weight"), module._parameters.get("bias", ...)
        if weight is None or bias is ...:  # FSDP1 makes them attributes in forward, but not always in a recomputation.
            weight, bias = module.__dict__.get("weight", weight), module.__dict__.get("bias", bias)
        if type(weight) not in _PLAIN or weight.layout != torch.strided or not (bias is None or is_plain(bias)):
            return None
        parameters += [weight, bias]
    return parameters if has_linear_forward(modules[0]) and not _torch.has_hooks(*modules) else None


def has_enough_work(x: Any, outputs: int) -> bool:
    """Whether our autograd nodes should project `x` to so many outputs."""
    if type(x) not in _PLAIN or _torch.is_jit_tracing():  # That would miss a GEMM launched outside its node.
        return False
    return x.layout == torch.strided and not (x.is_cuda and x.numel() * outputs < LEAST_GPU_WORK)


def mlp_weights(x: object, *projections: Any) -> list[Tensor] | None:
    """The weights for `gated_mlp`, if that should serve this call. The last projection is down."""
    parameters = dense_parameters(*projections)
    if parameters is None or not has_enough_work(x, parameters[-2].shape[-1]):
        return None
    for bias in parameters[1::2]:
        if bias is not None:
            return None
    return parameters[::2]
