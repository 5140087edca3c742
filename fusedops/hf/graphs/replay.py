"""One layer's forward and backward, captured at one size and replayed as one autograd node.

Results are copied out of the pool at once, so no later replay can overwrite an output or a gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedops import _torch
from fusedops.autograd.function import Function, first_order
from fusedops.hf.core import UnrecognisedError
from fusedops.hf.graphs.batch import Batch
from fusedops.hf.graphs.pool import Graph, Pool, Results
from fusedops.hf.graphs.snapshot import Snapshot


class Mode(NamedTuple):
    autocast: torch.dtype | None
    needs_dx: bool
    recomputes: bool  # as a checkpoint does, which the graphs take the place of


class Tape(NamedTuple):
    y: Tensor
    leaves: list[Tensor]

    def gradients(self, dy: Tensor) -> Results:
        return torch.autograd.grad(self.y, self.leaves, dy, allow_unused=True)


class Call:
    """`given` has the layer's arguments after the first, and `staged` what stands for them in `batch`."""

    captured: "Captured"
    safe: range  # the times of the graphs that spare the earlier layers' activations

    def __init__(
        self, layer: nn.Module, snapshot: Snapshot, mode: Mode, pool: Pool, batch: Batch, given: dict[str, Any]
    ) -> None:
        self.layer, self.snapshot, self.mode, self.pool, self.batch, self.given = (
            layer,
            snapshot,
            mode,
            pool,
            batch,
            given,
        )
        self.key, self.staged = batch.arguments(layer, given)

    def run(self, row: Tensor, is_taped: bool) -> Tape:
        """The layer's own code. A weight that autocast kept from this call would belong to the pool."""
        x, dtype = row.clone().requires_grad_(is_taped and self.mode.needs_dx), self.mode.autocast
        casts = torch.autocast(row.device.type, dtype, dtype is not None, cache_enabled=False)
        with torch.set_grad_enabled(is_taped), casts, self._without_checkpoint(), self.snapshot.aliased() as leaves:
            y = self.layer.forward(x, **self.staged)
        if type(y) is not Tensor or y.shape != x.shape or _torch.version_of(x):
            raise UnrecognisedError("it writes to its hidden states, or returns something other than new ones")
        return Tape(y, [x, *leaves] if self.mode.needs_dx else leaves)

    @contextmanager
    def _without_checkpoint(self) -> Iterator[None]:
        """A graph cannot set the generator back, so a checkpoint within it would recompute with other dropout."""
        attributes = vars(self.layer) if self.mode.recomputes else {}
        before, attributes["gradient_checkpointing"] = attributes.get("gradient_checkpointing"), False
        try:
            yield
        finally:
            attributes["gradient_checkpointing"] = before

    def forward(self, hidden: Tensor) -> Tensor:
        self.random_state = self.pool.generator.get_state() if self.captured.draws else None
        self.batch.fill("hidden", hidden)
        self.captured.forward.replay()
        self.time = next(self.pool.clock)
        self.pool.waiting.add(self)
        return self.batch.of_row(self.captured.forward.results[0]).clone()  # type: ignore[arg-type]

    def backward(self, hidden: Tensor, dy: Tensor) -> list[Tensor | None]:
        """dx, if it is needed, and then the gradients of `captured.trained`."""
        if self not in self.pool.waiting or self.snapshot.has_moved():
            return self._recomputed(hidden, dy)
        self.pool.waiting.discard(self)
        graph = self.captured.backward_of(self.pool, self.batch.fill("gradient", dy))
        if graph.time not in self.safe or any([each.time > self.time for each in self.pool.waiting]):
            self.pool.waiting.clear()
        if self.mode.recomputes:
            self.batch.fill("hidden", hidden)
        with self.pool.drawing_from(self.random_state if self.mode.recomputes else None):
            graph.replay()
        return self._copied(graph.results)

    def _recomputed(self, hidden: Tensor, dy: Tensor) -> list[Tensor | None]:
        """Without the graphs, whose memory has been used since: for a second backward, say."""
        self.pool.waiting.discard(self)
        if not self.snapshot.runs_alike(self.layer, set()):
            raise RuntimeError(
                "fusedops: this backward has to run a replayed layer again, but the layer's mode, adapters, settings "
                "or code have changed since its forward. Call fusedops.patch with graphs=False"
            )
        again = Call(self.layer, self.snapshot, self.mode, self.pool, Batch({}, hidden), self.given)
        with self.pool.drawing_from(self.random_state):
            tape = again.run(again.batch.fill("hidden", hidden), True)
        return self._copied(tape.gradients(again.batch.fill("gradient", dy)))

    def _copied(self, gradients: Results) -> list[Tensor | None]:
        first = int(self.mode.needs_dx)
        dx = [None if each is None else self.batch.of_row(each.contiguous()) for each in gradients[:first]]
        used = [each for each in gradients[first:] if each is not None]
        if (
            dx and used and (own := dx[0]) is not None and own.dtype is used[0].dtype
        ):  # One launch then copies them all.
            dx, used = [], [own, *used]
        dx = [None if each is None else each.clone() for each in dx]
        return [*dx, *_torch.scaled_copies(used, 1)] if used else dx


