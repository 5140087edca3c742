"""Decides whether a training call may drop the tokens that are masked and that no loss sees."""

import inspect
import operator
from collections.abc import Callable, ItemsView
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedops import _torch
from fusedops.arrays.torch import is_capturing
from fusedops.hf.attention import sdpa
from fusedops.hf.attention.kept_tokens import KeptTokens
from fusedops.hf.attention.masks import MaskStage
from fusedops.hf.attention.patch import AttentionPatch
from fusedops.hf.core import ProbeCache, patch_of, probe, unsupported
from fusedops.hf.core.model import ModelPatch, Stage, stage_of
from fusedops.hf.core.patch import class_forward
from fusedops.hf.loss.trl_head import FLAG
from fusedops.hf.mixer.patch import MixerPatch
from fusedops.hf.report import UnpadCounter
from fusedops.hf.unpad import backbone as backbones
from fusedops.hf.unpad.backbone import BackboneStage, Request
from fusedops.hf.unpad.probe import refusal
from fusedops.nn import zero

_BY_TOKEN = ("input_ids", "attention_mask", "position_ids", "labels", "shift_labels")
_HARMLESS = ("use_cache", "return_dict", "output_router_logits", "router_aux_loss_coef", "num_items_in_batch", FLAG)
_BLIND_HOOKS = ("transformers.utils.output_capturing", "torch.distributed.fsdp")  # They mind no shape.
_IGNORED = -100


