"""When a projection's weight may be read in place of calling it. Asked at every call, as wrappers can come any time."""

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module


def is_observed(module: nn.Module) -> bool:
    """Whether calling `module` does more than run its class's forward, so that it must not be bypassed."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_plain(tensor: object) -> bool:
    return (type(tensor) is nn.Parameter or type(tensor) is Tensor) and tensor.layout == torch.strided


def plain_weights(*projections: nn.Module | None) -> list[Tensor] | None:
    """Their weights, if calling each would do nothing but multiply by it."""
    weights = []
    for projection in projections:
        if type(projection) is not nn.Linear or is_observed(projection):
            return None
        parameters = projection._parameters
        weight = parameters.get("weight")
        if weight is None or not is_plain(weight) or parameters.get("bias", ...) is not None:
            return None
        weights.append(weight)
    return weights
