"""`max_grad_norm`, and GradScaler."""

import math

import pytest
import torch

from fusedops.optim import AdamW
from tests.support.accuracy import assert_accurate, assert_same_bits, assert_same_results
from tests.support.optimizers import (
    FORMS,
    assert_same_training,
    parameters,
    parameters_of,
    set_gradients,
    snapshot,
    train,
)


@pytest.mark.parametrize("limit", [1.0, 1e4])
def test_it_clips_all_groups_together_as_torch_does(kernel_device, limit):
    def run(dtype, ours):
        weights = parameters(kernel_device, dtype)
        groups = [{"params": weights[:-1]}, {"params": weights[-1:]}]
        # So large an eps lets the gradients' size show in the update.
        optimizer = AdamW(groups, eps=1.0, max_grad_norm=limit) if ours else torch.optim.AdamW(groups, eps=1.0)
        for step in range(3):
            set_gradients(weights, step)
            norm = None if ours else torch.nn.utils.clip_grad_norm_(weights, limit)
            before = [each.grad.clone() for each in weights]
            optimizer.step()
            assert all(torch.equal(each.grad, gradient) for each, gradient in zip(weights, before, strict=True))
        return optimizer.grad_norm if ours else norm, torch.cat([each.detach().flatten() for each in weights])

    for results in zip(run(torch.float32, True), run(torch.float32, False), run(torch.float64, False), strict=True):
        assert_accurate(*results)


@pytest.mark.parametrize(("dtype", "bits"), FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_gradient_that_is_not_finite_changes_nothing(device, dtype, bits, value):
    ours, expected = (AdamW(parameters(device, dtype), max_grad_norm=1.0, state_bits=bits) for _ in range(2))
    before = snapshot(train(ours, [0]))
    parameters_of(ours)[-1].grad[-1, -1] = value
    ours.step()
    assert not ours.grad_norm.isfinite()
    assert_same_results(snapshot(ours), before)
    assert_same_training(train(ours, [1]), train(expected, range(2)))


def test_each_step_has_a_norm_of_its_own_or_none(device):
    optimizer = train(AdamW(parameters(device), max_grad_norm=1.0), [0])
    first = optimizer.grad_norm
    assert train(optimizer, [1]).grad_norm != first
    assert_same_bits(train(optimizer, [0]).grad_norm, first)
    optimizer.zero_grad()
    optimizer.step()
    assert optimizer.grad_norm is None and train(AdamW(parameters(device)), [0]).grad_norm is None


@pytest.mark.parametrize("limit", [None, 1.0])
@pytest.mark.parametrize("unscales", [False, True])
def test_grad_scaler(device, limit, unscales):
    ours, expected = (AdamW(parameters(device), max_grad_norm=limit) for _ in range(2))
    scaler, weights = torch.amp.GradScaler(device, init_scale=1024.0), parameters_of(ours)
    for step, overflows in ((0, False), (1, True), (1, False)):
        set_gradients(weights, step)
        for weight in weights:
            weight.grad = scaler.scale(weight.grad)
        weights[2].grad *= math.inf if overflows else 1
        if unscales:
            scaler.unscale_(ours)
        scaler.step(ours)
        scaler.update()
    assert scaler.get_scale() == 512
    assert_same_training(ours, train(expected, range(2)))
    assert ours.grad_norm == expected.grad_norm


def test_shards_that_are_no_dtensors_are_refused():
    weights = parameters("cpu")
    weights[-1].tensor_model_parallel = True
    with pytest.raises(ValueError, match="cannot see the other ranks' shards"):
        train(AdamW(weights, max_grad_norm=1.0), [0])


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_step_does_not_synchronise():
    optimizer = AdamW(parameters("cuda", torch.bfloat16), max_grad_norm=1.0, state_bits=8)
    set_gradients(parameters_of(optimizer), 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(state["step"] == 2 for state in optimizer.state.values())


@pytest.mark.cuda
def test_parameters_on_two_devices_share_one_norm():
    weights = [*parameters("cpu")[:5], *parameters("cuda")[5:]]
    ours, expected = (train(AdamW(each, eps=1.0, max_grad_norm=1.0), range(2)) for each in (weights, parameters("cpu")))
    torch.testing.assert_close(snapshot(ours), snapshot(expected), check_device=False, atol=1e-8, rtol=1e-6)
