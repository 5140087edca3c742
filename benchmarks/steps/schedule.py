"""Starts many contenders side by side, since compiling takes far longer than timing, and then times them in turn.

The two alternate, so that nothing else is on the GPU, and nothing compiles, while a contender is timed.
"""

import functools
import multiprocessing
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import torch

from benchmarks.steps import models, worker
from benchmarks.steps.contenders import why_absent
from benchmarks.targets import Result

_ENVIRONMENT = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Asking whether there is a GPU then leaves the fork server usable.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "UNSLOTH_DISABLE_STATISTICS": "1",
}
_SLOW_TO_START = ("unsloth", "flex", "flash", "torchao", "compile")
_IMPORT_FIRST = ("unsloth", "baseline")  # They cannot be forks of a process that may have imported other packages.
_PROCESSES_PER_CORE = 2.5  # Most of them only wait. Each takes about 2 GiB of the host's memory.
_CONTEXT_GIB = 0.8  # What a waiting process holds on the GPU.
_TIMING_GIB = 90  # Left free for the contender being timed.
_PROFILE_S = 40  # The limit for each stage of profiling.
_BYTES_PER_LOGIT = {"eager": 13, "unsloth": 1} | dict.fromkeys(("compile", "flex", "flash", "torchao"), 3)


@dataclass(frozen=True)
class Settings:
    device: str
    limit: float  # Seconds for a contender to start, and again to be timed.
    seconds: float  # Of timed steps.
    baseline: Path | None = None
    logs: Path | None = None
    show_kernels: bool = False


def _start_cuda():
    torch.zeros(1, device="cuda")


@functools.cache
def _forking(device):
    """The fork server, unless one of its imports has started CUDA."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.steps.preload"])
    if device == "cuda":
        probe = context.Process(target=_start_cuda)
        probe.start()
        probe.join(30)
        if probe.exitcode != 0:
            probe.kill()
            print("A forked process cannot use the GPU, so each contender imports for itself.", file=sys.stderr)
            return multiprocessing.get_context("spawn")
    return context


class _Entrant:
    """A contender at a job, and its process."""

    def __init__(self, job, name, result, settings, folder, logs):
        self.job, self.name, self.result, self.settings, self.folder = job, name, result, settings, folder
        self.log = logs / f"{job.name}-{name}.log"
        self.process, self.retried = None, False
        # A guess at its peak while it warms up. If that is too low, it runs out of memory and gets a second try.
        logits = job.batch * job.length * job.config["vocab_size"]
        activations = job.batch * job.length * job.config["hidden_size"] * job.distinct_layers * 40
        self.gib = job.warm_gib + (activations + logits * _BYTES_PER_LOGIT.get(name, 0)) / 2**30

    def start(self):
        device = self.settings.device
        context = multiprocessing.get_context("spawn") if self.name in _IMPORT_FIRST else _forking(device)
        self.connection, theirs = context.Pipe()
        arguments = theirs, self.log, self.job, self.name, device, self.folder, self.settings.seconds
        self.process = context.Process(target=worker.serve, args=arguments)
        self.process.start()
        theirs.close()
        self._allow(self.settings.limit)

    def _allow(self, seconds):
        self.limit, self.deadline = seconds, time.monotonic() + seconds

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.join(10)
            self.connection.close()
            self.process = None

    def go_on(self):
        if self.process is not None:
            self._allow(_PROFILE_S if self.name in self.result.ms else self.settings.limit)
            try:
                self.connection.send(None)
            except OSError:
                self.collect()

    def collect(self):
        """Waits for the stage's figures, and files them. A failure is filed too, and ends the process."""
        if self.process is None:
            return
        try:
            answered = self.connection.poll(max(0, self.deadline - time.monotonic()))
            figures = self.connection.recv() if answered else {"errors": f"took over {self.limit:g} s"}
        except (EOFError, OSError):
            self.process.join(5)
            figures = {"errors": f"its process ended with status {self.process.exitcode}"}
        if (kernels := figures.pop("kernels", None)) and self.settings.show_kernels:
            print(f"{self.job.case}, {self.name}: {kernels}", flush=True)
        if "errors" in figures:
            self.stop()
            if self.name in self.result.ms:  # Its other figures stand.
                figures = {"notes": f"not profiled: {figures['errors']}"}
        for key, value in figures.items():
            getattr(self.result, key)[self.name] = value


