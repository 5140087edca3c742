"""A copy of a model's structure, without its weights, that can take a small batch on the CPU."""

import functools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor, nn

from fusedops import _torch
from fusedops.hf.attention.interface import FusedAttention
from fusedops.hf.attention.masks import MaskStage
from fusedops.hf.attention.patch import AttentionPatch, Registry
from fusedops.hf.core import UnrecognisedError, patch_of, probe
from fusedops.hf.core.model import stage_of
from fusedops.hf.linear import four_bit
from fusedops.hf.linear.lora import is_wrapper
from fusedops.hf.mixer import padding
from fusedops.hf.mixer.delta_rule import FusedDeltaRule
from fusedops.hf.mixer.functions import replaced
from fusedops.hf.mixer.fused_function import FusedFunction
from fusedops.hf.mixer.patch import MixerPatch
from fusedops.hf.moe import frozen
from fusedops.hf.moe.experts import ExpertsPatch
from fusedops.hf.rewrite.rebuild import with_globals
from fusedops.hf.unpad.backbone import BackboneStage

_NOT_COPIED = ("forward", "_output_capturing_hooks_installed")
_CONTAINERS = (list, dict, set, deque, defaultdict, OrderedDict, Counter)


def outline(module: Any, fused: FusedAttention) -> Any:
    """A copy with no hooks or wrappers, no patches but attention's, and weights that take no memory."""
    for name in _torch.WRAPPED:
        if name in module._modules:
            return outline(module._modules[name], fused)
    if four_bit.is_four_bit(module) and not isinstance(weight := four_bit.weight_of(module), str):
        linear = nn.Linear(weight.shape[1], weight.shape[0], module.bias is not None, device="meta")
        return outline(linear, fused)
    if (experts := _adapted_experts(module)) is not None:
        return outline(experts, fused)
    if hasattr(type(module), "__del__"):  # A copy's would release what it shares with the module.
        raise UnrecognisedError(f"{type(module).__name__} has a `__del__`, so it cannot be copied for a trial")
    copy: Any = object.__new__(type(module))
    nn.Module.__init__(copy)
    own = vars(copy)
    for name, value in vars(module).items():
        if name not in own and name not in _NOT_COPIED:
            own[name] = _stand_in(value).clone() if isinstance(value, Tensor) else _own_containers(value)
    if "gradient_checkpointing" in own:
        own["gradient_checkpointing"] = False
    copy._parameters.update({name: _stand_in(each) for name, each in module._parameters.items()})
    copy._buffers.update({name: x if x is None else _stand_in(x).clone() for name, x in module._buffers.items()})
    copy._modules.update({name: x if x is None else outline(x, fused) for name, x in module._modules.items()})
    if (forward := _forward(module, fused)) is not None:
        own["forward"] = MethodType(forward, copy)
    return copy


def _adapted_experts(module: nn.Module) -> nn.Module | None:
    """Those within it, if it is a wrapper that only changes their weights."""
    found = frozen.unwrapped(module) if is_wrapper(module) else None
    return found[0] if isinstance(found, tuple) else None


def _own_containers(value: Any) -> Any:
    """Copies of them at any depth, since a forward may add to them."""
    if type(value) not in _CONTAINERS:
        return value
    copy = value.copy()
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        if type(each) in _CONTAINERS:
            copy[key] = _own_containers(each)
    return copy


def _stand_in(tensor: Any) -> Any:
    if tensor is None or not tensor.is_floating_point():
        return tensor if tensor is None else tensor.cpu()
    shape = probe.full_shape(tensor)
    return (0.5 * probe.noise((sum(shape) + 1,), len(shape))).as_strided(shape, (1,) * len(shape))


def _forward(module: nn.Module, fused: FusedAttention) -> Callable[..., Any] | None:
    patch = patch_of(module)
    if isinstance(patch, ExpertsPatch):  # They have been shown to take each token by itself.
        return lambda _, *args, **kwargs: _experts(*args, *kwargs.values())
    if isinstance(patch, AttentionPatch):
        for registry in patch.rebuilt.registries.values():  # They need not be probed again.
            fused.formulas.update(registry.fused.formulas)
        registries = {name: _NoDropout(each.stock, fused) for name, each in patch.rebuilt.registries.items()}
        return with_globals(type(module).forward, registries)
    if isinstance(patch, MixerPatch):
        if patch.functions.has_scan:  # In torch and at the model's widths, it could take gigabytes.
            raise UnrecognisedError(f"{type(module).__name__} mixes tokens outside attention")
        mixer = with_globals(type(module).forward, replaced(patch.functions.found, _in_torch))
        mix = _mix if patch.functions.has_delta_rule else padding.padded
        return lambda copy, *args, **kwargs: mix(mixer, copy, args, kwargs)
    masks, stage = stage_of(module, MaskStage), stage_of(module, BackboneStage)
    forward = type(module).forward if masks is None else masks.forward
    if stage is None:
        return None if masks is None else forward
    return lambda copy, *args, **kwargs: stage.run(lambda m, a, k: forward(m, *a, **k), copy, args, kwargs)


def _experts(x: Tensor, index: Tensor, scores: Tensor) -> Tensor:
    return x * (scores * index.cos()).sum(-1, keepdim=True)


def _mix(forward: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (by_rows := padding.by_rows(args, kwargs)) is None:
        return padding.padded(forward, module, args, kwargs)
    return forward(module, *by_rows[0], **by_rows[1])


def _in_torch(fused: FusedFunction) -> Callable[..., Any]:
    return functools.partial(fused.in_place_of, _recurrence if isinstance(fused, FusedDeltaRule) else fused.function)


def _recurrence(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """Cheaper than the delta rule. As there, each token depends on every input of those before it."""
    y = (v * (g + beta)[..., None] + (q + k).mean((2, 3), keepdim=True)).cumsum(1).sin()
    return y, y[:, -1, :, None]


class _NoDropout(Registry):
    def get_interface(self, attn_implementation: str, default: Callable[..., Any]) -> Callable[..., Any]:
        function = super().get_interface(attn_implementation, default)
        return lambda *args, **kwargs: function(*args, **kwargs | {"dropout": 0.0})
