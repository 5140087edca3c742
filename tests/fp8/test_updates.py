"""Updates to FP8 parameters outside a torch optimizer, each far smaller than the gap between two codes."""

import copy

import pytest
import torch
from torch.nn import Parameter

from fusedops import fp8, nn
from tests.support.accuracy import assert_same_bits
from tests.support.fp8_parameters import assert_same_bytes, draw_weight, each_layout, reloaded, rounded_as


def _by_halves(w, step):
    values = w - step
    w[:6], w[6:] = values[:6], values[6:]


def _through_state_dict(w, step):
    holder = torch.nn.ParameterDict({"w": w})
    holder.load_state_dict({"w": holder.state_dict()["w"] - step})


def _with_a_swap(w, step):
    """As an evaluation with averaged weights does."""
    w.copy_(w - step)
    kept, w.data = w.data, torch.zeros_like(step)
    w.data = kept


ROUTES = {
    "data": lambda w, step: setattr(w, "data", w.data - step),
    "copy_": lambda w, step: w.copy_(w - step),
    "data.copy_": lambda w, step: w.data.copy_(w.data - step),
    "dequantize": lambda w, step: w.copy_(w.dequantize().sub_(step)),
    "clone": lambda w, step: w.copy_(w.clone() - step),
    "deepcopy": lambda w, step: w.copy_(copy.deepcopy(w) - step),
    "float": lambda w, step: w.copy_(w.double().float() - step),
    "setitem": lambda w, step: w.__setitem__(..., w - step),
    "transposed": lambda w, step: w.copy_((w.T - step.T).T),
    "foreach": lambda w, step: torch._foreach_copy_([w], torch._foreach_sub([w], [step])),
    "vector": lambda w, step: torch.nn.utils.vector_to_parameters(w.flatten() - step.flatten(), [w]),
    "halves": _by_halves,
    "state_dict": _through_state_dict,
    "staged": lambda w, step: w.copy_(w.clone().copy_(w - step)),
    "swap": _with_a_swap,
}


def assert_follows(weight, plain):
    assert_same_bits(weight.dequantize().detach(), plain.detach())
    assert_same_bytes(weight, rounded_as(weight, plain))


@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("update", ROUTES.values(), ids=ROUTES)
@torch.no_grad()
def test_small_updates_add_up(device, blockwise, dtype, update):
    weight = draw_weight(device, blockwise, dtype).requires_grad_(False)  # as an average of weights is
    plain, step = Parameter(weight.rounded()), torch.full_like(weight, 3e-4)
    for _ in range(8):
        update(weight, step)
        update(plain, step)
    assert_follows(weight, plain)


@each_layout
def test_updates_outlive_their_optimizer(device, blockwise):
    weight = draw_weight(device, blockwise)
    plain = Parameter(weight.rounded().detach())
    for each in (weight, plain):
        each.grad = torch.ones_like(each)
        for _ in range(8):
            torch.optim.SGD([each], 3e-4).step()
    assert_follows(weight, plain)


@each_layout
@pytest.mark.parametrize("route", ["data", "copy_", "clone", "halves"])
def test_updates_between_an_optimizers_steps(device, blockwise, route):
    weight = draw_weight(device, blockwise)
    plain = Parameter(weight.rounded().detach())
    for each in (weight, plain):
        each.grad, optimizer = torch.ones_like(each), torch.optim.SGD([each], 1e-4)
        for _ in range(4):
            optimizer.step()
            with torch.no_grad():
                ROUTES[route](each, each * 1e-3)
        if each is weight:
            ours = weight.detach().clone()
    assert_follows(ours, plain)


@each_layout
def test_an_update_after_an_optimizer_has_loaded_its_state(device, blockwise):
    weight = draw_weight(device, blockwise)
    plain = Parameter(weight.rounded().detach())
    for each in (weight, plain):
        each.grad, optimizer = torch.ones_like(each), torch.optim.SGD([each], 1e-4)
        optimizer.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        with torch.no_grad():
            each.copy_(each - 3e-4)
        optimizer.step()
    assert_follows(weight, plain)


@torch.no_grad()
def test_a_checkpoint_keeps_what_has_added_up(device):
    weight, resumed = draw_weight(device, False), draw_weight(device, False)
    weight.copy_(plain := weight - 1e-5)
    assert_follows(resumed.copy_(reloaded(weight, map_location="cpu")), plain)


@each_layout
@torch.no_grad()
def test_a_weight_that_is_not_updated_has_no_master(device, blockwise):
    layer = nn.Linear(40, 12, device=device)
    layer.weight = weight = draw_weight(device, blockwise)
    for enabled in (False, True):
        with fp8.fp8_autocast(enabled):
            layer(torch.ones(3, 40, device=device))
    layer.to(device).load_state_dict(torch.nn.Linear(40, 12).state_dict())
    assert weight._master_values is None
    weight.copy_(weight.dequantize())
    assert weight._master_values is None


@torch.no_grad()
def test_a_compiled_update_adds_up_or_raises():
    weight = draw_weight("cpu", False)
    plain, lowered = weight.rounded(), torch.compile(lambda w: w - 1e-4, backend="aot_eager", fullgraph=True)
    for _ in range(3):
        weight.copy_(lowered(weight))
        plain -= 1e-4
    assert_follows(weight, plain)
    with pytest.raises(RuntimeError, match="would round away"):
        torch.compile(lambda w: w.copy_(w - 1e-4), backend="aot_eager", fullgraph=True)(weight)


def test_a_hand_written_loop_learns_as_with_an_optimizer(device):
    with fp8.fp8_model_init():
        layer = nn.Linear(64, 64, bias=False, device=device)
    other, x = copy.deepcopy(layer), torch.randn(32, 64, device=device)
    optimizer = torch.optim.SGD(other.parameters(), 2**-4)
    for _ in range(20):
        for each in (layer, other):
            each.zero_grad()
            with fp8.fp8_autocast():
                (each(x) - x).square().mean().backward()
        layer.weight.data = layer.weight.data - 2**-4 * layer.weight.grad
        optimizer.step()
    assert_same_bytes(layer.weight, other.weight)
