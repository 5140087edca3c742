"""Clocks, peak memory and the device's two ceilings."""

import gc
import statistics
import time

import torch

BATCH_MS = 8.0  # Long enough to hide the timer's own cost, short enough that all contenders see the same clocks.


def time_batch(step, calls, device, lead_in=True):
    """Milliseconds a call, over `calls` back-to-back calls."""
    if lead_in:
        step()  # Untimed: keeps the GPU busy while the host queues the first timed call.
    if device == "cpu":
        began = time.perf_counter()
        for _ in range(calls):
            step()
        return (time.perf_counter() - began) * 1e3 / calls
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(calls):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


def time_first_call(step, device):
    """Seconds by the wall clock, and what `step` returned."""
    wait = torch.cuda.synchronize if device == "cuda" else torch.cpu.synchronize
    wait()
    began = time.perf_counter()
    value = step()
    wait()
    return time.perf_counter() - began, value


def calls_per_batch(step, device):
    """Warms `step` up, and says how many calls fill a batch."""
    if time_batch(step, 1, device) > BATCH_MS:
        return 1
    return max(1, round(BATCH_MS / time_batch(step, 3, device)))


def median_and_spread(samples):
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return median, (high - low) / median


def peak_mib(step):
    """The most GPU memory that one call holds above what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def allocator_retries():
    """How often the allocator has had to hand its cache back to find room, which stalls the call that asked."""
    return torch.cuda.memory_stats().get("num_alloc_retries", 0)


def release_memory():
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def _median_ms(step, device):
    calls = calls_per_batch(step, device)
    return statistics.median(time_batch(step, calls, device) for _ in range(7))


def measure_ceilings(device):
    """Bytes a second of a copy, reads and writes both counted, and FLOPs a second of a bf16 matrix product."""
    elements, side = (2**30, 8192) if device == "cuda" else (2**23, 128)
    source = torch.randn(elements, dtype=torch.bfloat16, device=device)
    target = torch.empty_like(source)
    a, b = torch.randn(2, side, side, dtype=torch.bfloat16, device=device)
    return {
        "copy_bytes_per_s": 2 * source.nbytes / _median_ms(lambda: target.copy_(source), device) * 1e3,
        "matmul_flops_per_s": 2 * side**3 / _median_ms(lambda: a @ b, device) * 1e3,
    }
