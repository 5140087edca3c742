"""Keeps some multiprocessors busy from another stream, as an overlapping collective would. It needs Triton."""

import contextlib
import functools

import torch
import triton
import triton.language as tl

BLOCKS, WARPS = 16, 16  # About what NCCL launches.
_MOST_NANOSECONDS = 300_000_000  # Longer than a timed batch. With no limit, a synchronisation would wait for ever.


@triton.jit
def _spin(stop, nanoseconds):
    end = tl.extra.cuda.globaltimer() + nanoseconds
    while (tl.load(stop, volatile=True) == 0) & (tl.extra.cuda.globaltimer() < end):
        pass


@functools.cache
def _other_stream():
    return torch.cuda.Stream()


@contextlib.contextmanager
def busy_multiprocessors():
    stop = torch.zeros(1, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()  # On an idle card, each block gets a multiprocessor of its own.
    with torch.cuda.stream(_other_stream()):
        _spin[(BLOCKS,)](stop, _MOST_NANOSECONDS, num_warps=WARPS)
    try:
        yield
    finally:
        stop.fill_(1)
        torch.cuda.synchronize()
