"""A delayed scale with no history comes from the tensor itself, so its cast has the bits of current scaling's."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fusedops import fp8
from tests.support.accuracy import assert_same_results
from tests.support.graphs import capture, no_synchronisation
from tests.support.layers import build, each_kind, forward, sample, step
from tests.support.memory import recorded_launches

delayed = partial(fp8.fp8_autocast, fp8_recipe=fp8.DelayedScaling(amax_history_len=8))
current = partial(fp8.fp8_autocast, fp8_recipe=fp8.Float8CurrentScaling())


def extreme(layer):
    """A scale of 1 would clip x and flush dy to zero."""
    x, dy = sample(layer)
    return (x.detach() * 1e4).requires_grad_(), dy * 1e-9


@each_kind
@pytest.mark.parametrize("before", ["nothing", "zeros", "overflow", "reset", "weights alone", "a file of cold scales"])
def test_the_first_values_set_their_own_scale(device, kind, before):
    layer = build(kind, 128, 256, device=device)
    other, (x, dy) = copy.deepcopy(layer), extreme(layer)
    if before in ("reset", "weights alone"):
        for _ in range(4):
            step(layer, *sample(layer), context=delayed)
        layer.scaling.reset() if before == "reset" else layer.load_state_dict(other.state_dict())
    elif before != "nothing":
        value = torch.inf if before == "overflow" else 0
        for _ in range(4):
            step(layer, torch.full_like(x, value), torch.full_like(dy, value), context=delayed)
    if before == "a file of cold scales":
        saved = layer.state_dict()
        assert saved["fp8.version"] == 1 and (saved["fp8.scales"][::2] == 1).all()
        for _ in range(8):
            step(layer, *sample(layer), context=delayed)
        layer.load_state_dict(saved)
    assert_same_results(step(layer, x, dy, context=delayed), step(other, x, dy, context=current))


def test_an_expert_that_wakes_late_is_cold_then(device):
    layer = build("grouped", 128, 256, device=device, gemms=2)
    other, (x, dy) = copy.deepcopy(layer), extreme(layer)
    for _ in range(5):
        step(layer, *sample(layer), [len(x), 0], delayed)
    ours, expected = (step(each, x, dy, [1, len(x) - 1], how) for each, how in ((layer, delayed), (other, current)))
    assert torch.equal(ours["out0"][1:], expected["out0"][1:]) and torch.equal(ours["dweight1"], expected["dweight1"])
    assert not torch.equal(ours["out0"][0], expected["out0"][0])  # The other keeps to its history.


@pytest.mark.parametrize("how", ["checkpoint", "reentrant", "compiled", "compiled checkpoint"])
def test_recomputed_or_compiled(device, how):
    torch.compiler.reset()
    layer = build("linear", 128, 256, device=device)
    other, (x, dy) = copy.deepcopy(layer), extreme(layer)

    def run(x):
        return layer(x) if how == "compiled" else checkpoint(layer, x, use_reentrant=how == "reentrant")

    with delayed():
        y = (torch.compile(run, backend="aot_eager", fullgraph=True) if "compiled" in how else run)(x)
    y.backward(dy)
    ours = {"out0": y.detach(), "dx": x.grad, "dweight": layer.weight.grad, "dbias": layer.bias.grad}
    assert_same_results(ours, step(other, x, dy, context=current))


@torch.no_grad()
def test_a_graph_captured_warm_replays_on_cold_scales(device):
    layer = build("linear", 128, 256, device=device)
    other, (x, _) = copy.deepcopy(layer), extreme(layer)
    with delayed():
        layer(x * 0)
        cold = layer.state_dict()
        for _ in range(8):
            layer(x / 1e4).sum().item()
        graph, y = capture(lambda: layer(x), device)
    layer.load_state_dict(cold)
    graph.replay()
    with current():
        assert torch.equal(y, other(x))


def test_warm_casts_stop_looking_for_cold_scales(device):
    layer = build("linear", device=device)
    for index in range(5):
        with recorded_launches() as launches:
            step(layer, *sample(layer), context=delayed)["out0"].sum().item()
        if index in (0, 4):
            assert [arguments[-1] for kernel, arguments in launches if "fp8_cast" in kernel] == [index > 0] * 3


@pytest.mark.cuda
def test_the_host_does_not_wait():
    layer = build("grouped", device="cuda", gemms=2)
    x, dy = sample(layer)
    splits = torch.tensor([len(x), 0], device="cuda")
    with no_synchronisation(), delayed():
        for _ in range(5):
            forward(layer, x, splits).backward(dy)
