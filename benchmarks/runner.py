"""Runs one case: the contenders are alternated in rounds."""

import contextlib
import importlib.util
import random
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks import profile, timing
from benchmarks.case import VARIANTS, Built
from benchmarks.targets import OURS, PEERS, Result

CONTENDERS = (OURS, *PEERS, *VARIANTS)
ROUNDS = 9
HOST_BOUND_ROUNDS = 41
LONG_ROUNDS, LONG_MS = 5, 100  # Fewer rounds where one round of all the contenders takes this long.
CPU_TOKENS = 32
_PACKAGES = {"liger": "liger_kernel", "trl": "trl"}


def is_available(contender, device):
    if device != "cuda" and contender in ("liger", "flash"):
        return False
    return contender not in _PACKAGES or importlib.util.find_spec(_PACKAGES[contender]) is not None


def call_of(case, contender):
    """The contender's call for this case, or None if it has none."""
    op = case.op
    if contender in case.without:
        return None
    if contender in VARIANTS:
        return op.variants[contender].call if contender in op.variants else None
    if contender == "compile":
        return op.eager
    return op.ours if contender == OURS else getattr(op, contender, None)


def function_of(case, contender, inputs):
    if contender == "compile":
        torch.compiler.reset()  # Or cases that share a function would also pay for each other's guards.
    call = call_of(case, contender)
    function = call.build(*inputs) if isinstance(call, Built) else call
    if contender == "compile":
        return torch.compile(function, dynamic=False, fullgraph=True)
    return function


def _training_step(function, inputs):
    """Forward and backward. `autograd.grad` drops the gradients, where `backward` would time their accumulation."""
    leaves = [tensor for tensor in inputs if tensor.requires_grad] + getattr(function, "leaves", [])
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    # A loss's gradient is 1.
    grads = [torch.randn_like(output) if output.dim() else torch.ones_like(output) for output in outputs]
    return lambda: torch.autograd.grad(function(*inputs), leaves, grads)


def _inference_step(function, inputs):
    return torch.no_grad()(lambda: function(*inputs))


def _setting(op, contender):
    return op.variants[contender].context() if contender in op.variants else contextlib.nullcontext()


def _crowding(case, device):
    if not case.crowded or device != "cuda":
        return contextlib.nullcontext()
    return importlib.import_module("benchmarks.busy").busy_multiprocessors()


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


def _sizes(case, device):
    if device == "cpu":
        return min(case.tokens, CPU_TOKENS), case.sizes | case.op.cpu_sizes
    return case.tokens, case.sizes


class _Entrant(NamedTuple):
    step: Callable
    calls: int  # In a timed batch.


def _enter_all(case, contenders, device, result):
    """Builds each contender, and runs it until it is warm."""
    op, (tokens, sizes) = case.op, _sizes(case, device)
    entrants, inputs = {}, None
    for contender in contenders:
        if call_of(case, contender) is None:
            continue
        with _reporting_failure(result, contender), _setting(op, contender):
            if inputs is None or not op.shares_inputs:
                torch.manual_seed(0)
                inputs = op.inputs(device, tokens, **sizes)
            step = (_training_step if op.trains else _inference_step)(function_of(case, contender, inputs), inputs)
            entrants[contender] = _Entrant(step, timing.calls_per_batch(step, device))
            if device == "cuda":
                result.peak_mib[contender] = timing.peak_mib(step)
    return entrants


def _take_turns(case, entrants, device, rounds, result):
    samples = {contender: [] for contender in entrants}
    order = random.Random(0)
    for done in range(rounds or (HOST_BOUND_ROUNDS if case.host_bound else ROUNDS)):
        if not rounds and done >= LONG_ROUNDS and sum(times[-1] for times in samples.values() if times) > LONG_MS:
            break
        # In a new order each time: a card at its power limit runs faster after a contender that let it rest.
        for contender, (step, calls) in order.sample(list(entrants.items()), len(entrants)):
            if contender not in result.errors:
                with _reporting_failure(result, contender), _setting(case.op, contender), _crowding(case, device):
                    samples[contender].append(timing.time_batch(step, calls, device))

    for contender, times in samples.items():
        if contender not in result.errors:
            result.ms[contender], result.spread[contender] = timing.median_and_spread(times)


def run_case(case, contenders, device, ceilings, rounds=None, profiles=None):
    """`profiles`, if it is a dict, gets each timed contender's kernel spans."""
    tokens, sizes = _sizes(case, device)
    result = Result(case.name, _limit_ms(case.op, case.op.inputs("meta", tokens, **sizes), ceilings))
    entrants = _enter_all(case, contenders, device, result)

    earlier_retries = timing.allocator_retries()
    _take_turns(case, entrants, device, rounds, result)
    if retries := timing.allocator_retries() - earlier_retries:
        result.notes["allocator"] = f"ran short of memory {retries} times during the rounds"

    for contender in result.ms if profiles is not None else ():
        with _reporting_failure(result, contender), _setting(case.op, contender):
            profiles[contender] = profile.spans_of(profile.trace(entrants[contender].step))
    return result
