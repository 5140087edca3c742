"""What the first release pickled opens whole."""

import pickle
from pathlib import Path

import dill
import pytest
import torch

import fusedops
from fusedops.hf import PatchError
from fusedops.hf.core.patch import patch_of

from . import released_model
from .models import assert_same, pickled
from .released_model import Model, step


@pytest.fixture(params=[("pt", pickle), ("dill.pt", dill)], ids=["pickle", "dill"])
def saved(request):
    suffix, module = request.param
    path = Path(__file__).parents[1] / "data" / f"patched_model_v1.{suffix}"
    return torch.load(path, pickle_module=module, weights_only=False)


def twin_of(model):
    twin = Model()
    twin.load_state_dict(model.state_dict())
    return twin


def kinds(model):
    return {name: patch.kind for name, module in model.named_modules() if (patch := patch_of(module)) is not None}


@pytest.mark.parametrize("saved_again", [False, True])
def test_a_model_keeps_its_patches_and_options(saved, saved_again):
    model = pickled(saved["plain"]) if saved_again else saved["plain"]
    stock, fresh = twin_of(model), twin_of(model)
    report = fusedops.patch(fresh, mlp=False, attention=False)
    assert report.counts == {"mlp": 0, "rope": 1, "norm": 3, "moe": 1, "loss": 1, "delta_rule": 0}
    assert kinds(model) == kinds(fresh)
    assert_same(step(model), step(stock))
    for block in (model, model.norm, model.experts, model.layers[0].attention, model.layers[0].first):
        assert patch_of(block).counter.fused
    with pytest.raises(PatchError, match="strict=True"):
        step(model.double())
    fusedops.unpatch(model)
    assert [set(vars(each)) for each in model.modules()] == [set(vars(each)) for each in stock.modules()]


def test_a_model_keeps_its_fp8_scales(saved):
    model, scales = saved["fp8"], saved["scales"]
    fresh = twin_of(model)
    fusedops.patch(fresh, fp8=fusedops.fp8.DelayedScaling(margin=1, amax_history_len=4))
    fusedops.fp8.load_state_dict(fresh, scales)
    assert len(scales["weights"]) == 8
    for name, entry in fusedops.fp8.state_dict(model)["weights"].items():
        assert entry["scaling"]["amax_history"].any()
        torch.testing.assert_close(entry["scaling"], scales["weights"][name]["scaling"], rtol=0, atol=0)
    torch.testing.assert_close(step(model), step(fresh), rtol=0, atol=0)


def test_our_layers(saved):
    assert saved["layers"].keys() == released_model.saved()["layers"].keys()
    for name, layer in saved["layers"].items():
        assert layer.state_dict().keys() == saved["layer states"][name].keys()
        assert all(map(torch.equal, layer.state_dict().values(), saved["layer states"][name].values()))
        torch.testing.assert_close(layer(saved["x"]), saved["results"][name])
