"""Runs one case: every contender on inputs of its own, alternated in rounds."""

import contextlib
import importlib.util

import torch

from benchmarks import timing
from benchmarks.targets import OURS, Result

CONTENDERS = (OURS, "eager", "compile", "native", "liger")
ROUNDS = 9
HOST_BOUND_ROUNDS = 41
CPU_TOKENS = 32


def is_available(contender, device):
    return contender != "liger" or (device == "cuda" and importlib.util.find_spec("liger_kernel") is not None)


def _function(op, contender):
    """The contender's call for this op, or None if it has none."""
    if contender == "compile":
        torch.compiler.reset()  # Or cases that share a function would also pay for each other's guards.
        return torch.compile(op.eager, dynamic=False, fullgraph=True)
    return getattr(op, "ours" if contender == OURS else contender)


def _training_step(function, inputs):
    """Forward and backward. `autograd.grad` drops the gradients, where `backward` would time their accumulation."""
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    outputs = function(*inputs)
    grads = [torch.randn_like(output) for output in (outputs if isinstance(outputs, tuple) else (outputs,))]
    return lambda: torch.autograd.grad(function(*inputs), leaves, grads)


@contextlib.contextmanager
def _reporting_failure(result, contender):
    try:
        yield
    except Exception as error:  # A peer can fail in any way, and the others' figures are still wanted.
        result.errors[contender] = f"{type(error).__name__}: {error}"


def _limit_ms(op, inputs, ceilings):
    moving = op.traffic(*inputs) / ceilings["copy_bytes_per_s"]
    computing = op.flops(*inputs) / ceilings["matmul_flops_per_s"]
    return max(moving, computing) * 1e3


def run_case(case, contenders, device, ceilings, rounds=None):
    tokens = case.tokens if device == "cuda" else min(case.tokens, CPU_TOKENS)
    result = Result(case.name, _limit_ms(case.op, case.op.inputs("meta", tokens, **case.sizes), ceilings))

    batches = {}
    for contender in contenders:
        with _reporting_failure(result, contender):
            function = _function(case.op, contender)
            if function is None:
                continue
            torch.manual_seed(0)
            step = _training_step(function, case.op.inputs(device, tokens, **case.sizes))
            batches[contender] = step, timing.calls_per_batch(step, device)
            if device == "cuda":
                result.peak_mib[contender] = timing.peak_mib(step)

    samples = {contender: [] for contender in batches}
    for _ in range(rounds or (HOST_BOUND_ROUNDS if case.host_bound else ROUNDS)):
        for contender, (step, calls) in batches.items():
            if contender not in result.errors:
                with _reporting_failure(result, contender):
                    samples[contender].append(timing.time_batch(step, calls, device))

    for contender, times in samples.items():
        if contender not in result.errors:
            result.ms[contender], result.spread[contender] = timing.median_and_spread(times)
    return result
