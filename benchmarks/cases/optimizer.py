"""One step of AdamW over a model's parameters. The ceiling counts our bytes: for bf16, torch's state is bf16 too."""

from functools import partial

import torch

import fusedops
from benchmarks.building import parameter
from benchmarks.case import Built, Case, Op
from benchmarks.targets import OfCeiling


def _parameters(device, tokens, *, layers, width, inner, dtype):
    """A Llama's, with `tokens` classes."""
    layer = [(width, width)] * 2 + [(width // 4, width)] * 2 + [(inner, width)] * 3 + [(width,)] * 2
    parameters = [parameter(device, *shape, dtype=dtype) for shape in [(tokens, width), *layer * layers]]
    for each in parameters:
        each.grad = torch.randn_like(each)
    return parameters


def _torch_step(max_grad_norm, *parameters, **options):
    optimizer = torch.optim.AdamW(parameters, 1e-5, **options)

    def step(*_):
        if max_grad_norm:
            torch.nn.utils.clip_grad_norm_(parameters, max_grad_norm)
        optimizer.step()

    return step


def _op(state_bits, max_grad_norm):
    def ours(*parameters):
        optimizer = fusedops.optim.AdamW(parameters, 1e-5, max_grad_norm=max_grad_norm, state_bits=state_bits)
        return lambda *_: optimizer.step()

    def traffic(*parameters):
        state = 4 + (8 if state_bits == 32 else 2.25)  # A bf16 weight has four bytes too, with its remainder.
        return sum(each.numel() * 2 * state + each.nbytes * (2 if max_grad_norm else 1) for each in parameters)

    return Op(
        _parameters,
        Built(ours),
        Built(partial(_torch_step, max_grad_norm)),
        traffic,
        native=Built(partial(_torch_step, max_grad_norm, fused=True)),
        shares_inputs=True,  # The time does not depend on the values.
        trains=False,
        cpu_sizes={"layers": 2, "width": 64, "inner": 128},
    )


def _case(name, dtype, state_bits, max_grad_norm=None):
    sizes = {"layers": 16, "width": 2048, "inner": 8192, "dtype": dtype}
    return Case(f"adamw {name}", _op(state_bits, max_grad_norm), 128256, sizes, (OfCeiling(0.9),), without=("compile",))


CASES = [
    _case("fp32", torch.float32, 32),
    _case("bf16", torch.bfloat16, 32),
    _case("bf16 8-bit", torch.bfloat16, 8),
    _case("bf16 8-bit clipped", torch.bfloat16, 8, 1.0),
]
