"""An attention block looks its function up in a global registry, so its forward is copied with that global replaced."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from fusedops import _torch, registration
from fusedops.hf.attention.interface import Attend, FusedAttention
from fusedops.hf.core import Patch, ProbeCache, UnrecognisedError, probe
from fusedops.hf.core.guard import globals_used
from fusedops.hf.report import AttentionCounter
from fusedops.hf.rewrite.rebuild import RebuiltForward, RebuiltPatch


class AttentionPatch(RebuiltPatch):
    """A module has one patch, so this one also holds the block's fused rotations, if it has any."""

    kind = "attention"
    counter_type = AttentionCounter

    @classmethod
    def recognise(cls, module: nn.Module, cache: ProbeCache) -> Patch | None:
        owner = type(module)
        if (name := registry_of(owner)) is None:
            raise UnrecognisedError("it does not get its attention function from transformers 5's `get_interface`")
        if reason := _torch.missing(_torch.ATTENTION):
            raise UnrecognisedError(reason)
        with probe.failures_as_unrecognised():
            stock = inspect.unwrap(owner.forward).__globals__[name]
            counter = cast(AttentionCounter, cache.counter)
            registry = cache.once((Registry, owner), lambda: Registry(stock, FusedAttention(counter)))
            selected = module.config._attn_implementation  # type: ignore[union-attr]
            is_eager = selected in (None, "eager", registration.NAME)
            function = eager_function_of(owner) if is_eager else stock[selected]
        if isinstance(formula := registry.fused.formula(function, module), str):
            raise UnrecognisedError(formula)
        return cls(module, cache.counter, cache.once(owner, lambda: RebuiltForward(owner, {}, {name: registry})))

    @classmethod
    def resembles(cls, module: nn.Module) -> bool:
        if registry_of(type(module)):
            return True
        named = [each for each in module.modules() if type(each).__name__.endswith("Attention")]
        return named == [module] and not any(registry_of(type(each)) for each in module.modules())

    def with_rotations(self, rope: RebuiltPatch, cache: ProbeCache) -> "AttentionPatch":
        module, rotations = self.module(), rope.rebuilt.rotations
        rebuilt = cache.once(rope.rebuilt, lambda: RebuiltForward(type(module), rotations, self.rebuilt.registries))
        return AttentionPatch(module, self.counter, rebuilt)

    def fall_back(self, reason: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for rotation in list(self.rebuilt.rotations.values())[:1]:  # They share a counter.
            rotation.counter.count_fallback(reason)
        return super().fall_back(reason, module, args, kwargs)


class Registry:
    """Takes the place of `ALL_ATTENTION_FUNCTIONS`."""

    def __init__(self, stock: Any, fused: FusedAttention) -> None:
        self.stock, self.fused = stock, fused

    def get_interface(self, attn_implementation: str, default: Callable[..., Any]) -> Callable[..., Any]:
        function = self.stock.get_interface(attn_implementation, default)
        if is_dynamo_compiling():
            return function
        by_name = attn_implementation == registration.NAME
        return Attend(self.fused, default if by_name else function, by_name)

    def __getitem__(self, name: str) -> Any:
        return self.stock[name]


def registry_of(owner: type[nn.Module]) -> str | None:
    """The name of the global from which the class's forward gets its attention function."""
    for name, value in _globals_of(owner).items():
        if type(value).__name__ == "AttentionInterface" and hasattr(value, "get_interface"):
            return name
    return None


def eager_function_of(owner: type[nn.Module]) -> Callable[..., Any]:
    """The function that the class's forward gives to the registry as its default."""
    if (place := _place_of_eager_function(owner)) is None:
        raise UnrecognisedError("its forward names no single `eager_attention_forward`")
    return getattr(sys.modules[place[0]], place[1])


@torch.compiler.assume_constant_result
def _place_of_eager_function(owner: Any) -> tuple[str, str] | None:
    for base in owner.__mro__:  # A subclass's forward may leave attention to its parent's.
        names = [name for name in _globals_of(base) if name.endswith("eager_attention_forward")]
        if names:
            return (inspect.unwrap(base.forward).__globals__["__name__"], names[0]) if len(names) == 1 else None
    return None


def _globals_of(owner: type) -> dict[str, Any]:
    body = inspect.unwrap(inspect.getattr_static(owner, "forward", None))
    return (
        {name: body.__globals__.get(name) for name in globals_used(body.__code__)} if inspect.isfunction(body) else {}
    )
