"""Delayed scales that ranks share through `fp8_group`, against one process that sees all their tokens."""

import contextlib
import copy
import math
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import fusedops
from fusedops import fp8, nn
from tests.hf.models import calls, fp8_model, tokens
from tests.support.accuracy import assert_same_results
from tests.support.graphs import no_synchronisation

from .ranks import everyones

pytestmark = pytest.mark.ranks(2)

WIDTH, ROWS = 32, 6
RECIPE = fp8.DelayedScaling(amax_history_len=3, margin=1)


def shared(recipe=RECIPE):
    return fp8.fp8_autocast(fp8_recipe=recipe, fp8_group=dist.group.WORLD)


def counted():
    return mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce)


class Heads(torch.nn.Module):
    """Side by side, so that no product's order of summation reaches an amax."""

    def __init__(self, device, order=(0, 1, 2)):
        super().__init__()
        self.order, self.heads = order, torch.nn.ModuleList(nn.Linear(WIDTH, WIDTH, device=device) for _ in range(3))

    def forward(self, x):
        return torch.stack([self.heads[head](x * (1 + at)) * (1 + at) for at, head in enumerate(self.order)]).sum(0)


def batch(step, device):
    """(x, dy), each [ranks, rows, width]. The largest values are now on one rank and now on another."""
    ranks = dist.get_world_size()
    values = torch.randn(2, ranks, ROWS, WIDTH, generator=torch.Generator().manual_seed(step))
    values[:, step % ranks] *= 5 - step
    return values.to(device).unbind()


def step(model, x, dy, context):
    x = x.clone().requires_grad_()
    with context():
        y = model(x)
    y.backward(dy)
    return {"y": y.detach(), "dx": x.grad}


def assert_follows_one_process(model, device, context=shared, wrap=lambda model: model):
    alone, rank = copy.deepcopy(model), dist.get_rank()
    for index in range(4):
        x, dy = batch(index, device)
        ours = step(wrap(model), x[rank], dy[rank], context)
        expected = step(alone, x, dy, partial(fp8.fp8_autocast, fp8_recipe=RECIPE))
        # At first a rank's scales come from its own values, which the test of cold scales holds to the bit.
        for name, each in expected.items():
            assert (ours[name] - each[rank]).norm() <= (1e-4 if index else 0.15) * each[rank].norm(), name
        assert_same_results(model.state_dict(), alone.state_dict())


def test_a_step_takes_one_collective_each_way(device):
    with counted() as collectives:
        assert_follows_one_process(Heads(device), device)
    assert collectives.call_count == 4 * 2


def test_a_cold_scale_comes_from_the_ranks_own_values(device):
    model, rank = Heads(device), dist.get_rank()
    alone, (x, dy) = copy.deepcopy(model), (each[rank] * 1e-7 for each in batch(0, device))
    current = partial(fp8.fp8_autocast, fp8_recipe=fp8.Float8CurrentScaling())
    assert_same_results(step(model, x, dy, shared), step(alone, x, dy, current))


def test_a_layer_that_is_called_twice(device):
    assert_follows_one_process(Heads(device, order=(0, 1, 0, 2)), device)


def test_one_context_around_the_whole_run(device):
    model = Heads(device)

    def wrap(model):
        def run(x):
            with shared():
                return model(x)

        return run

    with fp8.fp8_autocast(fp8_recipe=RECIPE):  # The inner contexts then end without reducing.
        assert_follows_one_process(model, device, contextlib.nullcontext, wrap)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, device):
    with counted() as collectives:
        wrap = partial(partial, checkpoint, use_reentrant=reentrant)
        assert_follows_one_process(Heads(device), device, wrap=wrap)
    assert collectives.call_count == 4 * 2


@pytest.mark.parametrize("context", ["around", "inside"])
def test_compiled(context):
    def wrap(model):
        def inside(x):
            with fp8.fp8_autocast(fp8_recipe=RECIPE, fp8_group=group):
                return model(x)

        return torch.compile(model.forward if context == "around" else inside, backend="aot_eager", fullgraph=True)

    model, group = Heads("cpu", order=(0,)), dist.group.WORLD
    compiled = wrap(model)
    assert_follows_one_process(
        model, "cpu", shared if context == "around" else contextlib.nullcontext, lambda _: compiled
    )


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad])
def test_a_compiled_evaluation_leaves_no_amax_waiting(grad_mode):
    """Or a checkpoint would lack it, and a rank that went on alone would wait for the others."""
    model, (x, _), group = Heads("cpu", order=(0,)), batch(0, "cpu"), dist.group.WORLD
    alone = copy.deepcopy(model)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def evaluate(x):
        with fp8.fp8_autocast(fp8_recipe=RECIPE, fp8_group=group):
            return model(x)

    with grad_mode():
        evaluate(x[dist.get_rank()])
        ours = model.state_dict()
        with counted() as collectives, fp8.fp8_autocast(fp8_recipe=RECIPE):
            alone(x)
    assert not collectives.called
    assert_same_results(ours, alone.state_dict())


