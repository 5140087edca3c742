"""Activation checkpointing changes no bit of an FP8 run, though it recomputes outside `fp8_autocast`."""

import copy
import functools
import gc
import weakref

import pytest
import torch
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from fusedops import fp8
from tests.support.accuracy import assert_same_results
from tests.support.fp8_reference import each_recipe
from tests.support.fp8_training import NOT_REENTRANT, REENTRANT, Model, batch, call_directly, one_call, train


class _Recompute(torch.autograd.Function):
    """A reentrant checkpoint as other libraries write theirs."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, dy):
        with torch.enable_grad():
            ctx.function(ctx.x).backward(dy)
        return None, ctx.x.grad


def _save_everything(*arguments, **options):
    return CheckpointPolicy.PREFER_SAVE


WRAPS = {"reentrant": REENTRANT, "not_reentrant": NOT_REENTRANT}
OTHER_WRAPS = {
    "custom": _Recompute.apply,
    "selective": functools.partial(
        NOT_REENTRANT, context_fn=functools.partial(create_selective_checkpoint_contexts, _save_everything)
    ),
    "reentrant_in_other": lambda function, x: NOT_REENTRANT(lambda x: REENTRANT(function, x), x),
    "other_in_reentrant": lambda function, x: REENTRANT(lambda x: NOT_REENTRANT(function, x), x),
}


def _twice_in_one_checkpoint(model, x, wrap):
    return wrap(lambda x: model(model(x) * 9), x)


def _in_three_checkpoints(model, x, wrap):
    return wrap(model, wrap(model, wrap(model, x) * 9) * 0.1)


def _evaluated_before_backward(model, x, wrap):
    y = wrap(model, x)
    with torch.no_grad():
        model(x * 50)
    return y


def _nested(model, x, wrap):
    return wrap(lambda x: wrap(model, model(x) * 9) * 3, x)


def _partly_off(model, x, wrap):
    def function(x):
        with fp8.fp8_autocast(False):
            x = model(x)
        return model(x)

    return wrap(function, x)


def _microbatches(model, x, wrap):
    return wrap(lambda x: model(x, False), wrap(lambda x: model(x, True), x))


def _offloaded(model, x, wrap):
    def function(x):
        with torch.autograd.graph.save_on_cpu():
            x = model(x)
        return model(x)

    return wrap(function, x)


def _assert_unchanged(device, recipe, wrap, forward):
    model = Model(device)
    expected = train(copy.deepcopy(model), recipe, range(3), call_directly, forward)
    assert_same_results(train(model, recipe, range(3), wrap, forward), expected)


@each_recipe
@pytest.mark.parametrize("wrap", (WRAPS | OTHER_WRAPS).values(), ids=WRAPS | OTHER_WRAPS)
def test_three_steps(device, recipe, wrap):
    _assert_unchanged(device, recipe, wrap, one_call)


@each_recipe
@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
@pytest.mark.parametrize(
    "forward",
    [_twice_in_one_checkpoint, _in_three_checkpoints, _evaluated_before_backward, _partly_off, _microbatches],
)
def test_a_layer_called_again_before_backward(device, recipe, wrap, forward):
    _assert_unchanged(device, recipe, wrap, forward)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
@pytest.mark.parametrize("forward", [_nested, _offloaded])
def test_nesting(device, wrap, forward):
    _assert_unchanged(device, fp8.DelayedScaling(), wrap, forward)


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
@pytest.mark.parametrize("fp8_parameters", [False, True])
def test_a_pipeline_and_a_retained_graph(device, wrap, fp8_parameters):
    def run(model, wrap):
        inputs = [batch(seed, device) for seed in range(3)]
        with fp8.fp8_autocast():
            outputs = [wrap(model, x, index == 0) for index, x in enumerate(inputs)]
        for index in (0, 1, 0, 2):
            outputs[index].sum().backward(retain_graph=True)
        gradients = dict(enumerate(each.grad for each in (*inputs, *model.parameters())))
        return gradients | {name: value for name, value in model.state_dict().items() if "fp8" in name}

    with fp8.fp8_model_init(fp8_parameters):
        model = Model(device)
    assert_same_results(run(copy.deepcopy(model), wrap), run(model, call_directly))


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_a_forward_without_fp8_is_repeated_without_it(wrap):
    def run(model, wrap):
        x = batch(0, "cpu")
        y = wrap(model, x)
        with fp8.fp8_autocast():
            y.sum().backward()
        return {"dx": x.grad} | model.state_dict()

    model = Model()
    assert_same_results(run(copy.deepcopy(model), wrap), run(model, call_directly))


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_records_are_freed_with_the_graph(wrap):
    scaling, calls = fp8.Scaling(), []

    def function(x):
        calls.append(weakref.ref(scaling.begin(x)))
        return x.sin()

    with fp8.fp8_autocast():
        y = wrap(function, batch(0, "cpu"))
    assert calls[0]() is not None
    y.sum().backward()
    gc.disable()
    try:
        del y
        assert calls[0]() is None
    finally:
        gc.enable()


def test_a_recomputation_that_cannot_be_paired_raises():
    model, calls = Model(), iter([1, 2])

    def changing(x):
        return sum(model(x) for _ in range(next(calls)))

    with fp8.fp8_autocast():
        outputs = REENTRANT(changing, batch(0, "cpu")), composable_checkpoint(Model())(batch(0, "cpu"))
    for y in outputs:
        with pytest.raises(RuntimeError, match="the forward call that this repeats is not known"):
            y.sum().backward()
