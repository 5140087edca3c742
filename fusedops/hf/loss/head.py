"""The head of a language model, which returns lazy logits while the model is being called with labels."""

import functools
import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fusedops import _torch
from fusedops.arrays.torch import is_capturing
from fusedops.hf.core import unsupported_gemm
from fusedops.hf.core.patch import Patch, class_forward, forward_slot, patch_of
from fusedops.hf.linear.guard import LinearGuard
from fusedops.hf.loss.adapted_heads import ReplacingLinear, inner_modules, is_adapted, lora_operands
from fusedops.hf.loss.lazy_logits import defer, is_fsdp_hook
from fusedops.hf.loss.logit_sources import Call
from fusedops.hf.report import CallCounter
from fusedops.nn import zero
from fusedops.nn.plain import has_linear_forward

_REPLACED = "something else has replaced the head's forward"


@dataclass
class Scope:
    """A running call of a model. Lazy logits keep only the `Call`, so that they do not keep the model alive."""

    model: nn.Module
    head: Any  # None for TRL's forward, which does not call it
    call: Call
    undisturbed: bool = False  # Nothing can write to the head's inputs, or free them, before the loss has run.


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.scope: Scope | None = None


state = _ThreadState()


class HeadPatch(Patch):
    kind = "loss"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if state.scope is None:
            return type(module).forward(module, *args, **kwargs)
        return self.run(module, args, kwargs)

    @torch.compiler.disable
    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scope = state.scope
        if scope is None or scope.head is not module:
            return type(module).forward(module, *args, **kwargs)
        if zero.is_started() and zero.must_enter(module):
            return zero.run_block(self.run, module, args, kwargs)
        reason = "the head's call has further arguments" if len(args) != 1 or kwargs else self._must_be_called(module)
        if (reason := reason or scope.call.refusal()) is None:
            if not is_adapted(module):
                return _linear(scope, args[0], module.weight, module.bias)
            if (found := lora_operands(module, args[0])) is None:
                with ReplacingLinear(functools.partial(_linear, scope)):
                    return type(module).forward(module, *args)
            if not isinstance(found, str):
                return _linear(scope, found[0], found[1], found[2], private=2)
            reason = found
        scope.call.count_built(reason)
        return type(module).forward(module, *args, **kwargs)

    def _must_be_called(self, module: nn.Module) -> str | None:
        if nn.functional.linear is not _torch.linear and not zero.is_linear(nn.functional.linear):
            return "`F.linear` has been replaced"
        if self.guard.changed(module):
            return _REPLACED
        for each in (module, *inner_modules(module)):
            attributes, patch = vars(each), patch_of(each)
            own = patch.forward if isinstance(patch, HeadPatch) else class_forward(each)
            if attributes.get(forward_slot(each), class_forward(each)) != own:
                return _REPLACED
            if type(each).__call__ is not _torch.module_call or not all(map(_only_shards, _torch.hooks_of(each))):
                return "the head has hooks"
            if each is not module and (_torch.has_hooks(each) or "_hf_hook" in attributes):
                return "the head's base layer has hooks"
            if "parametrizations" in each._modules:
                return "the head's weight is parametrized"
        hook = vars(module).get("_hf_hook")
        if hook is not None and any(getattr(each, "offload", False) for each in getattr(hook, "hooks", (hook,))):
            return "the head's weight is offloaded"
        return None


def _linear(scope: Scope, input: Any, weight: Any, bias: Any = None, private: int = 0) -> torch.Tensor:
    """`F.linear`, put off if it can be."""
    inputs = (input, weight) if bias is None else (input, weight, bias)
    reason = unsupported_gemm(*inputs) or _misfit(*inputs)
    if reason is None and is_capturing(weight):
        reason = "each replay of the CUDA graph must write the logits"
    if reason is not None:
        scope.call.count_built(reason)
        return _torch.linear(*inputs)
    logits = defer(scope.call, *inputs, private=private)
    if not scope.undisturbed:
        scope.call.own_operands()
    return logits


def head_of(model: Any) -> nn.Module | None:
    head = model.get_output_embeddings()
    head = head if isinstance(head, nn.Module) else model._modules.get("lm_head")
    head = _within_fsdp1(head)
    return _within_fsdp1(_active_copy(head)) if head is not None and "modules_to_save" in head._modules else head


def _within_fsdp1(head: Any) -> Any:
    """FSDP1 gives a head that is its own unit a wrapper, which does what FSDP2's hooks do."""
    return head if head is None or _torch.has_hooks(head) else head._modules.get(_torch.FSDP1_WRAPPED, head)


def _only_shards(hook: Any) -> bool:
    return is_fsdp_hook(hook) or zero.is_module_hook(hook)


def _active_copy(wrapper: Any) -> nn.Module:
    """The head to which PEFT's `modules_to_save` passes a call."""
    if type(wrapper).__call__ is not _torch.module_call or not all(map(zero.is_module_hook, _torch.hooks_of(wrapper))):
        return wrapper
    copies, names = wrapper.modules_to_save, () if wrapper.disable_adapters else wrapper.active_adapters
    return copies[names[0]] if names and names[0] in copies else wrapper.original_module


def is_called_directly(head: nn.Module | None, model: nn.Module) -> bool:
    """Whether the head returns straight to the model's forward, with no hook between, such as FSDP's that frees it."""
    if head is None or _torch.has_hooks(head):
        return False
    wrapper: Any = model._modules.get("lm_head")
    if "modules_to_save" in getattr(wrapper, "_modules", ()) and not _torch.has_hooks(wrapper):
        return head is _active_copy(wrapper)
    return head in model._modules.values()


def take_head(head: nn.Module | None, counter: CallCounter) -> str | None:
    """Patch `head` unless it is patched, or say why not. Resizing or merging adapters gives a model a new head."""
    if head is not None and isinstance(patch_of(head), HeadPatch):
        return None
    if head is None or not (has_linear_forward(head) or is_adapted(head)) or patch_of(head) is not None:
        return f"the head is a {type(head).__module__}.{type(head).__name__}, not a plain torch.nn.Linear"
    patch = HeadPatch(head, counter, None if is_adapted(head) else LinearGuard(head))
    if not patch.has_stock_forward():
        return _REPLACED
    patch.install()
    return None


def _misfit(hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> str | None:
    fits = weight.ndim == 2 and weight.numel() > 0 and hidden.shape[-1:] == weight.shape[1:]
    return None if fits and (bias is None or bias.shape == weight.shape[:1]) else "the head's shapes do not fit"
