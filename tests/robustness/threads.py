"""Runs calls side by side."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch


def at_once(calls, device):
    """Each call's result, from a thread of its own and, on a GPU, a stream of its own."""
    on_gpu, start = device == "cuda", threading.Barrier(len(calls))

    def run(call):
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
            start.wait()
            return call()

    if on_gpu:
        torch.cuda.synchronize()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(2e-4)
    try:
        with ThreadPoolExecutor(len(calls)) as pool:
            return list(pool.map(run, calls))
    finally:
        sys.setswitchinterval(interval)
        if on_gpu:
            torch.cuda.synchronize()
