"""Under `torch.compile`, a call whose head will break the graph has only its backbone compiled.

Dynamo traces a frame up to a break, gives up, and tries the next frame in. Each of the model's decorators is a frame,
so the backbone would otherwise be traced five times.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from fusedops import _torch
from fusedops.hf.core import ProbeCache
from fusedops.hf.core.model import Stage, is_backbone, stage_of
from fusedops.hf.report import CallCounter

_PAUSED = False  # Dynamo's callback for compiling nothing new. `torch.compiler.disable` sets None instead.


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.compiler: Any = None  # Dynamo's callback, while it is paused


_state = _ThreadState()


@torch.compiler.disable(recursive=False)
def compile_only_backbone(forward: Any, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`forward(model, args, kwargs)`, with the compiler paused outside the backbone."""
    if not _has_stage(model):
        return forward(model, args, kwargs)
    outer, compiler = _state.compiler, _torch.set_eval_frame(None)
    try:
        _state.compiler = compiler or outer
        _torch.set_eval_frame(_PAUSED if compiler else compiler)
        return forward(model, args, kwargs)
    finally:
        _torch.set_eval_frame(compiler)
        _state.compiler = outer


@torch.compiler.disable
def _has_stage(model: Any) -> bool:
    return stage_of(getattr(model, "base_model", model), BackboneGraphStage) is not None


class BackboneGraphStage(Stage):
    kind = "loss"
    counted = False

    def __init__(self, counter: CallCounter) -> None:
        self.counter = counter

    @classmethod
    def recognise(cls, module: nn.Module, cache: ProbeCache) -> Stage | None:
        return cls(cache.counter) if is_backbone(module) and not _torch.missing(_torch.ONE_TRACE) else None

    def run(self, forward: Callable[..., Any], model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_dynamo_compiling() or _state.compiler is None:
            return forward(model, args, kwargs)
        current = _torch.set_eval_frame(None)
        try:
            _torch.set_eval_frame(_state.compiler if current is _PAUSED else current)
            return forward(model, args, kwargs)
        finally:
            _torch.set_eval_frame(current)