class Captured:
    """Backward is captured when it first runs, so that memory is freed and reused in the order of a real step."""

    def __init__(self, call: Call, hidden: Tensor) -> None:
        pool, self.keeps = call.pool, not call.mode.recomputes
        row = call.batch.fill("hidden", torch.zeros_like(hidden))  # to see what the tokens that round a batch up do
        with pool.drawing_from(random_state := pool.generator.get_state()), pool.rehearsal():
            tape = call.run(row, True)
            self.draws = not torch.equal(pool.generator.get_state(), random_state)
            dy = call.batch.fill("gradient", torch.zeros_like(hidden, dtype=tape.y.dtype))
            with ExitStack() as hooks:
                for module in call.layer.modules() if self.draws else ():
                    hooks.enter_context(module.register_forward_pre_hook(_refuse_inner_checkpoint))
                found = tape.gradients(dy)
            is_finite = torch.stack([each.isfinite().all() for each in (tape.y, *found) if each is not None]).all()
            # The others are left out of the node, or their hooks would be called with None.
            weights = zip(call.snapshot.trained, found[call.mode.needs_dx :], strict=True)
            self.trained = [weight for weight, gradient in weights if gradient is not None]
            del tape, found, weights
            if call.mode.recomputes:
                call.run(row, False)
        if not is_finite:
            raise UnrecognisedError("the zeros that round a batch up would give it NaNs")
        tapes: list[Tape] = []

        def forward() -> Results:
            # Unversioned, since a frozen weight may be written to between this call and the first with a backward.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                tapes.append(call.run(row, self.keeps))
            return [tapes[0].y]

        self.forward = pool.capture(forward)
        self.backward: Graph | Callable[[Tensor], Results] = tapes.pop().gradients
        if call.mode.recomputes:
            self.backward = pool.capture(lambda: call.run(row, True).gradients(dy))

    def backward_of(self, pool: Pool, dy: Tensor) -> Graph:
        if not isinstance(gradients := self.backward, Graph):
            gradients = self.backward = pool.capture(lambda function=gradients: function(dy))  # type: ignore[misc]
        return gradients

    def sparing(self, times: range) -> range:
        """Those `times` at which its activations were in the pool, so that a graph of then leaves them alone."""
        if not self.keeps:
            return times
        last = self.backward.time if isinstance(self.backward, Graph) else times.stop
        return range(max(times.start, self.forward.time + 1), min(times.stop, last))


def _refuse_inner_checkpoint(*_: Any) -> None:
    raise UnrecognisedError("it has dropout and a checkpoint of its own, whose draws a graph could not repeat")


class ReplayFunction(Function):
    @staticmethod
    def forward(ctx: Any, call: Call, hidden: Tensor, *trained: Tensor) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(hidden, *trained)  # The weights, so that autograd refuses a write before backward.
        return call.forward(hidden)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        saved: Sequence[Tensor] = ctx.saved_tensors
        with torch.no_grad():
            gradients = ctx.call.backward(saved[0], dy)
        return first_order(ctx, (None,) * (2 - ctx.call.mode.needs_dx) + tuple(gradients), (dy, *saved))
