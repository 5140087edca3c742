"""Each op as the tests see it, and `check`, which puts one call through every test that applies to all of them."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import pytest
import torch

import fusedops
from tests.support import references, terms
from tests.support.accuracy import as_tuple, assert_results_accurate, assert_same_bits, assert_same_results, run
from tests.support.memory import guarded_allocations

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# (rows, width). Only the second reaches the fast CUDA kernels.
SIZES = {"small": (7, 10), "fast": (67, 256)}


@dataclass(frozen=True)
class Op:
    name: str
    fused: Callable
    reference: Callable
    terms: Callable = terms.none
    sample: Callable | None = None  # (rows, width, dtype, device) -> {argument name: tensor}, in positional order
    parameters: tuple = ()  # Inputs that rows share, so that their gradients are reductions.


class Checked(NamedTuple):
    ours: dict
    eager: dict
    exact: dict


def randn(shape, dtype=torch.float32, device="cpu"):
    """A trainable N(0, 1) tensor, with the same values on every device."""
    return torch.randn(shape).to(device, dtype).requires_grad_()


def _sampler(*activations, **parameters):
    """Activations are [rows, width]. A parameter has the given shape, or is [width] for None."""

    def sample(rows, width, dtype=torch.float32, device="cpu"):
        shapes = dict.fromkeys(activations, (rows, width))
        shapes.update({name: (width,) if shape is None else shape for name, shape in parameters.items()})
        return {name: randn(shape, dtype, device) for name, shape in shapes.items()}

    return sample


def _sample_packed(rows, width, dtype=torch.float32, device="cpu"):
    return {"gate_up": randn((rows, 2 * width), dtype, device)}


def _sample_rope(rows, width, dtype=torch.float32, device="cpu"):
    q, k = (randn((2, rows, heads, width), dtype, device).detach().transpose(1, 2) for heads in (3, 1))
    # Not true cosines: with halves that differ, a kernel that reads the wrong column shows.
    cos, sin = (randn((1, rows, width), dtype, device).detach() for _ in range(2))
    return {"q": q.requires_grad_(), "k": k.requires_grad_(), "cos": cos, "sin": sin}


def _sample_norm_rope(rows, width, dtype=torch.float32, device="cpu"):
    q, k, cos, sin = _sample_rope(rows, width, dtype, device).values()
    weights = {name: randn(width, dtype, device) for name in ("q_weight", "k_weight")}
    return {"q": q, "k": k, **weights, "cos": cos, "sin": sin}


def _op(name, *rest):
    return Op(name, getattr(fusedops, name), getattr(references, name), *rest)


def gated(activation):
    """`gated_activation` with its activation chosen."""
    fused, reference = (partial(module.gated_activation, activation=activation) for module in (fusedops, references))
    return Op(activation, fused, reference, sample=_sampler("gate", "up"))


SWIGLU = _op("swiglu", terms.none, _sampler("gate", "up"))
PACKED = _op("packed_gated_activation", terms.none, _sample_packed)
ROPE = _op("rope", terms.none, _sample_rope)
NORM_ROPE = _op("norm_rope", terms.norm_rope, _sample_norm_rope, ("q_weight", "k_weight"))
RMS_NORM = _op("rms_norm", terms.rms_norm, _sampler("x", weight=None), ("weight",))
ADD_RMS_NORM = _op("add_rms_norm", terms.add_rms_norm, _sampler("x", "residual", weight=None), ("weight",))
LAYER_NORM = _op("layer_norm", terms.layer_norm, _sampler("x", weight=None, bias=None), ("weight", "bias"))
POLY_NORM = _op("poly_norm", terms.poly_norm, _sampler("x", weight=(3,), bias=()), ("weight", "bias"))

NORMS = (RMS_NORM, ADD_RMS_NORM, LAYER_NORM, POLY_NORM)
OPS = (SWIGLU, gated("gelu_tanh"), PACKED, ROPE, NORM_ROPE, *NORMS)


def each_of(ops):
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.name)


each_op = each_of(OPS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["fp32", "bf16", "fp16"])
each_half_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
both_cuda_kernels = pytest.mark.parametrize("kernel_device", ["cuda", "cuda-portable"], indirect=True)
each_size = pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)


def trainable_names(inputs):
    return [name for name, tensor in inputs.items() if tensor.requires_grad]


def with_trainable(inputs, names):
    return {name: tensor.detach().requires_grad_(name in names) for name, tensor in inputs.items()}


def trainable_mixes(inputs):
    names = trainable_names(inputs)
    return [mix for count in range(1, len(names) + 1) for mix in itertools.combinations(names, count)]


def random_grads(op, inputs, *, context=contextlib.nullcontext, **options):
    """One N(0, 1) gradient for each output."""
    with torch.no_grad(), context():
        outputs = as_tuple(op.reference(*inputs.values(), **options))
    return [torch.randn(output.shape).to(output) for output in outputs]


def check(op, inputs, grads=None, **options):
    """Forward and backward meet the accuracy test, fill their outputs, stay within them and write to no input."""
    if grads is None:
        grads = random_grads(op, inputs, **options)
    given = {**inputs, **{f"incoming gradient {index}": grad for index, grad in enumerate(grads)}}
    before = {name: tensor.detach().clone() for name, tensor in given.items() if tensor is not None}
    with guarded_allocations():
        ours = run(op.fused, inputs, grads, **options)
    for name, copy in before.items():
        assert_same_bits(given[name], copy, name=f"{name} was written to")
    return Checked(ours, *assert_results_accurate(op, ours, inputs, grads, **options))


def check_on_a_gpu_that_is_not_current(op, size):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        check(op, op.sample(*size, torch.bfloat16, "cuda:1"))
        assert torch.cuda.current_device() == 0


def assert_repeatable(op, inputs, **options):
    """Twenty runs give the same bits, forward and backward."""
    grads = random_grads(op, inputs, **options)
    first = run(op.fused, inputs, grads, **options)
    for _ in range(19):
        assert_same_results(run(op.fused, inputs, grads, **options), first)


def flat_results(outputs, inputs, grads):
    """Outputs and gradients of a call that has been made already, keyed as `run` keys them."""
    outputs = as_tuple(outputs)
    trainable = {f"d{name}": tensor for name, tensor in inputs.items() if tensor is not None and tensor.requires_grad}
    gradients = torch.autograd.grad(outputs, list(trainable.values()), grads, retain_graph=True)
    results = {f"out{index}": output.detach() for index, output in enumerate(outputs)}
    return results | dict(zip(trainable, gradients, strict=True))
