"""Measuring the host's memory, and running out of it or of the GPU's."""

import itertools
import os
import re
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

# Only the GPU's caching allocator has an exception of its own.
_EXHAUSTED = re.compile(r"out of memory|(can't|cannot) allocate|bad_alloc|ALLOC_FAILED|size calculation overflow", re.I)
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def ran_out(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_EXHAUSTED.search(str(error)))


@contextmanager
def within_what_is_free() -> Iterator[None]:
    """Makes an allocation fail that Linux would grant, only to kill this process or another once it was used."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    with suppress(OSError, KeyError):
        if before[0] == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (_sizes("self/status")["VmData"] + _free_bytes(), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def peak_cpu_bytes(work: Callable[[], object]) -> int:
    """The most that the tensors made by `work` held at once, as `max_memory_allocated` gives on a GPU.

    The process's resident size would not do: it keeps what an earlier run has freed.
    """
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Silent, or it reports the lack of a GPU as an error.
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        work()
    assert profiler.kineto_results is not None
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def _free_bytes() -> int:
    machine = _sizes("meminfo")
    free = machine["MemAvailable"]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            free = min(free, int(Path(path).read_text()) - _sizes("self/status")["RssAnon"])
    return free + machine["SwapFree"]


def _sizes(name: str) -> dict[str, int]:
    return {key: 1024 * int(size) for key, size in re.findall(r"(\w+):\s+(\d+) kB", Path("/proc", name).read_text())}
