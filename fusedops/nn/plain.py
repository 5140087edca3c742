"""When a projection's weight may be read in place of calling it. Asked at every call, as wrappers can come any time."""

from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

# Tokens x hidden x intermediate, for about 1 ms of a training step on Hopper. With less the GPU waits for the host,
# where torch's Linears, whose backward runs no Python, are quicker than `gated_mlp`.
LEAST_GPU_WORK: float = 2**35

# None if another library has replaced it already.
_LINEAR_FORWARD = (
    nn.Linear.forward if getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear) else None
)


def is_observed(module: nn.Module) -> bool:
    """Whether calling `module` does more than run its class's forward, so that it must not be bypassed."""
    return has_hooks(module) or "forward" in module.__dict__ or type(module).__call__ is not nn.Module.__call__


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def is_plain(tensor: object) -> TypeGuard[Tensor]:
    return (type(tensor) is nn.Parameter or type(tensor) is Tensor) and tensor.layout == torch.strided


def has_linear_forward(module: nn.Module) -> bool:
    """Whether its class's forward is torch's own nn.Linear's, down to the function that it calls."""
    return type(module).forward is _LINEAR_FORWARD and nn.functional.linear is torch._C._nn.linear


def is_plain_linear(module: nn.Module | None) -> TypeGuard[nn.Linear]:
    return type(module) is nn.Linear and has_linear_forward(module) and not is_observed(module)


def plain_weights(*projections: nn.Module | None) -> list[Tensor] | None:
    """Their weights, if calling each would do nothing but multiply by it."""
    weights = []
    for projection in projections:
        if not is_plain_linear(projection):
            return None
        parameters = projection._parameters
        weight = parameters.get("weight")
        if weight is None or not is_plain(weight) or parameters.get("bias", ...) is not None:
            return None
        weights.append(weight)
    return weights


def mlp_weights(x: object, *projections: nn.Module | None) -> list[Tensor] | None:
    """The weights for `gated_mlp`, if that should serve this call. The last projection is down."""
    down = projections[-1]
    if type(down) is not nn.Linear or not is_plain(x) or (x.is_cuda and x.numel() * down.in_features < LEAST_GPU_WORK):
        return None
    if torch.jit.is_tracing():  # It would miss the down product, which is launched outside its autograd node.
        return None
    return plain_weights(*projections)


def shared_input_parameters(x: object, *projections: Any) -> list[Tensor | None] | None:
    """Each one's weight and bias in turn, if one autograd node should serve these projections of `x`."""
    outputs = 0
    for projection in projections:
        if type(projection) is not nn.Linear:
            return None
        outputs += projection.out_features
    # Together, q, k and v are about half as wide as their layer's MLP.
    if not is_plain(x) or (x.is_cuda and 2 * x.numel() * outputs < LEAST_GPU_WORK):
        return None
    parameters: list[Tensor | None] = []
    for projection in projections:
        own = projection._parameters
        if not is_plain_linear(projection) or own.get("weight") is None or "bias" not in own:
            return None
        parameters += [own["weight"], own["bias"]]
    return parameters
