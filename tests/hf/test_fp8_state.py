"""`fp8.state_dict` and `fp8.load_state_dict`."""

import copy

import pytest
import torch

import fusedops
from fusedops import fp8
from tests.support.accuracy import assert_same_results
from tests.support.fp8_parameters import reloaded

from .models import FP8_MODELS, fp8_model, step

RECIPE = fp8.DelayedScaling(amax_history_len=3)
LAST = "model.layers.1.self_attn.o_proj.weight"


def patched(model_type="llama", device="cpu", recipe=RECIPE, steps=0, **changes):
    model = fp8_model(model_type, device, torch.bfloat16, **changes)
    fusedops.patch(model, fp8=recipe)
    train(model, device, steps)
    return model


def train(model, device, steps):
    results = None
    for _ in range(steps):
        results = step(model, device)
        torch.optim.SGD(model.parameters(), 0.05).step()
    return results


def assert_same_state(ours, expected):
    assert ours["weights"].keys() == expected["weights"].keys()
    for name, entry in expected["weights"].items():
        assert_same_results(ours["weights"][name]["scaling"], entry["scaling"])


@pytest.mark.parametrize("model_type", FP8_MODELS)
def test_resuming_gives_the_bits_of_an_unbroken_run(model_type, device):
    model = patched(model_type, device, steps=2)
    scales = fp8.state_dict(model)
    weights = copy.deepcopy(model.state_dict())
    expected = train(model, device, 2)
    weights, scales = reloaded((weights, scales), map_location="cpu")

    fresh, used, without = (patched(model_type, device, steps=steps) for steps in (0, 1, 0))
    for each in (fresh, used):
        each.load_state_dict(weights)
        fp8.load_state_dict(each, scales)
        assert_same_results(train(each, device, 2), expected)
        assert_same_state(fp8.state_dict(each), fp8.state_dict(model))
    without.load_state_dict(weights)
    assert not torch.equal(train(without, device, 2)["logits"], expected["logits"])


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_patching_again_keeps_the_scales_of_an_equal_recipe(model_type, device):
    model = patched(model_type, device, steps=1)
    unbroken = copy.deepcopy(model)
    report = fusedops.patch(model, fp8=copy.copy(RECIPE))
    assert_same_state(fp8.state_dict(model), fp8.state_dict(unbroken))
    assert_same_results(train(model, device, 1), train(unbroken, device, 1))
    assert report.calls["fp8"].fused == report.counts["fp8"] > 0
    fusedops.patch(model, fp8=fp8.DelayedScaling(margin=1))
    assert not any(entry["scaling"] for entry in fp8.state_dict(model)["weights"].values())


@pytest.mark.parametrize("recipe", [RECIPE, fp8.Float8CurrentScaling(), fp8.MXFP8BlockScaling()])
def test_a_state_without_scales_starts_afresh(recipe):
    empty = reloaded(fp8.state_dict(patched(recipe=recipe)))
    model = patched(recipe=recipe, steps=1)
    fp8.load_state_dict(model, empty)
    assert fp8.state_dict(model) == empty


def _scaling(state):
    return state["weights"][LAST]["scaling"]


SPOILED = {
    "format version 2, but this fusedops reads only version 1": lambda state: state.update(version=2),
    "not made by fp8.state_dict: it holds weights": lambda state: state.pop("version"),
    f"another model: it lacks {LAST}": lambda state: state["weights"].pop(LAST),
    "the model does not run in FP8 lm_head.weight": lambda state: state["weights"].update({"lm_head.weight": {}}),
    f"{LAST}: its entry must hold": lambda state: state["weights"].update({LAST: None}),
    f"{LAST}: the FP8 state must hold": lambda state: _scaling(state).pop("scales"),
    f"{LAST}: the FP8 state has scales of shape": lambda state: _scaling(state).update(scales=torch.ones(3, 2)),
    f"{LAST}: the FP8 state must be torch.float32": lambda state: _scaling(state).update(
        scales=torch.ones(3, 1).half()
    ),
}


def assert_refused(model, state, message):
    before = fp8.state_dict(model)
    with pytest.raises(ValueError, match=message):
        fp8.load_state_dict(model, state)
    assert_same_state(fp8.state_dict(model), before)


def test_a_spoiled_state_changes_nothing():
    model, sound = patched(steps=1), fp8.state_dict(patched(steps=2))
    for message, spoil in SPOILED.items():
        state = copy.deepcopy(sound)
        spoil(state)
        assert_refused(model, state, message)
    assert_refused(model, model.state_dict(), "not made by fp8.state_dict")


def test_another_recipe_or_number_of_experts_is_refused():
    model = patched("mixtral", steps=1)
    for changes, message in (
        ({"recipe": fp8.DelayedScaling(margin=1)}, r"saved under DelayedScaling\(margin=1.*patched with .*margin=0"),
        ({"recipe": fp8.Float8CurrentScaling()}, "saved under Float8CurrentScaling, but the model is patched with Del"),
        ({"num_local_experts": 6}, r"needs \[3, 4\]|does not run in FP8 model.layers.0.block_sparse_moe.experts.4"),
    ):
        assert_refused(model, fp8.state_dict(patched("mixtral", steps=1, **changes)), message)
    state = fp8.state_dict(model)
    assert_refused(patched("mixtral", recipe=fp8.MXFP8BlockScaling()), state, "saved under DelayedScaling")


def test_the_model_must_be_patched():
    model = patched()
    state = fp8.state_dict(model)
    fusedops.patch(model)
    for use in (fp8.state_dict, lambda model: fp8.load_state_dict(model, state)):
        with pytest.raises(ValueError, match=r"call fusedops.patch\(model, fp8=recipe\) first"):
            use(model)
        with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not dict"):
            use(state)
