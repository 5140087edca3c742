"""poly_norm and the PolyNorm module. test_norms.py has what all the norms share."""

import pytest
import torch

import fusedops
from tests.support.accuracy import assert_allclose, assert_results_accurate, assert_same_results, run
from tests.support.draws import Draw
from tests.support.ops import POLY_NORM, check, flat_results, randn, random_grads

TOLERANCES = {torch.float32: (1e-4, 1e-6), torch.bfloat16: (2e-1, 2e-2)}
each_published_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=["fp32", "bf16"])


@pytest.fixture
def deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


def assert_within_tolerance(ours, eager, exact, dtype):
    # The plain formula's own weight gradient is too noisy to be the reference.
    assert_allclose(ours, {**eager, "dweight": exact["dweight"].to(dtype)}, *TOLERANCES[dtype])


@each_published_dtype
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("shape", [(2, 128, 512), (8, 64, 1024), (5, 123, 123)], ids=str)
def test_reference_cases(device, dtype, shape):
    module = fusedops.nn.PolyNorm(eps=1e-6).to(device, dtype)
    inputs = {"x": randn(shape, dtype, device), "weight": module.weight, "bias": module.bias}
    grads = random_grads(POLY_NORM, inputs)
    ours = flat_results(module(inputs["x"]), inputs, grads)
    assert_within_tolerance(ours, *assert_results_accurate(POLY_NORM, ours, inputs, grads), dtype)


@each_published_dtype
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("shape", [(2, 2, 8), (9, 7, 41)], ids=str)
def test_reference_cases_as_a_function(device, dtype, shape):
    weight, bias = (torch.tensor(v, dtype=dtype, device=device, requires_grad=True) for v in ([0.3, 0.4, 0.3], 0.1))
    inputs = {"x": randn(shape, dtype, device), "weight": weight, "bias": bias}
    grads = random_grads(POLY_NORM, inputs)
    checked = check(POLY_NORM, inputs, grads)
    assert_within_tolerance(*checked, dtype)
    assert_same_results(run(fusedops.autograd.PolyNormFunction.apply, inputs, grads), checked.ours)


@each_published_dtype
@pytest.mark.parametrize("shape", [(4, 256, 1024), (32, 512), (8, 16, 512), (4, 8, 16, 512)], ids=str)
def test_shape_and_dtype_are_kept(device, dtype, shape):
    module = fusedops.nn.PolyNorm().to(device)
    inputs = {"x": randn(shape, dtype, device), "weight": module.weight, "bias": module.bias}
    y = module(inputs["x"])
    assert (y.shape, y.dtype) == (shape, dtype)
    grads = [torch.randn_like(y)]
    assert_results_accurate(POLY_NORM, flat_results(y, inputs, grads), inputs, grads)


def test_module_starts_from_thirds_and_one():
    assert_same_results(fusedops.nn.PolyNorm().state_dict(), {"weight": torch.ones(3) / 3, "bias": torch.tensor(1.0)})


@pytest.mark.parametrize("seed", range(700, 754))
def test_any_shape_and_layout(kernel_device, seed):
    draw = Draw(seed, kernel_device)
    inputs = {"x": draw.tensor(draw.shape()), "weight": draw.parameter((3,))}
    draw.check(POLY_NORM, {**inputs, "bias": draw.parameter(draw.choice(((), (1,))))}, eps=draw.choice((1e-6, 0.1)))
