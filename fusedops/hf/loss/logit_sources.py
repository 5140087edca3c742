"""Where lazy logits come from: a call of the head that was put off, or logits that exist already."""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedops import _torch
from fusedops.functional.losses import cross_entropy, linear_cross_entropy
from fusedops.hf.report import LossCounter
from fusedops.nn.plain import is_from

Rows = Callable[[Tensor], Tensor]

CHECKPOINTED = "the head or the loss is inside a checkpoint"


def inside_function() -> bool:
    """In the forward of an autograd Function: a reentrant checkpoint, or the one in which DDP clones outputs."""
    return not _torch.is_forward_ad_enabled() and not torch.is_inference_mode_enabled()


def _region() -> tuple[Any, ...]:
    """Differs on the two sides of a checkpoint, reentrant or not."""
    return inside_function(), _torch.saved_tensors_hooks(True)


class Call:
    """One call of a model with labels. Its lazy logits keep this after it has returned."""

    def __init__(self, counter: LossCounter) -> None:
        self.counter = counter
        self.running = True
        self.fused = False
        self.obstacle: str | None = None  # the first thing that needed real logits
        self.region = _region()
        self.borrowed: weakref.WeakSet[Operands] = weakref.WeakSet()

    def refusal(self) -> str | None:
        """Why the code that is running now must get real logits and torch's own loss."""
        if _region() != self.region:  # Backward will run it again outside this call, and it must do the same then.
            return CHECKPOINTED
        # torch would hand a replacement to `__torch_function__` from within itself, and so run it twice.
        if not is_from(nn.functional.cross_entropy, nn.functional):
            return "`F.cross_entropy` has been replaced"
        return None

    def count_built(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason
        self.counter.count_built(reason)

    def own_operands(self) -> None:
        for operands in self.borrowed:
            operands.own()

    @torch.compiler.disable
    def count(self) -> None:
        if self.fused:
            self.counter.count_fused()
        elif self.obstacle == CHECKPOINTED:  # The model asked for that, so `strict` allows it.
            self.counter.reasons[CHECKPOINTED] += 1
        else:
            self.counter.count_fallback(self.obstacle or "the model took no cross-entropy of its head's logits")


class Operands:
    """What lazy logits are computed from. Only they hold it, not their graph, so it is freed with the outputs."""

    def __init__(self, tensors: Sequence[Tensor], given: Sequence[Tensor | None]) -> None:
        self.tensors = tensors
        self.shared: Sequence[bool] = list(map(operator.is_, tensors, given))  # What autocast cast is a copy already.
        self.differentiable = torch.is_grad_enabled()

    def own(self) -> None:
        """Copy those that somebody else could write to, or free."""
        if any(self.shared):
            with torch.inference_mode(False), torch.set_grad_enabled(self.differentiable):
                self.tensors = [x.clone() if shared else x for x, shared in zip(self.tensors, self.shared, strict=True)]
            self.shared = ()

    def own_logits(self) -> bool:
        """Puts the logits in the place of a frozen head, if they need at most half the memory of its copy."""
        if not any(self.shared[1:2]):
            return False
        hidden, weight = self.tensors[:2]
        if weight.requires_grad or 2 * hidden.shape[:-1].numel() > weight.shape[1]:
            return False
        with torch.inference_mode(False), torch.set_grad_enabled(self.differentiable), _torch.no_autocast():
            self.tensors, self.shared = [_torch.linear(*self.tensors)], ()
        return True


class Source:
    """Shared by lazy logits, those derived from them and their graph. It holds the operands weakly, until `pin`."""

    def __init__(self, call: Call, operands: Operands, classes: int) -> None:
        first = operands.tensors[0]
        self.call, self.shape, self.dtype, self.device = call, (*first.shape[:-1], classes), first.dtype, first.device
        self.operands = weakref.ref(operands)
        self.pinned: Operands | None = None
        self.backward_to_come = True
        self.observed = False  # whether somebody may look at the logits' gradient
        self.rescaled = False  # whether a hook of DeepSpeed's may scale that gradient
        self.logits: list[weakref.ref[Tensor]] = []
        call.borrowed.add(operands)

    def pin(self) -> None:
        """Backward may need the logits' values, even if the outputs have been dropped by then."""
        if self.backward_to_come:
            self.pinned = self.operands()

    @property
    def inputs(self) -> Sequence[Tensor]:
        if (operands := self.operands()) is None:
            raise RuntimeError("fusedops: backward needs logits that were dropped unread: keep the model's outputs")
        return operands.tensors

    def compute(self, reason: str) -> Tensor:
        """The logits, in memory of their own."""
        raise NotImplementedError

    def saved(self, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        """What `gradients` needs."""
        return ()

    def gradients(self, dlogits: Tensor, wanted: Sequence[bool], *saved: Tensor) -> list[Tensor | None]:
        raise NotImplementedError

    def loss(self, rows: Rows, classes: int, labels: Tensor, **options: Any) -> Tensor:
        """The cross-entropy of the first `classes` columns of `rows(logits)`."""
        raise NotImplementedError


class RealSource(Source):
    """Spares a loss function's fp32 copy and its log-softmax."""

    def compute(self, reason: str) -> Tensor:
        return self.inputs[0].clone(memory_format=torch.contiguous_format)

    def gradients(self, dlogits: Tensor, wanted: Sequence[bool], *saved: Tensor) -> list[Tensor | None]:
        return [dlogits]

    def loss(self, rows: Rows, classes: int, labels: Tensor, **options: Any) -> Tensor:
        logits = rows(self.inputs[0])
        return cross_entropy(logits if classes == self.shape[-1] else logits[:, :classes], labels, **options)


class HeadSource(RealSource):
    """`linear(hidden, weight, bias)`. Its operands may turn into those logits: see `Operands.own_logits`."""

    def compute(self, reason: str) -> Tensor:
        logits = _torch.linear(*self.inputs) if len(self.inputs) > 1 else super().compute(reason)
        self.call.count_built(reason)
        return logits

    def saved(self, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        hidden, weight = self.inputs[:2]
        return hidden if wanted[1] else None, weight if wanted[0] else None

    def gradients(self, dlogits: Tensor, wanted: Sequence[bool], *saved: Tensor) -> list[Tensor | None]:
        hidden, weight = saved
        rows = dlogits.reshape(-1, self.shape[-1])
        with torch.autocast(self.device.type, enabled=False):
            return [
                dlogits @ weight if wanted[0] else None,
                rows.T @ hidden.reshape(-1, hidden.shape[-1]) if wanted[1] else None,
                *(rows.sum(0) if each else None for each in wanted[2:]),
            ]

    def loss(self, rows: Rows, classes: int, labels: Tensor, **options: Any) -> Tensor:
        hidden, *parameters = self.inputs
        if not parameters:
            return super().loss(rows, classes, labels, **options)
        weight, *biases = parameters if classes == self.shape[-1] else [each[:classes] for each in parameters]
        with _torch.no_autocast():  # The operands have the dtype of the head's call.
            loss = linear_cross_entropy(rows(hidden), weight, labels, *biases, **options)
        # Only now, so that the copies can take the memory of the loss's scratch.
        self.call.counter.held += self.operands().own_logits()  # type: ignore[union-attr]
        self.call.own_operands()
        return loss
