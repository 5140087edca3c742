"""Label smoothing as transformers' trainers do it: they call the model without labels, and smooth its logits.

For that one call the logits are lazy. The loss is taken of them afterwards, outside the model, so it holds no router
loss, as in the stock trainer.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fusedops.hf.core import Guard, UnrecognisedError, probe, unsupported
from fusedops.hf.loss.lazy_logits import LazyLogits, defer
from fusedops.hf.loss.logit_sources import Call
from fusedops.hf.report import LossCounter


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.awaited: nn.Module | None = None  # the model whose next call without labels is for smoothing
        self.call: Call | None = None  # that call, until its logits have been smoothed


state = _ThreadState()


def is_stock(smoother: Any) -> bool:
    return (type(smoother).__module__, type(smoother).__name__) == ("transformers.trainer_pt_utils", "LabelSmoother")


@contextmanager
def fused(smoother: Any, model: nn.Module) -> Iterator[None]:
    """For one batch's loss. It stays the same object, since the trainer may change or copy it meanwhile."""
    stock: Any = type(smoother)
    smoother.__class__, state.awaited = _fused_class(stock), model
    try:
        yield
    finally:
        smoother.__class__, state.awaited, state.call = stock, None, None


@torch.compiler.disable
def claims(model: nn.Module) -> bool:
    """Whether this call of `model` is the awaited one."""
    if is_awaited := state.awaited is not None and model in state.awaited.modules():
        state.awaited = None
    return is_awaited


@functools.cache
def _fused_class(stock: Any) -> type:
    def smooth(self: Any, model_output: Any, labels: Any, shift_labels: bool = False, **options: Any) -> Any:
        call, loss = state.call, None
        if call is not None:
            logits = model_output["logits"] if isinstance(model_output, dict) else model_output[0]
            state.call = None
            if reason := _obstacle(stock, self, logits, labels, options):
                call.obstacle = call.obstacle or reason
            else:
                loss = _smoothed(self, call, logits, labels, shift_labels, **options)
            call.count()
        return stock.__call__(self, model_output, labels, shift_labels, **options) if loss is None else loss

    return type(stock.__name__, (stock,), {"__call__": smooth})


def _obstacle(kind: Any, settings: Any, logits: Any, labels: Any, options: dict[str, Any]) -> str | None:
    guard = _probed(kind, kind.__call__)
    if reason := guard if isinstance(guard, str) else guard.changed():
        return reason
    if options.keys() - {"num_items_in_batch"} or not 0 <= settings.epsilon <= 1:
        return "the label smoother has other settings"
    if not isinstance(logits, Tensor) or type(labels) is not Tensor or labels.shape != logits.shape[:-1]:
        return "the labels are not one for each row of the logits"
    return None if isinstance(logits, LazyLogits) else unsupported(logits)


def _smoothed(
    settings: Any, call: Call, logits: Tensor, labels: Tensor, shift: bool, num_items_in_batch: Any = None
) -> Tensor:
    ignored = settings.ignore_index  # transformers takes any other negative label for class 0.
    labels = labels.clamp(min=0).where(labels != ignored, -100).to(logits.device, torch.int64)
    if shift:
        labels = nn.functional.pad(labels[..., 1:], (0, 1), value=-100)
    call.running = True  # or the logits would be built
    try:
        rows = (logits if isinstance(logits, LazyLogits) else defer(call, logits)).float().view(-1, logits.shape[-1])
        total = nn.functional.cross_entropy(rows, labels.flatten(), reduction="sum", label_smoothing=settings.epsilon)
    finally:
        call.running = False
    count = (labels != -100).sum() if num_items_in_batch is None else num_items_in_batch
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)


@functools.lru_cache(maxsize=8)
def _probed(kind: Any, function: Callable[..., Any]) -> Guard | str:
    return probe.in_own_thread(lambda: _require_formula(kind, function), "the label smoother is not recognised: ")


def _require_formula(kind: type, function: Callable[..., Any]) -> Guard:
    stock, logits, labels = kind(0.3, 2), 3 * probe.noise((2, 4, 7), 0), torch.tensor([[1, 4, 2, -1], [0, 6, 3, 5]])
    cases: list[tuple[bool, dict[str, Any]]] = [(False, {}), (True, {})]
    if "num_items_in_batch" in inspect.signature(function).parameters:
        cases.append((True, {"num_items_in_batch": 11}))

    def agree(shift: bool, options: dict[str, Any]) -> bool:
        call = Call(LossCounter("loss", strict=False))
        ours = probe.with_gradients(lambda x: _smoothed(stock, call, x, labels, shift, **options), logits)
        return probe.close(ours, probe.with_gradients(lambda x: stock([x], labels, shift, **options), logits))

    if not all(agree(*case) for case in cases):
        raise UnrecognisedError("it computes something else")
    return Guard(None, replaced=[function])
