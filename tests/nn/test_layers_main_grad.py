"""`fuse_wgrad_accumulation`."""

from functools import partial

import pytest
import torch

from fusedops import fp8, nn
from tests.support.accuracy import assert_same_bits, assert_same_results
from tests.support.fp8_reference import RECIPES
from tests.support.layers import (
    SPLITS,
    assert_main_grads,
    build,
    each_kind,
    forward,
    named,
    sample,
    step,
)
from tests.support.ops import each_dtype

fused = partial(build, fuse_wgrad_accumulation=True)


@each_kind
@each_dtype
@pytest.mark.parametrize(("inputs", "outputs"), [(17, 5), (136, 264)])
def test_adds_but_overwrites_on_the_first_microbatch(kernel_device, kind, dtype, inputs, outputs):
    layer = fused(kind, inputs, outputs, dtype, kernel_device)
    x, dy = sample(layer)
    results = step(layer, x, dy)
    assert not any(name.startswith("dweight") for name in results)
    assert_main_grads(layer, x, dy, 1, 1)
    for weight in named(layer, "weight").values():
        weight.main_grad.fill_(torch.nan)
    for first in (True, False):
        assert_same_results(step(layer, x, dy, is_first_microbatch=first), results)
    assert_main_grads(layer, x, dy, 0, 2)


each_recipe = pytest.mark.parametrize("recipe", [None, *RECIPES])


def step_of_ones(layer, recipe, run=None):
    """Returns each weight's gradient, which is its GEMMs' numbers of rows."""
    x, dy = (torch.ones_like(each) for each in sample(layer))
    step(run or layer, x, dy, context=partial(fp8.fp8_autocast, recipe is not None, RECIPES.get(recipe)))
    rows = torch.tensor([sum(SPLITS)] if isinstance(layer, nn.Linear) else SPLITS, device=x.device).float()
    return rows.repeat_interleave(layer.out_features)[:, None].chunk(len(named(layer, "weight")))


def assert_holds(main_grad, expected):
    torch.testing.assert_close(main_grad, expected.to(main_grad.dtype).expand_as(main_grad))


@each_kind
@each_recipe
@each_dtype
@pytest.mark.parametrize("overwriting", [(), (0,), range(6)], ids=["none", "first", "all"])
def test_overwrite_main_grad_and_16_bit_buffers(device, kind, recipe, dtype, overwriting):
    layer = fused(kind, 128, 128, device=device)
    weights = list(named(layer, "weight").values())
    for index, weight in enumerate(weights):
        weight.main_grad = torch.full_like(weight, 100, dtype=dtype)
        weight.overwrite_main_grad = index in overwriting
    for weight, gradient in zip(weights, step_of_ones(layer, recipe), strict=True):
        assert_holds(weight.main_grad, gradient + (0 if weight.overwrite_main_grad else 100))
        assert weight.grad is None


@each_kind
@each_recipe
def test_get_main_grad_is_asked_in_each_backward(device, kind, recipe):
    layer, buffers = fused(kind, device=device), []

    def allocate(weight):
        assert not torch.is_grad_enabled()
        buffers.append(torch.full_like(weight, 100, dtype=torch.float32))
        return buffers[-1]

    weights = list(named(layer, "weight").values())
    for weight in weights:
        del weight.main_grad
        weight.__fsdp_param__, weight.grad_added_to_main_grad = True, False
        weight.get_main_grad = partial(allocate, weight)
    for _ in range(2):
        buffers.clear()
        for weight, gradient, buffer in zip(weights, step_of_ones(layer, recipe), buffers, strict=True):
            assert weight.main_grad is buffer and weight.grad_added_to_main_grad
            assert_holds(buffer, gradient + 100)


@pytest.mark.parametrize("recipe", [None, "delayed"])
@pytest.mark.parametrize("lazy", [False, True])
def test_the_conventions_hold_when_compiled(recipe, lazy):
    torch.compiler.reset()
    layer = fused("linear")
    buffer = layer.weight.main_grad = torch.full_like(layer.weight, 100)
    layer.weight.overwrite_main_grad = True
    if lazy:
        layer.weight.main_grad, layer.weight.get_main_grad = None, lambda: buffer
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=not lazy)
    assert_holds(buffer, *step_of_ones(layer, recipe, compiled))


