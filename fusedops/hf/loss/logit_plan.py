"""What has been done to lazy logits, kept both as steps to replay and as arguments for the loss kernels.

Steps are ATen operations below autograd, so neither a plan nor its value refers to a graph.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops import _torch
from fusedops.hf.core import DTYPES
from fusedops.hf.loss.logit_sources import Rows, Source, inside_function

aten = torch.ops.aten

_SCALINGS = {aten.mul.Tensor: 1, aten.mul.Scalar: 1, aten.div.Tensor: -1, aten.div.Scalar: -1}
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_SELECTIONS = (aten.slice.Tensor, aten.select.int)


class Formula(NamedTuple):
    """The logits are `cap * tanh(scale * x)`, or `scale * x`, where x is what `rows` pick from the source's."""

    scale: float = 1.0
    cap: float | None = None
    rows: tuple[Rows, ...] = ()


class Plan:
    def __init__(self, source: Source, layout: Tensor, device: torch.device, formula: Formula) -> None:
        self.source, self.device, self.formula = source, device, formula
        self.layout = layout  # on the meta device
        self.parent: Plan | None = None
        self.steps: tuple[Callable[[Tensor], Tensor], ...] = ()  # all of them, from the source's logits
        self.base: Plan | None = None  # for a view, the plan that owns the memory
        self.cache: Tensor | None = None

    @classmethod
    def of(cls, source: Source) -> "Plan":
        return cls(source, _dense(source.shape, source.dtype), source.device, Formula())

    @property
    def built(self) -> bool:
        """Whether its memory exists. If so, anybody may have written to it, and the formula no longer holds."""
        return (self.base or self).cache is not None

    def value(self, reason: str) -> Tensor:
        if self.cache is None:
            self.source.pin()
            if self.base is None:  # Not from a parent's cache, which may have been written to since.
                self.cache = replay(self.source, self.steps, reason)
            else:
                assert self.parent is not None
                with _neutral_modes():
                    self.cache = self.steps[-1](self.parent.value(reason))
        return self.cache

    def then(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Plan | None":
        """The plan of `op(logits, *args, **kwargs)`, or None if that has to be computed now."""
        layout, device, formula = self.layout, self.device, self.formula
        running = self.source.call.running  # Afterwards, only what wrappers do to a model's outputs is put off.
        shape, dtype = layout.shape, layout.dtype
        view = None
        if op is aten._to_copy.default:
            dtype, device = kwargs.get("dtype") or dtype, kwargs.get("device") or device
            if not self._is_cast(dtype, device, kwargs):
                return None
        elif op is aten.clone.default:
            if not (running or inside_function()) or not _keeps_order(kwargs):
                return None
        elif op in _RESHAPES or (running and op is aten.alias.default):
            view = op(layout, *args)
            if view.shape[-1:] != shape[-1:] or not (running or view.shape == shape):
                return None
            leading = view.shape[:-1]
            formula = _picking(formula, lambda x: x.reshape(*leading, x.shape[-1]))
        elif not running:
            return None
        elif op in _SCALINGS:
            if not isinstance(args[0], int | float) or not 0 < args[0] < math.inf:
                return None
            factor = args[0] ** _SCALINGS[op]
            if formula.cap is None:
                formula = formula._replace(scale=formula.scale * factor)
            else:
                formula = formula._replace(cap=formula.cap * factor)
        elif op is aten.tanh.default and formula.cap is None:
            formula = formula._replace(cap=1.0)
        elif op in _SELECTIONS:
            view = op(layout, *args)
            if (args[0] if args else 0) % len(shape) < len(shape) - 1:
                formula = _picking(formula, lambda x: op(x, *args))
            elif not _is_first_columns(view, layout):
                return None
        elif op is aten.index.Tensor and _indexed_dimensions(args[0]) < len(shape):
            args = ([None if index is None else index.clone() for index in args[0]],)
            shape = torch.Size((*op(torch.empty((*shape[:-1], 1), device=device), *args).shape[:-1], shape[-1]))
            formula = _picking(formula, lambda x: op(x, *args))
        else:
            return None
        plan = Plan(self.source, _dense(shape, dtype) if view is None else view, device, formula)
        plan.parent, plan.steps = self, (*self.steps, lambda x: op(x, *args, **kwargs))
        plan.base = None if view is None else self.base or self
        return plan

    def _is_cast(self, dtype: torch.dtype, device: torch.device, kwargs: dict[str, Any]) -> bool:
        """Whoever asks for a mere copy, or for one on the host, wants the values as they are now."""
        changes = dtype != self.layout.dtype or device != self.device
        placed = device.type == self.device.type and (device.index is None) == (self.device.index is None)
        return changes and placed and dtype in DTYPES and _keeps_order(kwargs) and not kwargs.get("pin_memory")

    def loss(self, labels: Tensor, **options: Any) -> Tensor:
        scale, cap, steps = self.formula

        def rows(x: Tensor) -> Tensor:
            for step in steps:
                x = step(x)
            return x

        if cap is not None:
            scale *= cap
        labels = labels.to(self.source.device)
        return self.source.loss(rows, self.layout.shape[-1], labels, softcap=cap, logit_scale=scale, **options)


@contextlib.contextmanager
def _neutral_modes() -> Iterator[None]:
    """The modes of whoever reads first must leave no trace in what later readers get."""
    with torch.inference_mode(False), torch.no_grad(), _torch.no_autocast():
        yield


def replay(source: Source, steps: Sequence[Callable[[Tensor], Tensor]], reason: str) -> Tensor:
    with _neutral_modes():
        logits = source.compute(reason)
        for step in steps:
            logits = step(logits)
        return logits


def _dense(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _picking(formula: Formula, rows: Rows) -> Formula:
    return Formula(formula.scale, formula.cap, (*formula.rows, rows))


def _keeps_order(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("memory_format") in (None, torch.preserve_format, torch.contiguous_format)


def _is_first_columns(view: Tensor, whole: Tensor) -> bool:
    """As when a model cuts off its vocabulary's padding."""
    return (view.stride(), view.storage_offset()) == (whole.stride(), whole.storage_offset()) and view.shape[-1] > 0


def _indexed_dimensions(indices: list[Tensor | None]) -> int:
    masks = (torch.bool, torch.uint8)
    return sum(index.ndim if index is not None and index.dtype in masks else 1 for index in indices)
