"""Finds the convolution and the delta rule among the functions that a mixer's forward reaches."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from fusedops.hf.core import Guard, UnrecognisedError, probe
from fusedops.hf.core.guard import globals_used
from fusedops.hf.mixer import flow, passes, rewrite
from fusedops.hf.mixer.convolution import FusedConvolution
from fusedops.hf.mixer.delta_rule import FusedDeltaRule
from fusedops.hf.mixer.fused_function import FusedFunction, parameter_names, torch_function
from fusedops.hf.report import CallCounter
from fusedops.hf.rewrite.rebuild import RebuiltForward, with_globals
from fusedops.hf.rewrite.syntax import Source


@dataclass
class _Helper:
    """A function of the model's own file that reaches a fused one."""

    function: Any
    found: "_Found"


_Found = Mapping[str, FusedFunction | _Helper]  # by their global names


class Functions:
    def __init__(self, owner: Any, counter: CallCounter) -> None:
        self.counter, self.body = counter, inspect.unwrap(owner.forward)
        self.fused: list[FusedFunction] = []
        self.refusals: list[str] = []
        self.helpers: list[Guard] = []  # for each one that is copied
        self.reached: set[str] = set()  # the names of the functions that it calls, at any depth
        self.found = self._within(self.body, (self.body,))
        self.has_delta_rule = any(isinstance(each, FusedDeltaRule) for each in self.fused)
        if not self.fused:
            raise UnrecognisedError("; ".join(self.refusals) or "it calls no convolution or delta rule as a function")
        may_remake = self.has_delta_rule and flow.is_private(self.body, self.found)
        for each in self.fused:
            each.has_delta_rule, each.may_remake = self.has_delta_rule, may_remake
        # transformers lets a kernel replace whatever mixes tokens. These names decide only what is left to the model.
        replaceable = {name for name, x in self.body.__globals__.items() if torch_function(x) not in (None, x)}
        self.has_scan = not self.has_delta_rule and any("conv" not in name for name in replaceable & self.reached)
        self.has_other_convolution = any("conv" in name for name in replaceable - self.reached)
        if self.has_scan and not self.refusals:
            self.refusals.append("its scan is not fused, as it is not the gated delta rule")
        if self.has_delta_rule:
            replacements, takers = _rewritten(self.found)
            self.rebuilt = RebuiltForward(owner, {}, replacements, edit=partial(rewrite.rewrite, takers=takers))
        else:
            self.rebuilt = RebuiltForward(owner, {}, replaced(self.found, lambda each: each))

    def _within(self, body: FunctionType, callers: tuple[Any, ...]) -> _Found:
        found = {name: self._find(name, body.__globals__.get(name), callers) for name in globals_used(body.__code__)}
        return {name: each for name, each in found.items() if each is not None}

    def _find(self, name: str, value: Any, callers: tuple[Any, ...]) -> FusedFunction | _Helper | None:
        function = torch_function(value)
        if function is None or function in callers or function.__globals__ is not self.body.__globals__:
            return None
        self.reached.add(name)
        for kind in (FusedConvolution, FusedDeltaRule):
            if kind.resembles(function):
                try:
                    with probe.failures_as_unrecognised(f"`{name}` is not fused, as "):
                        self.fused.append(kind(value, function, self.counter))
                except UnrecognisedError as reason:
                    self.refusals.append(str(reason))
                    return None
                return self.fused[-1]
        if hasattr(function, "__wrapped__") or not (found := self._within(function, (*callers, function))):
            return None
        self.helpers.append(Guard(None, replaced=(), rebuilt=function))
        return _Helper(function, found)


def replaced(found: _Found, convert: Callable[[FusedFunction], Any]) -> dict[str, Any]:
    """The globals through which the model's code calls `convert(function)` for each fused one."""
    return {
        name: with_globals(each.function, replaced(each.found, convert)) if isinstance(each, _Helper) else convert(each)
        for name, each in found.items()
    }


def _rewritten(found: _Found) -> tuple[dict[str, Any], rewrite.Takers]:
    """The globals for rewritten code, with helpers that are rewritten too."""
    replacements: dict[str, Any] = {rewrite.PASSES: passes}
    takers: dict[str, Any] = {}
    for name, each in found.items():
        if isinstance(each, FusedFunction):
            replacements[name], takers[name] = each, range(each.inputs)
            continue
        inner, inner_takers = _rewritten(each.found)
        code = each.function.__code__
        with suppress(UnrecognisedError), probe.failures_as_unrecognised():
            code, takers[name] = _rewritten_helper(each.function, inner_takers)
        replacements[name] = with_globals(each.function, inner, code)
    return replacements, takers


def _rewritten_helper(function: FunctionType, takers: rewrite.Takers) -> tuple[CodeType, list[int]]:
    """Its code, and the positions at which that takes a `Deferred`."""
    source, code = Source(function), function.__code__
    names = parameter_names(function)[: code.co_argcount]
    deferred = rewrite.deferrable(source.definition, code, takers).intersection(names)
    rewrite.rewrite(source.definition, code, takers, deferred)
    return source.compile(), [names.index(each) for each in deferred]
