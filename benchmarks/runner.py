"""Runs one case: the contenders are alternated in rounds."""

import contextlib
import importlib.util
import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from benchmarks import profile, timing
from benchmarks.case import VARIANTS, Built
from benchmarks.targets import OURS, PEERS, Result

CONTENDERS = (OURS, *PEERS, *VARIANTS)
COMPILING = ("compile", "liger")
ROUNDS = 9
HOST_BOUND_ROUNDS = 41
LONG_ROUNDS, LONG_MS = 5, 100  # Fewer rounds where one round of all the contenders takes this long.
CPU_TOKENS = 32


def is_available(contender, device):
    return contender != "liger" or (device == "cuda" and importlib.util.find_spec("liger_kernel") is not None)


def call_of(case, contender):
    """The contender's call for this case, or None if it has none."""
    op = case.op
    if contender in case.without:
        return None
    if contender in VARIANTS:
        return op.variants[contender].call if contender in op.variants else None
    if contender == "compile":
        return op.compiled or op.eager
    return op.ours if contender == OURS else getattr(op, contender)


def function_of(case, contender, inputs):
    if contender == "compile":
        torch.compiler.reset()  # Or cases that share a function would also pay for each other's guards.
    call = call_of(case, contender)
    function = call.build(*inputs) if isinstance(call, Built) else call
    if contender == "compile" and case.op.compiled is None:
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


def _step_of(op, function, inputs):
    if op.whole_step:
        return lambda: function(*inputs)
    return (_training_step if op.trains else _inference_step)(function, inputs)


class _Entrant(NamedTuple):
    function: Callable
    step: Callable
    calls: int  # In a timed batch.


def _enter(case, contender, inputs, device, result):
    """Builds a contender, and runs it until it is warm."""
    function = function_of(case, contender, inputs)
    step = _step_of(case.op, function, inputs)
    if case.op.whole_step:
        result.first_step_s[contender], loss = timing.time_first_call(step, device)
        result.first_loss[contender], calls = loss.item(), 1
    else:
        calls = timing.calls_per_batch(step, device)
    return _Entrant(function, step, calls)


def _enter_all(case, contenders, device, result):
    op, (tokens, sizes) = case.op, _sizes(case, device)
    absolute = op.whole_step and device == "cuda"
    others_mib = timing.held_mib() if absolute else 0  # What would not be on the card if a contender were alone.
    entrants, inputs = {}, None
    for contender in contenders:
        if call_of(case, contender) is None:
            continue
        with _reporting_failure(result, contender), _setting(op, contender):
            if inputs is None or not op.shares_inputs:
                torch.manual_seed(0)
                inputs = op.inputs(device, tokens, **sizes)
                inputs_mib = timing.held_mib() - others_mib if absolute else 0
            entrants[contender] = _enter(case, contender, inputs, device, result)
            if device == "cuda":
                resident_mib = timing.held_mib() - others_mib if absolute else 0
                result.peak_mib[contender] = resident_mib + timing.peak_mib(entrants[contender].step)
                others_mib += resident_mib - inputs_mib
    return entrants


def _take_turns(case, entrants, device, rounds, result):
    # A model's forward waits for the GPU as it builds its mask, so an untimed step before it would hide nothing.
    lead_in = not case.op.whole_step
    samples = {contender: [] for contender in entrants}
    order = random.Random(0)
    for done in range(rounds or (HOST_BOUND_ROUNDS if case.host_bound else ROUNDS)):
        if not rounds and done >= LONG_ROUNDS and sum(times[-1] for times in samples.values() if times) > LONG_MS:
            break
        # In a new order each time: a card at its power limit runs faster after a contender that let it rest.
        for contender, (_, step, calls) in order.sample(list(entrants.items()), len(entrants)):
            if contender not in result.errors:
                with _reporting_failure(result, contender), _setting(case.op, contender), _crowding(case, device):
                    samples[contender].append(timing.time_batch(step, calls, device, lead_in))

    for contender, times in samples.items():
        if contender not in result.errors:
            result.ms[contender], result.spread[contender] = timing.median_and_spread(times)


def run_case(case, contenders, device, ceilings, rounds=None, profiles=None):
    """`profiles`, if it is a dict, gets each timed contender's kernel spans."""
    tokens, sizes = _sizes(case, device)
    result = Result(case.name, _limit_ms(case.op, case.op.inputs("meta", tokens, **sizes), ceilings))
    entrants = _enter_all(case, contenders, device, result)

    earlier_retries = timing.allocator_retries()
    _take_turns(case, entrants, device, rounds or case.rounds, result)
    if retries := timing.allocator_retries() - earlier_retries:
        result.notes["allocator"] = f"ran short of memory {retries} times during the rounds"

    for contender in result.ms:
        function, step, _ = entrants[contender]
        with _reporting_failure(result, contender), _setting(case.op, contender):
            if profiles is not None:
                profiles[contender] = profile.kernel_spans(step)
            if hasattr(function, "review") and (note := function.review()):
                result.notes[contender] = note
    return result


def warm_case(case, contenders, device):
    """Calls once each contender that compiles kernels, which leaves them in Inductor's and Triton's disk caches."""
    result, (tokens, sizes) = Result(case.name, limit_ms=0), _sizes(case, device)

    def call_once(contender):
        inputs = case.op.inputs(device, tokens, **sizes | case.op.warm_sizes)
        _step_of(case.op, function_of(case, contender, inputs), inputs)()

    for contender in contenders:
        if contender in COMPILING and call_of(case, contender) is not None:
            with _reporting_failure(result, contender):
                result.first_step_s[contender], _ = timing.time_first_call(partial(call_once, contender), device)
            if device == "cuda":
                timing.release_memory()
    return result
