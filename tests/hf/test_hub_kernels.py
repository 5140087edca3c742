"""A patch outlasts transformers' choice of hub kernels, which a loaded model makes again at each change of mode."""

import copy

import accelerate
import pytest
import transformers

import fusedops
from fusedops.hf.core.patch import patch_of

from .models import assert_all_fused, assert_same, calls, pickled, tiny, tiny_config, train_step, twins


class Kernelized(transformers.LlamaForCausalLM):
    """Does what the `kernels` package does on a device for which the hub has none, and needs neither."""

    def set_use_kernels(self, use_kernels):
        self._use_kernels = use_kernels
        for module in self.modules():
            if "Norm" in type(module).__name__:
                vars(module).pop("forward", None)


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, pickled])
def test_norms_stay_fused(duplicate):
    model = Kernelized(tiny_config("llama"))
    model.set_use_kernels(True)
    stock, original, report = twins(model, strict=True)
    model = duplicate(original)
    model.set_use_kernels(True)
    assert_same(train_step(model), train_step(stock))
    assert patch_of(model.model.norm).counter.fused == report.counts["norm"]
    assert model is original or not calls(report)
    fusedops.unpatch(model)
    assert vars(model).keys() == vars(stock).keys()


@pytest.mark.skipif(not hasattr(transformers.PreTrainedModel, "reset_kernels"), reason="an older transformers")
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("at_first", [False, True])
def test_hub_kernels_turned_on_and_off(at_first, hooked, monkeypatch):
    """With the package itself. The hub has no kernel for this model on a CPU."""
    pytest.importorskip("kernels")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    stock, model = tiny("llama"), tiny("llama")
    model.load_state_dict(stock.state_dict())
    if hooked:
        accelerate.hooks.add_hook_to_module(model.model.norm, accelerate.hooks.ModelHook())
    model.use_kernels = at_first
    report, expected = fusedops.patch(model, strict=True), train_step(stock)
    for use_kernels in (not at_first, at_first):
        model.use_kernels = use_kernels
        assert_same(train_step(model.eval().train()), expected)
    assert_all_fused(report, passes=2)