def _warm_up(queue, ready, cores, gib):
    """Moves entrants from `queue` to `ready` until there is no room for more, and none is still starting."""
    most = max(1, int(min(_PROCESSES_PER_CORE * cores, (gib - min(_TIMING_GIB, 0.8 * gib)) / _CONTEXT_GIB)))
    starting = []
    while True:
        while queue and len(starting) < cores and len(starting) + len(ready) < most:
            free = 0.93 * gib - _CONTEXT_GIB * len(ready) - sum(each.gib for each in starting)
            if starting and queue[0].gib > free:
                break
            starting.append(queue.pop(0))
            starting[-1].start()
        if not starting:
            return
        answered = wait([each.connection for each in starting], min(e.deadline for e in starting) - time.monotonic())
        for each in [each for each in starting if each.connection in answered or each.deadline <= time.monotonic()]:
            starting.remove(each)
            each.collect()
            error = each.result.errors.get(each.name)
            if error is None:
                ready.append(each)
            elif not each.retried and ("out of memory" in error or "ALLOC_FAILED" in error):
                del each.result.errors[each.name]
                each.retried, each.gib = True, 2 * each.gib
                queue.insert(0, each)


def _take_turns(entrants, quiet):
    """The stages that need no GPU overlap the next contender's turn, unless the host must be `quiet`."""
    for each in entrants:
        each.go_on()  # Timing.
        each.collect()
        each.go_on()  # Starting the profiler.
        if quiet:
            each.collect()
    for each in entrants:
        if not quiet:
            each.collect()
        each.go_on()  # A profiled step.
        each.collect()
        each.go_on()  # Reading the profile.
    for each in entrants:
        each.collect()
    for each in entrants:
        if each.process is not None:
            each.process.kill()  # All at once, since each takes a while to leave the GPU.
    for each in entrants:
        each.stop()


def _folder(job, name, settings, scratch, checkpoints):
    """What a contender loads. Jobs with the same model share a checkpoint."""
    if name != "unsloth":
        return settings.baseline
    folder = scratch / f"checkpoint{job.config['hidden_size']}x{job.config['vocab_size']}"
    checkpoints.setdefault(folder, job)
    return folder


def run(lineups, settings):
    """`lineups` pairs jobs with their contenders' names. Yields each job and its Result as soon as it is timed."""
    for key, value in _ENVIRONMENT.items():
        os.environ.setdefault(key, value)
    cores = len(os.sched_getaffinity(0))
    gib = torch.cuda.mem_get_info()[0] / 2**30 if settings.device == "cuda" else 1e6
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        waiting, entrants, checkpoints, savers = [], [], {}, []
        for job, names in lineups:
            waiting.append((job, result := Result(job.case)))
            for name in names:
                if reason := why_absent(job, name, settings.device):
                    result.absent[name] = reason
                else:
                    folder = _folder(job, name, settings, Path(scratch), checkpoints)
                    entrants.append(_Entrant(job, name, result, settings, folder, settings.logs or Path(scratch)))
        try:
            spawning = multiprocessing.get_context("spawn")  # Which does not wait for the fork server's imports.
            for folder, job in checkpoints.items():
                savers.append(spawning.Process(target=models.save, args=(job, settings.device, folder)))
                savers[-1].start()
            yield from _alternate(waiting, entrants, cores, gib)
        finally:
            for each in savers:
                each.kill()
            for each in entrants:
                each.stop()


def _alternate(waiting, entrants, cores, gib):
    # The slowest go first, so that the others start while they finish. The later jobs have the larger graphs.
    slow = [each for name in _SLOW_TO_START for each in reversed(entrants) if each.name == name]
    queue, ready = [*slow, *(each for each in entrants if each not in slow)], []
    while waiting:
        began = time.monotonic()
        _warm_up(queue, ready, cores, gib)
        print(f"{len(ready)} contenders are ready after {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True)
        complete = [pair for pair in waiting if all(each.result is not pair[1] for each in queue)]
        # A job's contenders are timed together, unless the machine is too small to hold any job's at once.
        for job, result in complete or list(waiting):
            # Ours goes last, so that it never gains from a card that has had time to cool.
            turn = [each for each in reversed(entrants) if each.result is result and each in ready]
            _take_turns(turn, quiet=job.host_bound)
            ready = [each for each in ready if each not in turn]
            if complete:
                waiting.remove((job, result))
                yield job, result
