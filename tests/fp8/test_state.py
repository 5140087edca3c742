"""Scales: how they are saved, moved and protected, and how they fare in CUDA graphs."""

import copy
import math
import pickle
from pathlib import Path

import pytest
import torch

from fusedops import fp8, nn
from fusedops.fp8 import DelayedScaling, Format
from tests.support.accuracy import assert_same_bits, assert_same_results
from tests.support.fp8_parameters import reloaded
from tests.support.fp8_reference import RECIPES, each_recipe
from tests.support.fp8_training import NOT_REENTRANT, REENTRANT, SPLITS, WIDTH, Model, batch, call_directly, train

# nn.Linear(4, 2) of weights 0.5 after two steps of STORED_RECIPE: inputs of 4 then 2, gradients of 8 then 16.
STORED = Path(__file__).parents[1] / "data" / "fp8_state_v1.pt"
STORED_RECIPE = DelayedScaling(margin=1, amax_history_len=3)
WRAPS = {"plain": call_directly, "reentrant": REENTRANT, "not_reentrant": NOT_REENTRANT}


def _trained(device="cpu"):
    model = Model(device)
    train(model, DelayedScaling(), range(2))
    return model


@each_recipe
@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_resuming_gives_the_same_bits(device, recipe, wrap):
    unbroken, resumed = Model(device), Model(device)
    train(unbroken, recipe, range(3), wrap)
    resumed.load_state_dict(reloaded(unbroken.state_dict(), map_location="cpu"))
    assert_same_results(train(resumed, recipe, range(3, 6), wrap), train(unbroken, recipe, range(3, 6)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_go_their_own_way(device, duplicate):
    model = _trained(device)
    assert_same_results(train(duplicate(model), None, range(2, 4)), train(model, None, range(2, 4)))


def test_the_state_follows_the_input_and_stays_fp32(device):
    model = _trained()
    before = model.state_dict()["first.fp8.amax_history"]
    model.to(device, torch.bfloat16)
    with fp8.fp8_autocast():
        model(batch(0, device).bfloat16())
    after = model.state_dict()["first.fp8.amax_history"]
    assert after.device.type == device
    assert_same_bits(after[0, :, :-1].cpu(), before[0, :, 1:])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_scales_move_in_evaluation(device, mode):
    layer = nn.GroupedLinear(3, 16, 16, device=device).eval()
    x = torch.tensor([2.0, -8.0], device=device)[:, None].expand(2, 16)
    with mode(), fp8.fp8_autocast():
        layer(x, [1, 0, 1], True)
    assert layer.state_dict()["fp8.scales"][[0, 2]].tolist() == [[224, 1, 56], [1, 1, 1]]
    layer.load_state_dict(layer.state_dict())
    with mode(), fp8.fp8_autocast():
        layer(x, [1, 0, 1], True)
    with fp8.fp8_autocast():
        layer(x.clone().requires_grad_(), [1, 0, 1], False).sum().backward()


def test_a_saved_tensor_keeps_its_scale(device):
    def gradients(model, disturb):
        x = batch(0, device)
        with fp8.fp8_autocast():
            y = model(x)
            if disturb:
                model(x * 100)
        return dict(enumerate(torch.autograd.grad(y.sum(), [x, *model.parameters()])))

    model = _trained(device)
    assert_same_results(gradients(copy.deepcopy(model), True), gradients(model, False))


def test_the_stored_first_version_loads():
    layer = nn.Linear(4, 2)
    layer.load_state_dict(torch.load(STORED, weights_only=True))
    assert_same_results(layer.state_dict(), torch.load(STORED, weights_only=True))
    with fp8.fp8_autocast(fp8_recipe=STORED_RECIPE):
        layer(torch.ones(1, 4)).sum().backward()
    state = layer.state_dict()
    assert state["fp8.amax_history"].squeeze(1).tolist() == [[4, 2, 1], [0.5, 0.5, 0.5], [8, 16, 1]]
    assert state["fp8.scales"].squeeze(1).tolist() == [56, 448, 1792]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("version", torch.tensor(2), "format version 2, but this fusedops reads only version 1"),
        ("version", None, "format version None"),
        ("scales", None, "must hold the tensors"),
        ("scales", torch.ones(3, 2), r"scales of shape \[3, 2\]"),
        ("scales", torch.ones(3, 1).bfloat16(), "must be torch.float32"),
        ("recipe", torch.tensor([0, 7, 0]), r"the recipe \[0, 7, 0\]"),
    ],
)
def test_a_state_that_cannot_be_read_is_refused(key, value, message):
    state = torch.load(STORED, weights_only=True) | {f"fp8.{key}": value}
    with pytest.raises(RuntimeError, match=message):
        nn.Linear(4, 2).load_state_dict({name: each for name, each in state.items() if each is not None})


