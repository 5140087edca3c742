"""FP8 under torch.compile gives eager's bits and scales. tests/test_compile.py has each layer and recipe."""

import copy
import gc
import math
from functools import partial

import pytest
import torch

from fusedops import fp8, nn
from tests.support.accuracy import assert_same_bits, assert_same_results
from tests.support.compiler import INDUCTOR, Graphs, compile_whole
from tests.support.fp8_training import NOT_REENTRANT, REENTRANT, WIDTH, Model, batch, call_directly, train

DELAYED = fp8.DelayedScaling(margin=1, fp8_format=fp8.Format.E4M3, amax_history_len=5, amax_compute_algo="most_recent")
each_checkpoint = pytest.mark.parametrize("wrap", [REENTRANT, NOT_REENTRANT], ids=["reentrant", "not_reentrant"])


def twins():
    layer = nn.Linear(WIDTH, WIDTH)
    return layer, copy.deepcopy(layer)


def step(layer, function, seed=0, recipe=DELAYED):
    x = batch(seed, "cpu")
    with fp8.fp8_autocast(recipe is not None, recipe):
        y = function(x)
    layer.zero_grad()
    y.backward(batch(seed + 101, "cpu").detach())
    return {"y": y.detach(), "dx": x.grad, "dweight": layer.weight.grad, **layer.state_dict()}


def assert_same_steps(ours, eager, compiled, function=None, recipe=DELAYED):
    for seed in range(3):
        assert_same_results(step(ours, compiled, seed, recipe), step(eager, function or eager, seed, recipe))


@pytest.mark.parametrize("wrap", [call_directly, REENTRANT, NOT_REENTRANT], ids=["plain", "reentrant", "not_reentrant"])
def test_with_graph_breaks_a_checkpoint_may_recompute_outside_the_context(wrap):
    torch.compiler.reset()
    model = Model()
    expected = train(copy.deepcopy(model), None, range(3))
    model.compile(backend="eager")
    model(batch(0, "cpu"))  # A graph without FP8 must not be taken for one with it.
    assert_same_results(train(model, None, range(3), wrap), expected)


@each_checkpoint
def test_a_full_graph_refuses_to_be_recomputed_outside_the_context(wrap):
    layer, _ = twins()
    with pytest.raises(RuntimeError, match="enter fp8_autocast inside the checkpointed function"):
        step(layer, partial(wrap, compile_whole(layer)))


@each_checkpoint
def test_a_full_graph_is_recomputed_with_the_original_s_scales(wrap):
    ours, eager = twins()
    compiled = compile_whole(ours)

    def in_context(x):
        with fp8.fp8_autocast(fp8_recipe=DELAYED):
            return compiled(x)

    def twice(x):
        return wrap(in_context, wrap(in_context, x))

    assert_same_steps(ours, eager, twice, lambda x: eager(eager(x)))


def test_calls_of_one_layer_keep_their_order(device):
    """Nothing but the scales tells Inductor that the first two differ, or that the third matters."""

    def thrice(layer, x):
        outputs = layer(x), layer(x)
        layer(x.detach())
        return outputs

    ours, eager = (each.to(device) for each in twins())
    compiled = compile_whole(partial(thrice, ours), **INDUCTOR)
    with fp8.fp8_autocast(fp8_recipe=DELAYED), torch.no_grad():
        for seed in range(2):
            x = batch(seed, device)
            assert_same_results(dict(enumerate(compiled(x))), dict(enumerate(thrice(eager, x))))
    assert_same_results(ours.state_dict(), eager.state_dict())


def test_the_context_may_be_entered_inside_the_graph():
    def in_context(layer, x):
        with fp8.fp8_autocast(fp8_recipe=DELAYED), torch.autocast("cpu", torch.bfloat16):
            return layer(x).float()

    ours, eager = twins()
    assert_same_steps(ours, eager, compile_whole(partial(in_context, ours)), partial(in_context, eager), None)
    assert "fp8.scales" in ours.state_dict()


def test_each_recipe_gets_its_own_graph_and_equal_ones_share_it():
    (ours, eager), graphs = twins(), Graphs()
    compiled = compile_whole(ours, graphs)
    for recipe in (fp8.DelayedScaling(), fp8.Float8CurrentScaling(), None, fp8.DelayedScaling()):
        assert_same_results(step(ours, compiled, 1, recipe), step(eager, eager, 1, recipe))
    assert len(graphs.forward) == 3
    with pytest.raises(ValueError, match="this layer's scales were made by"):
        step(ours, compiled, recipe=DELAYED)


def test_loading_resetting_and_eager_calls_reach_the_graph():
    (ours, eager), graphs = twins(), Graphs()
    compiled = compile_whole(ours, graphs)
    assert_same_steps(ours, eager, compiled)
    saved = copy.deepcopy(eager.state_dict())
    for change in (
        lambda layer: layer.scaling.reset(),
        lambda layer: layer.load_state_dict(saved),
        lambda layer: step(layer, layer, 3),
    ):
        change(ours), change(eager)
        assert_same_steps(ours, eager, compiled)
    assert len(graphs.forward) == 1


def test_an_infinity_makes_nans_and_leaves_the_scales():
    ours, eager = twins()
    x = batch(0, "cpu").detach().index_fill(0, torch.tensor(3), math.inf)
    with fp8.fp8_autocast(fp8_recipe=DELAYED):
        assert compile_whole(ours)(x).isnan().all() and eager(x).isnan().all()
    assert_same_results(ours.state_dict(), eager.state_dict())


def test_a_graph_keeps_no_weights_and_drops_those_that_were_kept():
    ours, _ = twins()
    compiled, x = compile_whole(ours), batch(0, "cpu")
    with fp8.fp8_autocast(fp8_recipe=fp8.Float8CurrentScaling()), torch.no_grad():
        before = ours(x, is_first_microbatch=True)
        ours.weight.neg_()
        assert_same_bits(compiled(x, is_first_microbatch=False), -before)
        assert_same_bits(ours(x, is_first_microbatch=False), -before)


def test_backward_outlives_its_layer():
    (ours, eager), x = twins(), batch(0, "cpu")
    with fp8.fp8_autocast():
        outputs = compile_whole(ours)(x), eager(x)
    del ours
    torch.compiler.reset()
    gc.collect()
    assert_same_bits(*(torch.autograd.grad(y.sum(), x)[0] for y in outputs))