@pytest.mark.parametrize("gap", [0, 1, 64])
def test_views_of_one_buffer_in_reverse_order(kernel_device, gap):
    layer = fused("batched", device=kernel_device)
    weights = list(named(layer, "weight").values())
    buffer = torch.ones(len(weights), weights[0].numel() + gap, device=kernel_device)
    for weight, row in zip(reversed(weights), buffer, strict=True):
        weight.main_grad = row[gap:].view_as(weight)
    x, dy = sample(layer)
    step(layer, x, dy)
    assert_main_grads(layer, x, dy, 1, 1)
    assert (buffer[:, :gap] == 1).all()


@each_kind
def test_under_autocast(device, kind):
    layer = fused(kind, device=device).float()
    x, dy = (each.bfloat16() for each in sample(layer))
    step(layer, x.float(), dy, context=partial(torch.autocast, device, torch.bfloat16))
    assert_main_grads(layer, x, dy, 1, 1)


def test_frozen_weights_need_no_main_grad_and_get_nothing(device):
    layer = fused("grouped", device=device)
    layer.weight0.requires_grad = layer.weight3.requires_grad = False
    del layer.weight0.main_grad
    x, dy = sample(layer)
    step(layer, x, dy)
    assert_main_grads(layer, x, dy, 1, 1)
    assert (layer.weight3.main_grad == 1).all()


@each_kind
@pytest.mark.parametrize("zero_out", [False, True])
def test_megatron_s_hook_runs_and_finds_the_flag(device, kind, zero_out):
    layer, seen = fused(kind, device=device), []

    def hook(weight):
        seen.append(weight.grad_added_to_main_grad)
        if not weight.grad_added_to_main_grad or weight.zero_out_wgrad:
            weight.main_grad.add_(weight.grad)
        weight.grad = None

    x, dy = sample(layer)
    weights = named(layer, "weight").values()
    y = forward(layer, x)
    for weight in weights:
        weight.grad_added_to_main_grad, weight.zero_out_wgrad = False, zero_out
        weight.register_post_accumulate_grad_hook(hook)
    y.backward(dy)
    assert seen == [True] * len(weights)
    assert_main_grads(layer, x, dy, 1, 1)


@each_kind
def test_saved_tensor_hooks_do_not_lose_it(device, kind):
    layer = fused(kind, device=device)
    x, dy = sample(layer)
    step(layer, x, dy, context=partial(torch.autograd.graph.saved_tensors_hooks, torch.clone, torch.clone))
    assert_main_grads(layer, x, dy, 1, 1)


@each_kind
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda main_grad: None, "has no main_grad"),
        (torch.Tensor.double, "main_grad has dtype torch.float64"),
        (lambda main_grad: main_grad[1:], r"main_grad is \[\d+, 64\]"),
        (lambda main_grad: main_grad.to("meta"), "on meta but must be"),
    ],
)
def test_a_bad_main_grad_is_refused_in_forward_unless_there_is_no_backward(kind, spoil, message):
    layer = fused(kind)
    x, weight = sample(layer)[0], list(named(layer, "weight").values())[-1]
    expected = forward(layer, x)
    weight.main_grad = spoil(weight.main_grad)
    with pytest.raises((ValueError, TypeError), match=message):
        forward(layer, x)
    with torch.no_grad():
        assert_same_bits(forward(layer, x), expected)


def test_tied_weights_are_refused():
    layer = nn.GroupedLinear(2, 8, 8, fuse_wgrad_accumulation=True)
    layer.weight1 = layer.weight0
    layer.weight0.main_grad = torch.zeros(8, 8)
    with pytest.raises(ValueError, match="weights 0 and 1 have the same main_grad"):
        layer(torch.ones(4, 8), [1, 3])
