"""fp8_linear against quantise-then-multiply, and the work that it leaves out."""

import itertools

import pytest
import torch
from torch.nn import Parameter

from fusedops import fp8, nn
from fusedops.fp8 import DelayedScaling, Float8CurrentScaling, Format, MXFP8BlockScaling
from tests.support.accuracy import assert_same_bits
from tests.support.fp8_reference import RECIPES, Reference, assert_expected, each_recipe, matrices_of
from tests.support.memory import arguments_of, guarded_allocations, recorded_launches

GEMMS = 4
SPLITS = [[130, 0, 33, 257], [1, 300, 0, 119], [105, 105, 105, 105], [0, 0, 420, 0]]
MAGNITUDES = [3.0, 0.1, 0.5, 20.0]  # Falling, so that the history counts, and rising, so that delayed casts saturate.
OPTIONS = {
    **RECIPES,
    "short_history": DelayedScaling(amax_history_len=2, margin=2),
    "most_recent": DelayedScaling(amax_compute_algo="most_recent", fp8_format=Format.E4M3),
    "current_e4m3": Float8CurrentScaling(fp8_format=Format.E4M3),
    "mxfp8_hybrid": MXFP8BlockScaling(fp8_format=Format.HYBRID),
}


def _weights(layout, values):
    if layout == "transposed":
        return [Parameter(values.mT.contiguous().mT)]
    parts = {"stacked": [values], "list": values, "batched": values.view(2, -1, values.shape[-1])}[layout]
    return [Parameter(part.clone()) for part in parts]


