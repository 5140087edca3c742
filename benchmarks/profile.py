"""Where the GPU's time goes in one call."""

import re
from collections import Counter

import torch

_SHOWN = 30
_NOISE = re.compile(r"void |at::native::|\(anonymous namespace\)::")


def trace(step):
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    return profiler


def spans_of(profiler):
    """(start, end, name) of each kernel and copy, in microseconds."""
    events = [each for each in profiler.events() if each.device_type.name == "CUDA" and not each.is_user_annotation]
    return [(each.time_range.start, each.time_range.end, _NOISE.sub("", each.name)[:130]) for each in events]


def _by_kernel(spans):
    """Time by kernel, and between kernels. Where two overlap, the time counts for the one that started first."""
    times, launches, idle = Counter(), Counter(), 0
    reached = min((start for start, _, _ in spans), default=0)
    for start, end, name in sorted(spans):
        idle += max(0, start - reached)
        times[name] += max(0, end - max(start, reached))
        launches[name] += 1
        reached = max(reached, end)
    return times, launches, idle


def busy_ms(spans):
    return _by_kernel(spans)[0].total() / 1e3


def table(spans):
    times, launches, idle = _by_kernel(spans)
    lines = [f"busy {times.total() / 1e3:.2f} ms, idle {idle / 1e3:.2f} ms, {launches.total()} launches"]
    lines += [f"{time / 1e3:12.2f} {launches[name]:5} x {name}" for name, time in times.most_common(_SHOWN)]
    return "\n".join(lines)
