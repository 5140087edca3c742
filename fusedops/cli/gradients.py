"""The first batch's gradients, stock against patched, judged by how far rounding alone moves the stock model's.

That is measured, by running the stock model again with its weights jittered by about one rounding. A fixed tolerance
would not do: the same rounding moves one gradient by 0.1%, and another that nearly cancels by all of its length.
"""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fusedops.cli import dropout, models, training
from fusedops.cli.results import GradientGap
from fusedops.cli.routing import SameRouting
from fusedops.cli.workload import Job

# Relative. float32's also covers the order of long sums, and FP8's is that of two operands cast to E4M3.
_ROUNDING = {"float32": 2**-14, "float16": 2**-11, "bfloat16": 2**-8, "fp8": 0.04}
_AS_IF_TRAINED = 0.01  # the spread that an adapter's zeros are given


@contextmanager
def baseline(job: Job) -> Iterator["Baseline"]:
    """Its gaps are to be taken within the block, which holds still whatever chance or one rounding could move."""
    routing = SameRouting(job.model)
    recomputes_routing = job.setup.gradient_checkpointing and routing.has_experts
    if recomputes_routing:
        models.enable_checkpointing(models.unwrapped(job.model), context_fn=routing.for_checkpoint)
    with dropout.negligible(job.model):
        yield Baseline(job, routing)
    if recomputes_routing:
        models.enable_checkpointing(models.unwrapped(job.model))


class Baseline:
    """The stock model's gradients at the job's start, and the noise in each."""

    def __init__(self, job: Job, routing: SameRouting) -> None:
        self.job, self.routing, setup = job, routing, job.setup
        # A padded job's first batch may happen to have no padding, and would then leave that code unchecked.
        self.batch = next((each for each in job.batches if each.tokens < each.inputs["labels"].numel()), job.batches[0])
        self.stock = {name: gradient.cpu() for name, gradient in self._gradients().items()}
        self.norms = {name: _norm(gradient) for name, gradient in self.stock.items()}
        size = _ROUNDING["fp8" if setup.fp8 else setup.dtype]
        if self.routing.may_flip:  # Reach every flip that rounding could.
            size = min(8 * size, _ROUNDING["fp8"])
        # Each draw with both signs, so that whatever lies next to a threshold (a ReLU's, a clamp's) crosses it in one.
        runs = [self._distances(self._gradients(sign * size, seed)) for seed in (0, 1) for sign in (1, -1)]
        self.noise = {name: max(run[name] for run in runs) for name in self.stock}

    def gaps(self) -> list[GradientGap]:
        """For the model as it is now."""
        least = 1e-7 * max(self.norms.values()) or 1e-30
        # Those with no gradient, such as a vision tower's, are compared but say nothing about the noise.
        typical = statistics.median([self.noise[name] / (n + least) for name, n in self.norms.items() if n] or [0.0])
        gaps, gradients = [], self._gradients()
        for name, distance in self._distances(gradients).items():
            norm = self.norms[name] + least
            noise = max(self.noise[name], typical * norm)
            # Four runs say less about the noise in a few numbers.
            allowed = 3 * noise * (1 + 4 / max(self.stock[name].numel(), 1)) + least
            # FP8's noise can be as long as the gradient, but it does not make one vanish.
            if _norm(gradients[name]) < 1e-3 * norm - least and not self.routing.may_flip:
                allowed = min(allowed, 0.9 * norm)
            gaps.append(GradientGap(name, distance / norm, allowed / norm))
        return gaps

    def _distances(self, gradients: dict[str, torch.Tensor]) -> dict[str, float]:
        return {name: _norm(each.float() - self.stock[name].to(each.device)) for name, each in gradients.items()}

    def _gradients(self, jitter: float = 0.0, seed: int = 0) -> dict[str, torch.Tensor]:
        model, setup = self.job.model, self.job.setup
        self._set_weights(jitter, seed)
        parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
        for scale in (training.LOSS_SCALE, 1.0) if setup.dtype == "float16" else (1.0,):
            torch.manual_seed(setup.seed)
            with self.routing.run():
                loss = training.loss_of(model, self.batch, setup)
            (scale * loss).backward()
            found = {name: torch.zeros_like(p) if p.grad is None else p.grad / scale for name, p in parameters.items()}
            model.zero_grad()
            if all(each.isfinite().all() for each in found.values()):
                break
        return found

    @torch.no_grad()
    def _set_weights(self, jitter: float, seed: int) -> None:
        self.job.reset()
        weights, generator = self.job.weights().values(), torch.Generator(self.job.device)
        if self.job.setup.has_adapter:  # While LoRA's B is zero, so are A's gradient and the adapter's output.
            generator.manual_seed(2)
            for each in weights:
                if each.requires_grad and not each.any():
                    each.normal_(std=_AS_IF_TRAINED, generator=generator)
        if jitter:  # Frozen weights too: their products round like any other.
            generator.manual_seed(seed)
            for each in weights:
                each.addcmul_(each, torch.empty_like(each).normal_(generator=generator), value=jitter)


def _norm(tensor: torch.Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float32).item()
