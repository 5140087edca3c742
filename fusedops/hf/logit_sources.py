"""Where lazy logits come from: a call of the head that was put off, or logits that exist already."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

import fusedops
from fusedops.autograd.backend import is_capturing

from .report import LossTally

Rows = Callable[[Tensor], Tensor]

_live: "weakref.WeakValueDictionary[int, HeadSource]" = weakref.WeakValueDictionary()


class Call:
    """One call of a model with labels. Its lazy logits keep this after it has returned."""

    def __init__(self, tally: LossTally) -> None:
        self.tally = tally
        self.running = True
        self.fused = False
        self.obstacle: str | None = None  # the first thing that needed real logits

    def count_built(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason
        self.tally.built[reason] += 1

    @torch.compiler.disable
    def count(self) -> None:
        if self.fused:
            self.tally.count_fused()
        else:
            self.tally.count_fallback(self.obstacle or "the model took no cross-entropy of its head's logits")


class Source:
    """`inputs` are what the logits' gradient goes to. The first has their leading shape and their device."""

    def __init__(self, call: Call, inputs: tuple[Tensor, ...], classes: int, dtype: torch.dtype) -> None:
        self.call, self.inputs, self.classes, self.dtype = call, inputs, classes, dtype
        self.hooks: list[Callable[..., Any]] = []  # FSDP's, which must run before the loss's backward too

    def compute(self, reason: str) -> Tensor:
        """The logits, in memory of their own."""
        raise NotImplementedError

    def gradients(self, dlogits: Tensor, wanted: tuple[bool, ...]) -> list[Tensor | None]:
        raise NotImplementedError

    def can_serve_loss(self) -> bool:
        return True

    def loss(self, rows: Rows, classes: int, labels: Tensor, **options: Any) -> Tensor:
        """The cross-entropy of the first `classes` columns of `rows(logits)`."""
        raise NotImplementedError


class RealSource(Source):
    """Spares a loss function's fp32 copy and its log-softmax."""

    def __init__(self, call: Call, logits: Tensor) -> None:
        super().__init__(call, (logits,), logits.shape[-1], logits.dtype)

    def compute(self, reason: str) -> Tensor:
        return self.inputs[0].clone(memory_format=torch.contiguous_format)

    def gradients(self, dlogits: Tensor, wanted: tuple[bool, ...]) -> list[Tensor | None]:
        return [dlogits]

    def loss(self, rows: Rows, classes: int, labels: Tensor, **options: Any) -> Tensor:
        logits = rows(self.inputs[0])
        return fusedops.cross_entropy(logits if classes == self.classes else logits[:, :classes], labels, **options)


class HeadSource(Source):
    """`linear(hidden, weight, bias)`, for as long as those hold the values that the model's call saw."""

    def __init__(self, call: Call, head: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        hidden, weight = inputs[:2]
        device_type = hidden.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else hidden.dtype
        super().__init__(call, inputs, weight.shape[0], dtype)
        self.head = head
        self.marks = [_mark(each) for each in inputs]
        self.stepped = False
        # Writes through `.data`, and steps on sharded or master weights, show in nothing but the values.
        self.sample = weight.detach().select(1, 0).clone()
        _watch_optimizers()
        _live[id(self)] = self

    def compute(self, reason: str) -> Tensor:
        operands = self._operands()
        if not self.call.running and not is_capturing(self.sample):
            now = operands[1].select(1, 0)
            if not torch.allclose(now, self.sample, rtol=0, atol=0, equal_nan=True):
                raise _too_late("the head's weights have changed")
        logits = nn.functional.linear(*(each.to(self.dtype) for each in operands))
        self.call.count_built(reason)
        return logits

    def gradients(self, dlogits: Tensor, wanted: tuple[bool, ...]) -> list[Tensor | None]:
        hidden, weight, *biases = self._operands()
        rows = dlogits.reshape(-1, self.classes)
        with torch.autocast(hidden.device.type, enabled=False):
            return [
                dlogits @ weight.to(self.dtype) if wanted[0] else None,
                rows.T @ hidden.reshape(-1, hidden.shape[-1]).to(self.dtype) if wanted[1] else None,
                *(rows.sum(0) if wanted[2] else None for _ in biases),
            ]

    def can_serve_loss(self) -> bool:
        return hasattr(self.head, "unshard") or not _is_freed(self.inputs[1])

    def loss(self, rows: Rows, classes: int, labels: Tensor, **options: Any) -> Tensor:
        unit: Any = self.head
        gathered = _is_freed(self.inputs[1])  # The head is an FSDP2 unit, whose own forward has ended.
        if gathered:
            unit.unshard()
        hidden, *parameters = self._operands()
        if classes != self.classes:
            parameters = [each[:classes] for each in parameters]
        weight, *biases = parameters
        device_type = hidden.device.type
        autocast = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        if autocast == self.dtype or (autocast is None and all(each.dtype == self.dtype for each in self.inputs)):
            loss = fusedops.linear_cross_entropy(rows(hidden), weight, labels, *biases, **options)
        else:  # The model has entered or left autocast since it called its head.
            with torch.autocast(device_type, enabled=False):
                hidden, weight, *biases = (each.to(self.dtype) for each in (rows(hidden), weight, *biases))
                loss = fusedops.linear_cross_entropy(hidden, weight, labels, *biases, **options)
        if gathered and not loss.requires_grad:  # Otherwise backward, which comes next, needs it and frees it.
            unit.reshard()
        return loss

    def _operands(self) -> list[Tensor]:
        if self.stepped:
            raise _too_late("an optimizer has updated the head's weights")
        operands = []
        for name, tensor, mark in zip(("input", "weight", "bias"), self.inputs, self.marks, strict=False):
            if _mark(tensor) != mark:
                raise _too_late(f"the head's {name} has changed")
            if not _is_freed(tensor):
                operands.append(tensor)
            elif hasattr(getattr(self.head, name, None), "full_tensor"):  # FSDP2 has put its shard back.
                operands.append(getattr(self.head, name).detach().to(tensor.device, tensor.dtype).full_tensor())
            else:
                raise _too_late(f"the head's {name} has been freed")
        return operands


def _mark(tensor: Tensor) -> tuple[Any, ...]:
    return None if tensor.is_inference() else tensor._version, tensor.shape, tensor.dtype, tensor.device


def _is_freed(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == 0 and tensor.numel() > 0


def _too_late(event: str) -> RuntimeError:
    return RuntimeError(
        f"fusedops: these logits can no longer be computed: {event} since the forward pass. The fused loss builds "
        "logits only when they are first read: read them earlier (`outputs.logits.detach()` does), or patch the model "
        "with loss=False"
    )


@functools.cache
def _watch_optimizers() -> None:
    """Fused optimizers do not bump a parameter's version."""
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if is_dynamo_compiling():  # Looking at `_live` would recompile the step. The sample shows its work.
        return
    sources = [source for each in _live.valuerefs() if (source := each()) is not None and not source.stepped]
    if not sources:
        return
    held = {id(each) for group in optimizer.param_groups for each in group["params"]}
    for source in sources:
        parameters = (*source.inputs[1:], *source.head._parameters.values())
        if any(each is not None and id(each) in held and each.grad is not None for each in parameters):
            source.stepped = True
