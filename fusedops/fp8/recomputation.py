"""Pairs each call that activation checkpointing repeats with the original.

torch tells a function neither that it runs in a checkpoint nor which one is being recomputed, so both are read from
the Python stack. Each checkpoint gets a record of the calls made in it, which is freed with its autograd graph.
A reentrant checkpoint, torch's or another library's, is any autograd Function whose backward repeats its forward.
"""

import functools
import sys
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch.utils.checkpoint
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_dynamo_compiling

from fusedops import _torch

_CHECKPOINT = vars(torch.utils.checkpoint)
_FUNCTION = vars(torch.autograd.function)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Record:
    """One layer's calls within one checkpoint, in order."""

    def __init__(self) -> None:
        self.calls: list[Any] = []
        self._recomputation: Hashable = None
        self._repeated = 0

    def next(self, recomputation: Hashable) -> int:
        """The index of the call to repeat. A retained graph is recomputed by each backward pass."""
        if recomputation != self._recomputation:
            self._recomputation, self._repeated = recomputation, 0
        self._repeated += 1
        return self._repeated - 1


class Position(NamedTuple):
    recording: tuple[Record, ...] = ()  # of the checkpoints whose first run this is
    repeating: Record | None = None  # of the checkpoint around those that is being recomputed; empty if unknown
    recomputation: Hashable = None


_OUTSIDE = Position()


def position_of(layer: Hashable) -> Position:
    task = _torch.backward_id()
    if task == -1 and torch.is_grad_enabled() and _torch.saved_tensors_hooks(True) is None:
        return _OUTSIDE
    recording = []
    frame = sys._getframe(1)
    while (caller := frame.f_back) is not None:
        frame, name = caller, caller.f_code.co_name
        if frame.f_globals is _CHECKPOINT:
            if name in ("checkpoint", "_checkpoint_impl") and (steps := frame.f_locals.get("gen")) is not None:
                recording.append(_record(steps.gi_frame.f_locals["new_frame"], layer))
            elif name == "unpack_hook":
                variables = frame.f_locals
                return Position(tuple(recording), _record(variables["frame"], layer), variables["gid"])
        in_backward = frame.f_globals is _FUNCTION and name.startswith("apply")
        if (in_backward or name == "forward") and isinstance(ctx := _first_argument(frame), BackwardCFunction):
            if in_backward:
                return Position(tuple(recording), _record(ctx, layer), task)
            recording.append(_record(ctx, layer))
    return Position(tuple(recording), None if task == -1 else Record(), task)


def never_saved(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Hides `function` from selective checkpointing, which expects a recomputation to run the very same torch ops."""

    @functools.wraps(function)
    def hidden(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        watched = not is_dynamo_compiling() and _torch.dispatch_modes()
        if watched and type(_torch.top_dispatch_mode()).__module__ == _CHECKPOINT["__name__"]:
            with _torch.pop_dispatch_mode():
                return hidden(*arguments, **options)
        return function(*arguments, **options)

    return hidden


def _record(checkpoint: Any, layer: Hashable) -> Record:
    return vars(checkpoint).setdefault("fusedops_fp8_records", {}).setdefault(layer, Record())


def _first_argument(frame: FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