def _check_training(device, recipe, dtype=torch.bfloat16, layout="list", fused=False, size=(272, 144), autocast=None):
    def draw(*shape, dtype=dtype):
        return torch.randn(shape, dtype=dtype, device=device)

    inputs, outputs = size
    weights = _weights(layout, draw(GEMMS, outputs, inputs) * 0.05)
    biases = [Parameter(draw(GEMMS // len(weights) * outputs)) for _ in weights]
    for weight in weights:
        weight.main_grad = torch.randn_like(weight, dtype=torch.float32)
    scaling, reference = fp8.Scaling(GEMMS), Reference(recipe)

    for splits, magnitude in zip(SPLITS, MAGNITUDES, strict=True):
        x = (draw(2, 210, inputs) * magnitude).requires_grad_()
        dy = draw(2, 210, outputs, dtype=autocast or dtype) * (magnitude / 8)
        offsets = torch.tensor(splits, device=device).cumsum(0)
        before = torch.cat([weight.main_grad for weight in weights]).reshape(-1, inputs)
        with guarded_allocations():
            with fp8.fp8_autocast(fp8_recipe=recipe), torch.autocast(device, autocast, autocast is not None):
                y = fp8.fp8_linear(x, weights, biases, offsets, scaling.begin(x), main_grads=fused)
            y.backward(dy)

        assert y.dtype == dy.dtype
        expected = reference.step(x, matrices_of(weights, GEMMS), torch.cat(biases).to(y.dtype), splits, dy)
        dweight = torch.cat([weight.main_grad if fused else weight.grad for weight in weights])
        assert_expected(y, expected["y"], "y")
        assert_expected(x.grad.to(y.dtype), expected["dx"], "dx")
        assert_expected(dweight, expected["dweight"].plus(before) if fused else expected["dweight"], "dweight")
        assert_expected(torch.cat([bias.grad for bias in biases]).to(y.dtype), expected["dbias"], "dbias")
        if recipe.delayed():
            assert_same_bits(scaling.state_dict()["scales"].cpu(), reference.scale_table(GEMMS), name="scales")
        assert not fused or all(weight.grad is None for weight in weights)
        for parameter in (*weights, *biases):
            parameter.data.mul_(1.5)  # As fused AdamW, this leaves `_version` alone.
            parameter.grad = None


@pytest.mark.parametrize("recipe", OPTIONS.values(), ids=OPTIONS)
def test_options(kernel_device, recipe):
    _check_training(kernel_device, recipe)


@each_recipe
@pytest.mark.parametrize("fused", [False, True], ids=["grad", "main_grad"])
@pytest.mark.parametrize("layout", ["batched", "stacked", "transposed"])
def test_layouts(device, recipe, layout, fused):
    _check_training(device, recipe, layout=layout, fused=fused)


@each_recipe
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("size", [(272, 144), (37, 21)], ids=str)
def test_dtypes_and_sizes(device, recipe, dtype, size):
    _check_training(device, recipe, dtype, size=size)


@each_recipe
def test_fp32_under_autocast(device, recipe):
    _check_training(device, recipe, torch.float32, autocast=torch.bfloat16)


@each_recipe
def test_unaligned_ones(kernel_device, recipe):
    layer = nn.Linear(17, 5, bias=False, params_dtype=torch.bfloat16, device=kernel_device)
    torch.nn.init.ones_(layer.weight)
    x = torch.ones(3, 17, dtype=torch.bfloat16, device=kernel_device, requires_grad=True)
    with fp8.fp8_autocast(fp8_recipe=recipe):
        y = layer(x)
    y.sum().backward()
    assert (y == 17).all() and (x.grad == 5).all() and (layer.weight.grad == 3).all()


@each_recipe
@pytest.mark.parametrize("splits", [[2, 0, 1], [0, 0, 0]], ids=str)
def test_idle_gemms(kernel_device, recipe, splits):
    layer = nn.GroupedLinear(3, 16, 16, params_dtype=torch.bfloat16, device=kernel_device)
    x = torch.ones(sum(splits), 16, dtype=torch.bfloat16, device=kernel_device, requires_grad=True)
    with guarded_allocations(), fp8.fp8_autocast(fp8_recipe=recipe):
        y = layer(x, splits)
        y.sum().backward()
    assert y.shape == x.grad.shape == x.shape
    for name, parameter in layer.named_parameters():
        assert (parameter.grad == splits[int(name[-1])]).all(), name


@each_recipe
@pytest.mark.parametrize("fp8_recipe", RECIPES.values(), ids=RECIPES)
def test_fp8_parameters_under_any_recipe(device, recipe, fp8_recipe):
    with fp8.fp8_model_init(recipe=fp8_recipe):
        layer = nn.BatchedLinear(GEMMS, 64, 48, bias=False, device=device)
    weights = list(layer.parameters())
    x, dy = torch.randn(420, 64, device=device, requires_grad=True), torch.randn(420, 48, device=device)
    with fp8.fp8_autocast(fp8_recipe=recipe):
        y = layer(x, SPLITS[0])
    y.backward(dy)
    matrices = matrices_of([weight.dequantize() for weight in weights] if recipe.mxfp8() else weights, GEMMS)
    expected = Reference(recipe).step(x, matrices, None, SPLITS[0], dy)
    for name, ours in {"y": y, "dx": x.grad, "dweight": torch.cat([weight.grad for weight in weights])}.items():
        assert_expected(ours, expected[name], name)


@each_recipe
def test_weights_are_reused_only_when_told(device, recipe):
    layer, x = nn.Linear(32, 16, bias=False, device=device), torch.ones(4, 32, device=device)

    def seen(value, first):
        layer.weight.data.fill_(value)
        with fp8.fp8_autocast(fp8_recipe=recipe):
            return round(layer(x, first)[0, 0].item() / 32)

    steps = [(64, False), (32, False), (16, True), (8, False), (4, None), (2, None), (1, False)]
    assert [seen(*step) for step in steps] == [64, 64, 16, 16, 4, 2, 1]


@each_recipe
def test_the_first_microbatch_overwrites_main_grad(device, recipe):
    layer = nn.Linear(32, 16, bias=False, device=device, fuse_wgrad_accumulation=True)
    layer.weight.main_grad = torch.full((16, 32), torch.nan, device=device)
    layer.weight.grad_added_to_main_grad = False
    for first, total in [(True, 4), (False, 8), (None, 12), (True, 4)]:
        with fp8.fp8_autocast(fp8_recipe=recipe):
            y = layer(torch.ones(4, 32, device=device), first)
        y.sum().backward()
        torch.testing.assert_close(layer.weight.main_grad, torch.full_like(layer.weight, total))
    assert layer.weight.grad_added_to_main_grad
    del layer.weight.main_grad
    with fp8.fp8_autocast(fp8_recipe=recipe), pytest.raises(ValueError, match="has no main_grad"):
        layer(torch.ones(4, 32, device=device))


@each_recipe
@pytest.mark.parametrize("grad_enabled", [False, True])
@pytest.mark.parametrize(("dx", "dweight", "dbias"), list(itertools.product([False, True], repeat=3)))
def test_frozen_inputs_cost_nothing(recipe, grad_enabled, dx, dweight, dbias):
    layer, x = nn.Linear(32, 16), torch.randn(5, 32, requires_grad=dx)
    layer.weight.requires_grad_(dweight)
    layer.bias.requires_grad_(dbias)
    dx, dweight, dbias = (grad_enabled and each for each in (dx, dweight, dbias))
    with recorded_launches() as launches, fp8.fp8_autocast(fp8_recipe=recipe), torch.set_grad_enabled(grad_enabled):
        if (y := layer(x)).requires_grad:
            y.sum().backward()

    assert [each.grad is not None for each in (x, layer.weight, layer.bias)] == [dx, dweight, dbias]
    layouts, products = [], 0
    for kernel, arguments in launches:
        given = arguments_of((kernel, arguments))
        if "cast" in kernel or "round" in kernel:
            names = ("along_rows", "along_columns") if recipe.mxfp8() else ("codes", "transposed")
            layouts.append(tuple(given[name] is not None for name in names))
        products += kernel.endswith(("gemm", "gradient"))
    assert layouts == [(True, dweight), (True, dx)] + [(dx, dweight)] * (dx or dweight)
    assert products == 1 + dx + dweight + dbias


@each_recipe
def test_a_second_derivative_is_refused(recipe):
    layer, x = nn.Linear(32, 16), torch.randn(5, 32, requires_grad=True)
    with fp8.fp8_autocast(fp8_recipe=recipe):
        y = layer(x)
    (dx,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(y.sum() + dx.square().sum(), layer.weight)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(3, 17)}, ValueError, r"x has shape \[3, 17\] but the weights have 18 inputs"),
        ({"x": torch.ones(3, 18).half()}, TypeError, "a weight has dtype torch.float32 but x has torch.float16"),
        ({"weights": [torch.ones(8, 18)] * 3}, ValueError, "length divides the 2 GEMMs"),
        ({"weights": [torch.ones(7, 18)]}, ValueError, r"\[7, 18\] but must be \[2 \* outputs, inputs\]"),
        ({"weights": [torch.ones(8, 18), torch.ones(9, 18)]}, ValueError, r"\[9, 18\] but must be \[8, 18\]"),
        ({"biases": [torch.ones(8)]}, ValueError, "1 biases for 2 weights"),
        ({"biases": [torch.ones(9)] * 2}, ValueError, r"a bias has shape \[9\] but must be \[8\]"),
        ({"offsets": None}, ValueError, "2 GEMMs need offsets"),
        ({"offsets": torch.tensor([3])}, ValueError, r"offsets has shape \[1\] but must be \[2\]"),
    ],
)
def test_bad_input_is_refused_before_any_launch(changes, error, message):
    x, weights = torch.ones(3, 18), [torch.ones(8, 18)] * 2
    arguments = {"x": x, "weights": weights, "biases": None, "offsets": torch.tensor([1, 3])} | changes
    with recorded_launches() as launches, pytest.raises(error, match=message):
        fp8.fp8_linear(**arguments, call=fp8.Scaling(2).begin(arguments["x"], DelayedScaling()))
    assert not launches


