"""A patch outlasts transformers' choice of hub kernels, which a loaded model makes again at each change of mode."""

import copy

import pytest
import transformers

import fusedops
from fusedops.hf.base import patch_of

from .models import assert_same, calls, pickled, tiny_config, train_step, twins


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
    assert patch_of(model.model.norm).tally.fused == report.counts["norm"]
    assert model is original or not calls(report)
    fusedops.unpatch(model)
    assert vars(model).keys() == vars(stock).keys()