def test_without_a_group_or_reduce_amax_each_rank_keeps_its_own():
    model, (x, dy), rank = Heads("cpu"), batch(0, "cpu"), dist.get_rank()
    unreduced = fp8.DelayedScaling(amax_history_len=3, margin=1, reduce_amax=False)
    with counted() as collectives:
        step(model, x[rank], dy[rank], partial(fp8.fp8_autocast, fp8_recipe=RECIPE))
        for recipe in (unreduced, fp8.Float8CurrentScaling(), fp8.MXFP8BlockScaling()):
            step(model, x[rank], dy[rank], partial(shared, recipe))
    assert not collectives.called
    assert model.heads[0].state_dict()["fp8.amax_history"][0, 0].tolist() == [0, *[x[rank].abs().max()] * 2]
    with pytest.raises(TypeError, match="fp8_group must be a ProcessGroup"), fp8.fp8_autocast(fp8_group=[0, 1]):
        pass


def test_an_overflow_shows_on_its_rank_and_poisons_no_scale(device):
    layer, first = nn.Linear(WIDTH, WIDTH, device=device), dist.get_rank() == 0
    x = torch.full((ROWS, WIDTH), math.inf if first else 2.0, device=device)
    with shared():
        y = layer(x)
    assert y.isnan().all() if first else y.isfinite().all()
    assert layer.state_dict()["fp8.scales"][0].item() == (448 / 2 / 2 if dist.get_world_size() > 1 else 1)


def test_loading_outdates_an_amax_that_waits():
    layer, x = nn.Linear(WIDTH, WIDTH), torch.ones(ROWS, WIDTH)
    with shared():
        layer(x)
    saved = copy.deepcopy(layer.state_dict())
    with shared():
        layer(9 * x)
        layer.load_state_dict(saved)
    assert_same_results(layer.state_dict(), saved)


def test_a_capture_reduces_at_once_and_takes_no_earlier_amax():
    model, x = Heads("cpu"), torch.ones(ROWS, WIDTH)
    capturing = mock.patch.object(fp8.reduction, "is_capturing", lambda tensor: True)
    with shared():
        with capturing, counted() as collectives:
            model(x)
        assert collectives.call_count == 3 * 2
        model(x)
        with capturing, pytest.raises(RuntimeError, match="from before this CUDA graph's capture"):
            model(x)


@pytest.mark.cuda
def test_the_host_does_not_wait():
    model, (x, dy) = Heads("cuda"), batch(0, "cuda")
    step(model, x, dy, shared)
    with no_synchronisation(), counted() as collectives:
        step(model, x, dy, shared)
    assert collectives.call_count == 2


def test_a_patched_model_takes_the_group_from_the_context(device):
    model = fp8_model("mixtral", device, num_hidden_layers=1)
    alone = copy.deepcopy(model)
    report, _ = (fusedops.patch(each, fp8=RECIPE) for each in (model, alone))
    ids = tokens(device, (dist.get_world_size(), 12))[dist.get_rank(), None]
    with counted() as collectives:
        for each, context in ((model, shared), (alone, contextlib.nullcontext)):
            torch.manual_seed(2)
            with context():
                loss = each(ids, labels=ids, use_cache=False).loss
            loss.backward()
    assert (collectives.call_count, calls(report)["fp8"]) == (2, (5, 0))
    assert (report.joins.joined["qkv"], report.joins.apart["qkv"]) == (0, 1)
    ours, local = (fp8.state_dict(each)["weights"] for each in (model, alone))
    for name, entry in ours.items():
        largest = torch.stack(everyones(local[name]["scaling"]["amax_history"])).amax(0)
        assert torch.equal(entry["scaling"]["amax_history"], largest), name
        assert all(torch.equal(each, entry["scaling"]["scales"]) for each in everyones(entry["scaling"]["scales"]))
