"""BatchedLinear against separate Linears, at Transformer Engine's reference size on the GPU and scaled down on CPU."""

import pytest
import torch
from torch.nn import Parameter

from fusedops import fp8, nn
from tests.support.accuracy import assert_allclose
from tests.support.fp8_reference import RECIPES, Reference, assert_expected, matrices_of

SIZES = {"cuda": (2048, 768), "cpu": (128, 128)}  # positions, hidden


def _attach_main_grad(weight):
    weight.main_grad = torch.rand_like(weight, dtype=torch.float32)


def _separate_linears(batched, **options):
    linears = []
    for weight in batched.parameters():
        for start in range(0, len(weight), batched.out_features):
            linear = nn.Linear(batched.in_features, batched.out_features, **options)
            linear.weight = Parameter(weight[start : start + batched.out_features].clone())
            linears.append(linear.eval())
    return linears


def _check(device, dtype, gemms, batch, enabled, recipe, fp8_parameters, fused):
    positions, hidden = SIZES[device]
    options = {"bias": False, "params_dtype": dtype, "device": device, "fuse_wgrad_accumulation": fused}
    with fp8.fp8_model_init(enabled and fp8_parameters, recipe):
        batched = nn.BatchedLinear(gemms, hidden, 4 * hidden, **options).eval()
        linears = _separate_linears(batched, **options)
    weights = list(batched.parameters())
    if fused:
        for weight in [*weights, *(linear.weight for linear in linears)]:
            _attach_main_grad(weight)
        before = torch.cat([weight.main_grad for weight in weights])
    x = torch.randn(positions, batch, hidden, dtype=dtype, device=device, requires_grad=True)
    separate_x = x.detach().requires_grad_()
    splits = [positions * batch // gemms] * gemms

    with fp8.fp8_autocast(enabled, recipe):
        y = batched(x, splits)
        parts = separate_x.flatten(0, 1).split(splits)
        separate_y = torch.cat([linear(part) for linear, part in zip(linears, parts, strict=True)]).view_as(y)
    y.sum().backward()
    separate_y.sum().backward()

    assert y.shape == (positions, batch, 4 * hidden)
    assert_allclose({"y": y, "dx": x.grad}, {"y": separate_y, "dx": separate_x.grad}, 6e-3, 6e-3)
    reference = Reference(recipe if enabled else None)
    expected = reference.step(x, matrices_of(weights, gemms), None, splits, torch.ones_like(y))
    assert_expected(y, expected["y"], "y")
    assert_expected(x.grad, expected["dx"], "dx")
    dweight = torch.cat([weight.main_grad if fused else weight.grad for weight in weights])
    assert_expected(dweight, expected["dweight"].plus(before) if fused else expected["dweight"], "dweight")


@pytest.mark.parametrize("fused", [False, True], ids=["grad", "main_grad"])
@pytest.mark.parametrize("fp8_parameters", [False, True], ids=["wide_parameters", "fp8_parameters"])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("enabled", [False, True], ids=["off", "on"])
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("gemms", [4, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_batched_linear(device, dtype, gemms, batch, enabled, recipe, fp8_parameters, fused):
    _check(device, dtype, gemms, batch, enabled, RECIPES[recipe], fp8_parameters, fused)


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_two_gemms(device, recipe):
    _check(device, torch.float32, 2, 2, recipe is not None, RECIPES.get(recipe), False, False)