class UnpadStage(Stage):
    kind = "unpad"
    counter_type = UnpadCounter

    def __init__(self, counter: UnpadCounter, names: list[str]) -> None:
        self.counter: UnpadCounter = counter
        self.names = names
        self.probed: tuple[list[Any], str | None] = [], None  # the structure last probed, and the probe's refusal
        self.switches: list[ItemsView[str, Any]] = []  # those of each module that was probed

    @classmethod
    def recognise(cls, module: nn.Module, cache: ProbeCache) -> Stage | None:
        if not (hasattr(type(module), "generate") and hasattr(type(module), "config_class")):
            return None
        names = [each.name for each in probe.forward_parameters(module)]
        return cls(cast(UnpadCounter, cache.counter), names) if "labels" in names else None

    def attach(self, model: nn.Module) -> None:
        """It changes nothing outside a call."""

    def run(self, forward: Callable[..., Any], model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # TRL's head returns nothing at padding, and a reference must round as its policy does.
        if is_dynamo_compiling() or not (kwargs.get(FLAG) or (model.training and torch.is_grad_enabled())):
            return forward(model, args, kwargs)
        if (request := self._request(model, dict(zip(self.names, args, strict=False)) | kwargs)) is None:
            return forward(model, args, kwargs)
        outer, backbones.state.request = backbones.state.request, request
        try:
            output = forward(model, args, kwargs)
            was_served = backbones.state.request is None
        finally:
            backbones.state.request = outer
        if was_served:
            self.counter.count_fused()
            self.counter.dropped += request.input_ids.numel() - len(request.kept.index)
        else:
            self.counter.count_fallback("its backbone got other inputs, or is compiled")
        return output

    @torch.compiler.disable
    def _request(self, model: Any, given: dict[str, Any]) -> Request | None:
        ids, mask, positions, labels, shifted = (given.get(name) for name in _BY_TOKEN)
        targets = labels if shifted is None else shifted
        if type(mask) is not Tensor or type(targets) is not Tensor or mask.ndim != 2 or targets.shape != mask.shape:
            return None
        blank = torch.empty(0, device=mask.device)
        if unsupported(blank) or is_capturing(blank):
            return None
        self.counter.tokens += mask.numel()
        is_real, is_counted = mask != 0, targets.to(mask.device) != _IGNORED
        if shifted is None:
            is_counted = nn.functional.pad(is_counted[:, 1:], (0, 1))
        kept = KeptTokens(is_real | is_counted)
        if not 1 < len(kept.index) < mask.numel():
            return None
        reason = _unserved(model, given) or _misfit(mask, ids, positions) or self.obstacle(model)
        if not (reason or given.get(FLAG)) and _is_frozen(model.base_model):
            reason = "its backbone is frozen, so a gradient at dropped tokens would go unnoticed"
        is_sdpa = model.config.get_text_config()._attn_implementation == "sdpa"
        if not reason and (is_counted > is_real).any() and not (is_sdpa and sdpa.gives_zeros(mask.device)):
            reason = "the loss counts padding, which this attention may spread over every token"
        if reason:
            self.counter.count_fallback(reason)
            return None
        return Request(model.base_model, ids, mask, kept)  # type: ignore[arg-type]

    def obstacle(self, model: Any) -> str | None:
        """Asked at every call, since adapters, hooks and wrappers can come at any time."""
        if stage_of(model.base_model, BackboneStage) is None or _torch.missing(_torch.ATTENTION):
            return "it has no backbone that takes `input_ids`, a mask and `position_ids`"
        structure = [model.loss_function, model.config.get_text_config()._attn_implementation, type(model).forward]
        structure.append(_has_bias(model.get_output_embeddings()))
        modules, attributes = list(model.children()), [vars(model).items()]
        for module in modules:  # The GPU is idle meanwhile, and `model.modules()` takes several times as long.
            if ("forward" in module.__dict__ or _torch.has_hooks(module)) and (reason := _would_notice(module)):
                return reason
            if _torch.is_compiled(module):
                return "a module within it is compiled"
            if children := module._modules:
                modules += [child for child in children.values() if child is not None]
            if not children or children.keys().isdisjoint(_torch.WRAPPED):
                structure += type(module), type(module).forward
                attributes.append(module.__dict__.items())
        if structure != self.probed[0] or not all(map(operator.le, self.switches, attributes)):
            with zero.torch_linear():
                self.probed, self.switches = (structure, refusal(model)), [_switches(each) for each in attributes]
        return self.probed[1]


def _has_bias(head: Any) -> bool:
    """ZeRO-3 gathers a parameter that is read as an attribute, which ranks with no padding would not do."""
    if isinstance(head, nn.Module) and any(each._parameters.get("bias") is not None for each in head.modules()):
        return True
    return getattr(head, "bias", None) is not None


def _is_frozen(backbone: Any) -> bool:
    """A vision tower may be trained, but takes no part in the call."""
    text = backbone.get_decoder() if hasattr(backbone, "get_decoder") else backbone
    return not any(each.requires_grad for each in text.parameters())


def _switches(attributes: ItemsView[str, Any]) -> ItemsView[str, Any]:
    """Those that may choose a module's code, such as its kind of RoPE, which may be one for each kind of layer."""
    found: dict[str, Any] = {}
    for name, value in attributes:
        if name.startswith("_") or name in ("training", "gradient_checkpointing"):
            continue
        if type(value) in (bool, str):
            found[name] = value
        elif type(value) is dict and value and all(type(each) is str for each in value.values()):
            found[name] = dict(value)
    return found.items()


def _unserved(model: Any, given: dict[str, Any]) -> str | None:
    for name, value in given.items():
        is_unset = value is None or (isinstance(value, int) and not value and name != "ignore_index")
        if not (is_unset or name in _BY_TOKEN or name in _HARMLESS):
            return f"the call has `{name}`"
    for config in (model.config, model.config.get_text_config()):
        if config.output_hidden_states or config.output_attentions or not config.return_dict:
            return "its config asks for hidden states, attention weights or a tuple"
    inner = getattr(patch_of(model), "inner", None)
    if inner is not None and _innermost(inner) is not _innermost(type(model).forward):
        return "something else has replaced its forward"
    return None


def _innermost(forward: Any) -> Any:
    forward = inspect.unwrap(forward)
    return getattr(forward, "__func__", forward)


def _misfit(mask: Tensor, ids: Any, positions: Any) -> str | None:
    for value, shapes in (
        (ids, [mask.shape]),
        (mask if positions is None else positions, [mask.shape, mask[:1].shape]),
    ):
        if type(value) is not Tensor or value.shape not in shapes or value.device != mask.device:
            return "its `input_ids` or `position_ids` are not laid out as its mask is"
    return None


def _would_notice(module: nn.Module) -> str | None:
    """What would see this module's shapes change, or would run code that the probe has not."""
    for hook in _torch.hooks_of(module) if _torch.has_hooks(module) else ():
        is_blind = str(getattr(hook, "__module__", "")).startswith(_BLIND_HOOKS) or zero.is_module_hook(hook)
        if not (is_blind or getattr(hook, "__name__", "").startswith("make_inputs_require_grad")):
            return "a hook would see other shapes"
    patch, forward = patch_of(module), vars(module).get("forward")
    is_own = forward is None or forward == (class_forward(module) if patch is None else patch.forward)
    if not is_own or getattr(patch, "inner", None) is not None:
        return "a module within it has had its forward replaced"
    if isinstance(patch, AttentionPatch | MixerPatch):
        return patch.guard.changed(module)
    masks = stage_of(module, MaskStage) if isinstance(patch, ModelPatch) else None
    return None if masks is None else masks.changed(module)
