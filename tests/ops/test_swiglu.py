"""swiglu: silu(gate) * up."""

import pytest
import torch
from transformers.activations import ACT2FN

import fusedops
from tests.support.accuracy import assert_same_results, assert_values, run
from tests.support.draws import Draw
from tests.support.memory import recorded_allocations
from tests.support.ops import (
    SWIGLU,
    both_cuda_kernels,
    check,
    each_dtype,
    each_half_dtype,
    each_size,
    randn,
    random_grads,
)


@each_dtype
@pytest.mark.parametrize("shape", [(2, 8, 8), (9, 7, 41)], ids=str)
def test_reference_cases(device, dtype, shape):
    inputs = {name: randn(shape, dtype, device) for name in ("gate", "up")}
    grads = random_grads(SWIGLU, inputs)
    ours = check(SWIGLU, inputs, grads).ours
    assert_same_results(run(fusedops.autograd.SwiGLUFunction.apply, inputs, grads), ours)


@pytest.mark.parametrize("seed", range(27))
def test_any_shape_and_layout(kernel_device, seed):
    draw = Draw(seed, kernel_device)
    shape = draw.shape()
    draw.check(SWIGLU, {"gate": draw.tensor(shape), "up": draw.tensor(shape)})


@pytest.mark.cuda
@both_cuda_kernels
@each_half_dtype
def test_same_bits_as_hugging_face_for_every_finite_gate(kernel_device, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=kernel_device).view(dtype)
    gate = values[values.isfinite()].repeat(16, 1)
    inputs = {"gate": gate.requires_grad_(), "up": torch.randn_like(gate).requires_grad_()}
    grads = [torch.randn_like(gate)]
    theirs = run(lambda gate, up: ACT2FN["silu"](gate) * up, inputs, grads)
    assert_same_results(run(fusedops.swiglu, inputs, grads), theirs)


@pytest.mark.parametrize("shape", [(), (1,), (64, 256)], ids=str)
def test_leaves_what_another_op_saved(device, shape):
    x = torch.zeros(shape, device=device, requires_grad=True)
    e = x.exp()  # exp saves its result for its own backward.
    y = fusedops.swiglu(e, e)
    y.backward(torch.ones_like(y))
    assert_values(y, [0.731059])
    assert_values(x.grad, [1.658729])


@each_size
def test_halves_of_one_tensor_get_halves_of_one_gradient(device, size):
    rows, width = size
    gate, up = randn((rows, 2 * width), device=device).chunk(2, dim=-1)
    with recorded_allocations() as allocated:
        ours = check(SWIGLU, {"gate": gate, "up": up}).ours
    assert [tensor.numel() for tensor in allocated] == [rows * width, 2 * rows * width]
    assert ours["dgate"].stride() == ours["dup"].stride() == (2 * width, 1)
    assert ours["dup"].data_ptr() - ours["dgate"].data_ptr() == width * gate.element_size()


@each_size
def test_halves_in_the_other_order(device, size):
    rows, width = size
    up, gate = randn((rows, 2 * width), device=device).chunk(2, dim=-1)
    check(SWIGLU, {"gate": gate, "up": up})


@each_dtype
def test_infinite_gates_give_eager_s_values(kernel_device, dtype):
    inputs = SWIGLU.sample(4, 64, dtype, kernel_device)
    inputs["gate"].detach()[1, 3:5] = torch.tensor([torch.inf, -torch.inf])
    check(SWIGLU, inputs)
