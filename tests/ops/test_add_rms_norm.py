"""add_rms_norm: a residual sum and its RMSNorm. test_norms.py has what all the norms share."""

import pytest
import torch

import fusedops
from tests.support.accuracy import assert_same_bits, assert_same_results, run
from tests.support.draws import Draw
from tests.support.ops import ADD_RMS_NORM, DTYPES, check, each_dtype, each_size, randn, random_grads


@pytest.mark.parametrize("seed", range(500, 554))
def test_any_shape_and_layout(kernel_device, seed):
    draw = Draw(seed, kernel_device)
    shape = draw.shape()
    inputs = {
        "x": draw.tensor(shape),
        "residual": draw.tensor(shape, draw.other_dtype()),
        "weight": draw.parameter(shape[-1:], optional=True),
    }
    offset = draw.choice((0.0, 1.0)) if inputs["weight"] is not None else 0.0
    draw.check(ADD_RMS_NORM, inputs, eps=draw.choice((1e-6, 0.1)), offset=offset, weight_in_fp32=draw.chance(0.4))


@each_dtype
@each_size
def test_sum_has_eager_s_bits_for_every_dtype_of_residual(kernel_device, dtype, size):
    for residual_dtype in DTYPES:
        inputs = ADD_RMS_NORM.sample(*size, dtype, kernel_device)
        inputs["residual"] = randn(size, residual_dtype, kernel_device)
        ours, eager, _ = check(ADD_RMS_NORM, inputs)
        assert_same_bits(ours["out1"], eager["out1"])


@each_size
def test_normalises_the_rounded_sum(kernel_device, size):
    ours, eager, _ = check(ADD_RMS_NORM, ADD_RMS_NORM.sample(*size, torch.bfloat16, kernel_device))
    assert (ours["out0"] != eager["out0"]).float().mean() < 0.01


@each_size
@pytest.mark.parametrize("used", [0, 1], ids=["normed", "sum"])
def test_only_one_output_reaches_the_loss(kernel_device, size, used):
    inputs = ADD_RMS_NORM.sample(*size, torch.bfloat16, kernel_device)
    grads = random_grads(ADD_RMS_NORM, inputs)
    check(ADD_RMS_NORM, inputs, [grad if index == used else None for index, grad in enumerate(grads)])


def test_gradients_of_x_and_residual_accumulate_apart(device):
    """One buffer may serve as both gradients, and must not end up as both `.grad`s."""
    inputs = ADD_RMS_NORM.sample(7, 16, device=device)
    grads = random_grads(ADD_RMS_NORM, inputs)
    once = run(fusedops.add_rms_norm, inputs, grads)
    for _ in range(2):
        torch.autograd.backward(fusedops.add_rms_norm(*inputs.values()), grads)
    for name, tensor in inputs.items():
        assert_same_bits(tensor.grad, 2 * once[f"d{name}"], name=name)


def test_function_agrees_with_its_apply(device):
    inputs = ADD_RMS_NORM.sample(7, 41, device=device)
    grads = random_grads(ADD_RMS_NORM, inputs)
    applied = run(fusedops.autograd.AddRMSNormFunction.apply, inputs, grads)
    assert_same_results(applied, run(fusedops.add_rms_norm, inputs, grads))
