"""Every op traces under torch.compile(fullgraph=True), forward and backward."""

import dataclasses
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fusedops
from tests.support.accuracy import assert_same_results, run
from tests.support.ops import (
    ADD_RMS_NORM,
    LAYER_NORM,
    PACKED,
    RMS_NORM,
    ROPE,
    SWIGLU,
    each_op,
    gated,
    randn,
    random_grads,
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_compiles(op, inputs, **options):
    grads = random_grads(op, inputs, **options)
    compiled = torch.compile(lambda *args, **kwargs: op.fused(*args, **kwargs), fullgraph=True, backend="aot_eager")
    assert_same_results(run(compiled, inputs, grads, **options), run(op.fused, inputs, grads, **options))


@each_op
def test_the_token_count_can_change_without_recompiling(device, op):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda *tensors: op.fused(*tensors), fullgraph=True, backend=counter)
    for tokens in (5, 19, 700, 4):
        inputs = op.sample(tokens, 32, torch.bfloat16, device)
        grads = random_grads(op, inputs)
        assert_same_results(run(compiled, inputs, grads), run(op.fused, inputs, grads))
    assert counter.frame_count <= 2  # One for the first count, and one for all the others.


def test_optional_and_frozen_inputs(device):
    assert_compiles(gated("relu2"), {**SWIGLU.sample(5, 32, device=device), "up": None})
    assert_compiles(RMS_NORM, {**RMS_NORM.sample(5, 32, device=device), "weight": None})
    inputs = LAYER_NORM.sample(5, 32, device=device)
    assert_compiles(LAYER_NORM, {**inputs, "weight": inputs["weight"].detach(), "bias": None})


def test_keyword_options(device):
    assert_compiles(ADD_RMS_NORM, ADD_RMS_NORM.sample(5, 32, device=device), eps=0.1, offset=1.0, weight_in_fp32=True)
    tables = {name: torch.randn(5, 16, device=device) for name in ("cos", "sin")}
    assert_compiles(ROPE, ROPE.sample(5, 32, torch.bfloat16, device) | tables, interleaved=True, compute_in_fp32=True)


def test_autocast(device):
    inputs = {**LAYER_NORM.sample(5, 32, device=device), "x": randn((5, 32), torch.bfloat16, device)}
    assert_compiles(LAYER_NORM, inputs, context=partial(torch.autocast, device, torch.bfloat16))


@pytest.mark.parametrize(
    "block",
    [
        lambda x: fusedops.swiglu(x, x),
        lambda x: fusedops.add_rms_norm(x, x, None)[0],
        lambda x: torch.sub(*fusedops.rope(x, x, *torch.ones(2, 5, 32, device=x.device)), alpha=2),
    ],
    ids=["swiglu", "add_rms_norm", "rope"],
)
def test_one_tensor_given_twice(device, block):
    """Dynamo, left to itself, loses one of the two gradients or refuses to trace."""
    inputs, grads = {"x": randn((2, 3, 5, 32), device=device)}, [torch.randn(2, 3, 5, 32, device=device)]
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    assert_same_results(run(compiled, inputs, grads), run(block, inputs, grads))


def test_halves_of_one_tensor(device):
    halves = dataclasses.replace(PACKED, fused=lambda gate_up: fusedops.swiglu(*gate_up.chunk(2, dim=-1)))
    assert_compiles(halves, PACKED.sample(5, 32, device=device))


def every_op(x, residual, weight, poly_weight, poly_bias, cos, sin):
    normed, summed = fusedops.add_rms_norm(x, residual, weight)
    q = fusedops.rms_norm(normed, None).unflatten(-1, (4, 16)).transpose(1, 2)
    k = fusedops.layer_norm(summed, None, None).unflatten(-1, (4, 16)).transpose(1, 2)
    gated_heads = fusedops.swiglu(*fusedops.rope(q, k, cos, sin))
    return fusedops.poly_norm(fusedops.packed_gated_activation(gated_heads, "gelu"), poly_weight, poly_bias)


def test_inductor(device):
    """Inductor plans buffers and strides itself, and trusts what the kernels' schemas say that they write."""
    # No pool of compiler processes, and no trial builds to probe the CPU: both take longer than this graph does.
    options = {"compile_threads": 1, "cpp.vec_isa_ok": False}
    compiled = torch.compile(every_op, fullgraph=True, dynamic=True, options=options)
    for tokens in (5, 19):
        shapes = {"x": (2, tokens, 64), "residual": (2, tokens, 64), "weight": (64,), "w": (3,), "b": ()}
        inputs = {name: randn(shape, device=device) for name, shape in shapes.items()}
        inputs |= {name: torch.randn(tokens, 16, device=device) for name in ("cos", "sin")}
        grads = [torch.randn(2, 4, tokens, 8, device=device)]
        assert_same_results(run(compiled, inputs, grads), run(every_op, inputs, grads))
