"""On a machine with mixed cards, each one is judged by itself."""

import warnings

import pytest
import torch

import fusedops
from fusedops import _C, runtime
from fusedops.hf.core import inputs as guards

OLD = "Tesla T4 is sm_75 but the kernels need sm_80 or later"


@pytest.fixture(autouse=True)
def _the_first_of_two_cards_is_old(monkeypatch):
    monkeypatch.setattr(_C, "cuda_devices", lambda: [("Tesla T4", 75, 40, 2**34), ("H100", 90, 132, 2**36)])
    monkeypatch.setattr(_C, "cuda_refusal", lambda index: None if index else OLD)
    monkeypatch.setattr(guards, "_usable_devices", set())
    runtime.unusable_reason.cache_clear()
    yield
    runtime.unusable_reason.cache_clear()


class OnGpu:
    """What the guards read of a tensor."""

    dtype, layout, is_nested, is_cuda = torch.float32, torch.strided, False, True

    def __init__(self, index):
        self.device = torch.device("cuda", index)


def test_the_machine_is_usable_but_not_its_old_card():
    assert [runtime.unusable_reason("cuda", index) for index in (None, 0, 1)] == [None, OLD, None]


def test_a_block_falls_back_only_on_the_old_card(monkeypatch):
    monkeypatch.setattr(guards, "Tensor", OnGpu)
    assert [guards.unsupported(OnGpu(index)) for index in (1, 0, 1, 0)] == [None, OLD, None, OLD]


@pytest.mark.parametrize(("indices", "count"), [((), 0), ((1,), 0), ((1, 0, 0), 1)])
def test_patch_warns_only_of_an_old_card_that_the_model_is_on(monkeypatch, indices, count):
    model = torch.nn.Module()
    monkeypatch.setattr(runtime, "driver_is_too_old", lambda: False)
    monkeypatch.setattr(model, "parameters", lambda: map(OnGpu, indices))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fusedops.patch(model)
    messages = [str(each.message) for each in caught if "will be fused on" in str(each.message)]
    assert messages == count * [f"patch: nothing will be fused on cuda:0, as {OLD}"]


@pytest.mark.cuda
def test_a_patched_block_runs_its_own_code_there():
    norm, x = torch.nn.RMSNorm(64, device="cuda:0"), torch.randn(4, 64, device="cuda:0")
    expected = norm(x)
    with pytest.warns(RuntimeWarning, match=f"nothing will be fused on cuda:0, as {OLD}"):
        report = fusedops.patch(norm)
    assert torch.equal(norm(x), expected) and not report.calls["norm"].fused