@pytest.mark.parametrize(
    "recipe",
    [*RECIPES.values(), DelayedScaling(margin=1, amax_history_len=3, fp8_format=Format.E4M3)],
    ids=[*RECIPES, "format"],
)
def test_another_recipe_than_the_saved_one_is_refused(recipe):
    layer = nn.Linear(4, 2)
    layer.load_state_dict(torch.load(STORED, weights_only=True))
    with fp8.fp8_autocast(fp8_recipe=recipe):
        with pytest.raises(ValueError, match=r"scales were made by DelayedScaling\(margin=1"):
            layer(torch.ones(1, 4))
        layer.scaling.reset()
        layer(torch.ones(1, 4))


def test_checkpoints_without_scales():
    model = _trained()
    model.load_state_dict({"first.bias": model.first.bias}, strict=False)
    assert model.first.scaling.state_dict()
    model.load_state_dict({"first.weight": model.first.weight, "first.bias": model.first.bias}, strict=False)
    assert not model.first.scaling.state_dict() and model.second.scaling.state_dict()
    torch.nn.Linear(WIDTH, WIDTH).load_state_dict(model.first.state_dict())


@each_recipe
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("place", ["x", "weight", "dy"])
def test_a_bad_step_is_seen_and_then_forgotten(device, recipe, value, place):
    def step(layer, spoiled=None):
        tensors = {"x": batch(0, device), "weight": layer.weight0, "dy": batch(1, device).detach()}
        if spoiled:
            entry = tensors[spoiled].data[3, 5]
            before = entry.clone()
            entry.fill_(value)
        with fp8.fp8_autocast(fp8_recipe=recipe):
            y = layer(tensors["x"], SPLITS)
        dx, dweight = torch.autograd.grad(y, [tensors["x"], layer.weight0], tensors["dy"])
        if spoiled:
            entry.copy_(before)
        return {"y": y, "dx": dx, "dweight": dweight}

    layer = nn.GroupedLinear(len(SPLITS), WIDTH, WIDTH, device=device)
    step(layer)
    expected = step(layer)
    finite = [name for name, result in step(layer, place).items() if result.isfinite().all()]
    assert finite == [{"x": "dx", "weight": "dweight", "dy": "y"}[place]]
    assert all(each.isfinite().all() for each in layer.state_dict().values())
    assert_same_results(step(layer), expected)


@each_recipe
def test_a_loss_scaler_skips_a_step_that_overflows(device, recipe):
    layer, scaler = nn.Linear(WIDTH, WIDTH, bias=False, device=device), torch.amp.GradScaler(device, 2.0**16)
    optimizer, skipped = torch.optim.SGD(layer.parameters(), 1e-3), []
    for step in range(2):
        before = layer.weight.clone()
        with fp8.fp8_autocast(fp8_recipe=recipe), torch.autocast(device, torch.float16):
            loss = layer(batch(step, device) * 1e-2).float().sum()
        scaler.scale(loss * 8.0**-step).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        skipped.append(torch.equal(layer.weight, before))
    assert skipped == [True, False]


def test_captures_that_would_go_stale_are_refused(monkeypatch):
    fresh, warm, x = nn.Linear(16, 16), nn.Linear(16, 16), torch.ones(2, 16)
    with fp8.fp8_autocast():
        warm(x, True)
        for module in (fp8.call, fp8.scaling):
            monkeypatch.setattr(module, "is_capturing", lambda tensor: True)
        with pytest.raises(RuntimeError, match="run the layer once before capturing"):
            fresh(x)
        with pytest.raises(RuntimeError, match="capture the call with is_first_microbatch=True first"):
            warm(x, False)
        warm(x, True)
        warm(x, False)
