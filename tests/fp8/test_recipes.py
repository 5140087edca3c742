"""The recipes' options, and the contexts that choose them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fusedops import fp8, nn
from fusedops.fp8 import DelayedScaling, Float8CurrentScaling, Format, MXFP8BlockScaling
from fusedops.fp8.context import autocast_recipe, model_init_recipe
from tests.support.accuracy import assert_same_bits


def test_each_recipe_knows_its_kind():
    recipes = DelayedScaling(), Float8CurrentScaling(), MXFP8BlockScaling()
    kinds = [[each.delayed(), each.float8_current_scaling(), each.mxfp8()] for each in recipes]
    assert kinds == torch.eye(3).bool().tolist()
    assert [each.fp8_format for each in recipes] == [Format.HYBRID, Format.HYBRID, Format.E4M3]
    assert fp8.is_fp8_available() == fp8.is_mxfp8_available() == (True, "")
    for is_available in (fp8.is_fp8_available, fp8.is_mxfp8_available):
        assert is_available(return_reason=True) == (True, "")
        assert is_available(return_reason=False) is True


@pytest.mark.parametrize(
    ("recipe", "option", "value"),
    [
        (DelayedScaling, "margin", 0.5),
        (DelayedScaling, "margin", 200),
        (DelayedScaling, "amax_history_len", 0),
        (DelayedScaling, "amax_compute_algo", "mean"),
        (DelayedScaling, "fp8_format", Format.E5M2),
        (Float8CurrentScaling, "fp8_format", "hybrid"),
        (MXFP8BlockScaling, "fp8_format", Format.E5M2),
    ],
)
def test_bad_options_are_refused(recipe, option, value):
    with pytest.raises(ValueError, match=f"{recipe.__name__}: {option} must be .*{value}"):
        recipe(**{option: value})


@pytest.mark.parametrize(
    ("context", "active"), [(fp8.fp8_autocast, autocast_recipe), (fp8.fp8_model_init, model_init_recipe)]
)
def test_contexts_nest_and_hold_for_one_thread(context, active):
    with context():
        with pytest.raises(KeyError), context(False):
            assert active() is None
            raise KeyError
        with context(True, MXFP8BlockScaling()), ThreadPoolExecutor(1) as pool:
            assert active().mxfp8()
            assert pool.submit(active).result() is None
        assert active() == DelayedScaling()
        fp8.reset()
        assert active() is None
    assert active() is None
    with pytest.raises(TypeError, match="must be a DelayedScaling"), context(True, DelayedScaling):
        pass


def test_backward_on_another_thread():
    layer, x = nn.Linear(16, 16), torch.randn(8, 16, requires_grad=True)
    with fp8.fp8_autocast(fp8_recipe=Float8CurrentScaling()):
        (expected,) = torch.autograd.grad(layer(x).square().sum(), x)
        loss = layer(x).square().sum()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()
    assert_same_bits(x.grad, expected)
