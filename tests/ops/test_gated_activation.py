"""gated_activation and its packed form, for every activation."""

import math

import pytest
import torch

import fusedops
from tests.support import references
from tests.support.accuracy import assert_same_results, run
from tests.support.draws import Draw
from tests.support.memory import recorded_allocations
from tests.support.ops import PACKED, check, each_dtype, each_half_dtype, each_size, gated, randn, random_grads

ACTIVATIONS = list(references.ACTIVATIONS)
each_activation = pytest.mark.parametrize("activation", ACTIVATIONS)


def test_every_activation_has_a_reference():
    assert sorted(fusedops.ACTIVATIONS) == sorted(ACTIVATIONS)


@each_activation
@each_dtype
@each_size
@pytest.mark.parametrize("ungated", [False, True], ids=["gated", "ungated"])
def test_accuracy(device, activation, dtype, size, ungated):
    op = gated(activation)
    inputs = op.sample(*size, dtype, device)
    check(op, {**inputs, "up": None} if ungated else inputs)


@pytest.mark.parametrize("seed", range(100, 145))
def test_any_shape_and_layout(kernel_device, seed):
    draw = Draw(seed, kernel_device)
    shape = draw.shape()
    inputs = {"gate": draw.tensor(shape), "up": None if draw.chance(0.25) else draw.tensor(shape)}
    draw.check(gated(draw.choice(ACTIVATIONS)), inputs)


@pytest.mark.parametrize("seed", range(200, 227))
def test_packed_in_any_shape_and_layout(kernel_device, seed):
    draw = Draw(seed, kernel_device)
    *leading, width = draw.shape()
    draw.check(PACKED, {"gate_up": draw.tensor((*leading, 2 * width))}, activation=draw.choice(ACTIVATIONS))


@each_size
def test_packed_allocates_only_the_output_and_one_gradient(device, size):
    inputs = PACKED.sample(*size, device=device)
    with recorded_allocations() as allocated:
        ours = run(PACKED.fused, inputs, random_grads(PACKED, inputs))
    assert [tensor.data_ptr() for tensor in allocated] == [ours["out0"].data_ptr(), ours["dgate_up"].data_ptr()]


@each_activation
def test_functions_agree_with_their_apply(device, activation):
    op = gated(activation)
    inputs, packed = op.sample(7, 41, device=device), PACKED.sample(7, 41, device=device)
    grads = random_grads(op, inputs)
    applied = run(lambda *both: fusedops.autograd.GatedActivationFunction.apply(*both, activation), inputs, grads)
    assert_same_results(applied, run(op.fused, inputs, grads))
    applied = run(lambda both: fusedops.autograd.PackedGatedActivationFunction.apply(both, activation), packed, grads)
    assert_same_results(applied, run(PACKED.fused, packed, grads, activation=activation))


@each_activation
@each_half_dtype
def test_rounds_where_eager_rounds(kernel_device, activation, dtype):
    op = gated(activation)
    ours, eager, _ = check(op, op.sample(64, 512, dtype, kernel_device))
    # A last-bit difference in exp or erf moves a rare value. Rounding in another place moves one in four.
    assert (ours["out0"] != eager["out0"]).float().mean() < 0.01


@each_activation
@each_dtype
def test_extreme_gates(kernel_device, activation, dtype):
    # One magnitude at a time, since the largest values would hide the errors of the rest.
    for scale in (0.0, 1e-20, 1e-3, 8.0, 100.0, 3e3, 1e12, 1e30):
        if scale < torch.finfo(dtype).max:
            gate = (torch.randn(8, 256) * scale).to(kernel_device, dtype).requires_grad_()
            check(gated(activation), {"gate": gate, "up": randn(gate.shape, dtype, kernel_device)})


def test_gelu_s_slope_at_the_largest_gates(kernel_device):
    gate = torch.tensor([-3e38, -1e37, -1e33, -20, 20, 1e33, 1e37, 3e38], device=kernel_device, requires_grad=True)
    fusedops.gated_activation(gate, None, "gelu").backward(torch.ones_like(gate))
    assert gate.grad.tolist() == [0] * 4 + [1] * 4


@each_activation
@each_dtype
@each_size
def test_nan_stays_in_its_element(device, activation, dtype, size):
    op = gated(activation)
    inputs = op.sample(*size, dtype, device)
    inputs["gate"].detach()[1, 2] = inputs["up"].detach()[3, 4] = math.nan
    assert check(op, inputs).ours["out0"].isnan().nonzero().tolist() == [[1, 2], [3, 4]]
