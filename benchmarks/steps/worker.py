"""One contender at one job. Between its turns it holds next to no GPU memory, so that dozens can wait at once."""

import collections
import contextlib
import gc
import os
import time
import traceback

import torch

from benchmarks import profile, timing
from benchmarks.steps import models
from benchmarks.steps.contenders import BUILDERS
from benchmarks.targets import OURS

LEARNING_RATE = 1e-12  # Too small to move a weight: every step has the same loss and the same routing.
LEAST_STEPS = 3


class Training:
    def __init__(self, job, name, device, folder=None):
        self.job, self.name, self.device = job, name, device
        self.model, self.review, autocast, optimizer, self.settling = BUILDERS[name](job, device, folder)
        self.autocast = autocast or job.mixed
        self.batches = collections.deque(models.batches(job, device))
        self.trained = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizer = optimizer(self.trained, LEARNING_RATE)
        self.refillable = {each: name for name, each in models.matrices(self.model) if _is_refillable(name, each)}
        self._release()

    def _release(self):
        self.optimizer.zero_grad()
        self.optimizer.state.clear()
        for each in self.refillable:
            each.untyped_storage().resize_(0)
        gc.collect()
        torch.cuda.empty_cache()

    @contextlib.contextmanager
    def resident(self, optimizes=True):
        """Makes the weights again, and frees them afterwards."""
        for each in self.model.parameters():
            if each in self.refillable:
                each.untyped_storage().resize_(each.nbytes)
                models.fill(self.refillable[each], each)
        if optimizes:  # AdamW's state comes before any activation, or it would pin their freed blocks.
            for each in self.trained:
                each.grad = torch.zeros_like(each)
            self.optimizer.step()
            self.optimizer.zero_grad()
        yield
        self._release()

    def _backward(self, hold_outputs=False):
        with torch.autocast(self.device, torch.bfloat16) if self.autocast else contextlib.nullcontext():
            outputs = self.model(**self.batches[0], use_cache=False)
        loss = outputs.loss
        if not hold_outputs:
            del outputs
        loss.backward()
        return loss.detach()

    def step(self, hold_outputs=False):
        loss = self._backward(hold_outputs)
        if self.job.mixed:
            torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def _next_step(self):
        self.batches.rotate()
        return self.step()

    def _settle(self):
        for _ in range(self.settling * len(self.batches)):
            self._next_step()

    def warm(self):
        """Compiles and loads the kernels on the first few layers alone, which leaves room for others to do so too."""
        body = models.causal_lm(self.model).model
        layers, body.layers = body.layers, body.layers[: self.job.distinct_layers]
        with self.resident(optimizes=False):
            seconds, _ = timing.time_first_call(self._backward, self.device)
            self.optimizer.zero_grad()
            self._backward()  # Some contenders choose other kernels after their first call.
        body.layers = layers
        return {"warm_up_s": seconds}

    def measure(self, seconds):
        """Takes steps back to back for so many seconds."""
        with self.resident():
            first_step_s, loss = timing.time_first_call(self.step, self.device)
            figures = {"first_step_s": first_step_s, "first_loss": loss.item()}
            self._settle()
            if self.device == "cuda":
                torch.cuda.reset_peak_memory_stats()
            samples, end = [], time.perf_counter() + seconds
            while len(samples) < LEAST_STEPS or time.perf_counter() < end or len(samples) % len(self.batches):
                samples.append(timing.time_batch(self._next_step, 1, self.device, lead_in=False))
            figures["ms"], figures["spread"] = timing.median_and_spread(samples)
            if self.device == "cuda":
                figures["peak_mib"] = torch.cuda.max_memory_allocated() / 2**20
                if self.job.holds_outputs and self.name == OURS:
                    self.step(hold_outputs=True)
                    figures["outputs_held_mib"] = torch.cuda.max_memory_allocated() / 2**20
        return figures

    def trace(self):
        with self.resident():
            self._settle()
            return profile.trace(self.step)


def _is_refillable(name, matrix):
    """False for one that a contender has rearranged, or made part of a larger array."""
    storage = matrix.untyped_storage()
    if not storage.resizable() or storage.nbytes() != matrix.nbytes:
        return False
    return torch.equal(matrix.data, models.fill(name, torch.empty_like(matrix.data)))


def _stages(job, name, device, folder, seconds):
    """Each `yield` reports figures, and waits for the word to go on."""
    training = Training(job, name, device, folder)
    figures = training.warm()
    gc.freeze()  # Or a full collection, which takes longer than a step, would land in some contenders' times.
    yield figures
    figures = training.measure(seconds)
    yield figures | ({"notes": note} if (note := training.review()) else {})
    if device == "cuda":
        profile.trace(lambda: None)  # Starting the profiler is slow, and slows launches from then on.
    yield {}
    trace = training.trace() if device == "cuda" else None
    yield {}
    spans = trace and profile.spans_of(trace)
    yield {"gpu_ms": profile.busy_ms(spans), "kernels": profile.table(spans)} if spans else {}


def serve(connection, log, *arguments):
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        for figures in _stages(*arguments):
            connection.send(figures)
            connection.recv()
    except Exception as error:  # A peer can fail in any way, and the others' figures are still wanted.
        traceback.print_exc()
        with contextlib.suppress(OSError):
            connection.send({"errors": " ".join(f"{type(error).__name__}: {error}".split())[:400]})