@each_recipe
def test_a_first_microbatch_without_fp8_outdates_the_kept_weights(device, recipe):
    layer, x = nn.Linear(32, 16, bias=False, device=device), torch.ones(4, 32, device=device)
    with torch.no_grad(), fp8.fp8_autocast(fp8_recipe=recipe):
        assert layer(x, is_first_microbatch=True).any()
        layer.weight.zero_()
        with fp8.fp8_autocast(enabled=False):
            layer(x, is_first_microbatch=True)
        assert not layer(x, is_first_microbatch=False).any()


@pytest.mark.parametrize("recipe", [DelayedScaling(), Float8CurrentScaling()], ids=["delayed", "current"])
@pytest.mark.parametrize("inputs", [32, 41])
def test_a_late_input_gradient_uses_the_kept_weights(device, recipe, inputs):
    def input_gradient(first_needs_one):
        torch.manual_seed(0)
        layer = nn.BatchedLinear(4, inputs, 24, device=device)
        x, splits = torch.ones(10, inputs, device=device, requires_grad=True), [3, 1, 4, 2]
        with fp8.fp8_autocast(fp8_recipe=recipe):
            layer(x if first_needs_one else x.detach(), splits, is_first_microbatch=True)
            layer.weight0.detach()[0, 0] = 1
            layer(x, splits, is_first_microbatch=False).sum().backward()
        return x.grad

    assert_same_bits(input_gradient(False), input_gradient(True))
