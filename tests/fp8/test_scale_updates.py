"""Delayed scaling's step."""

import math

import pytest
import torch

from fusedops.arrays.torch import DIRECT
from fusedops.ops import fp8
from tests.support.accuracy import assert_same_bits
from tests.support.fp8_kernel_checks import FORMATS
from tests.support.memory import guarded_allocations
from tests.support.refusals import assert_refused


@pytest.mark.parametrize("rule", ["max", "most_recent"])
@pytest.mark.parametrize(
    ("length", "format", "margin"), [(1, "e4m3", 0), (3, "e5m2", 2), (1024, "e4m3", 1), (2500, "e5m2", 0)]
)
def test_several_steps(device, rule, length, format, margin):
    history, scales = torch.rand(2, 5, length), torch.ones(2, 5)
    largest = torch.full_like(scales, torch.finfo(FORMATS[format]).max)
    like = scales.to(device)
    with guarded_allocations():
        our_amax, our_scales = DIRECT.empty(like, (5, 2)).T, DIRECT.empty_like(like).fill_(1)
        our_history = DIRECT.empty(like, (length, 2, 5)).permute(1, 2, 0).copy_(history)
        for step in range(6):
            amax = torch.rand(2, 5) * 3
            amax[0, :3] = torch.tensor([0, math.inf, math.nan]) if step % 3 == 1 else amax[0, :3]
            fp8.update_scales(DIRECT, our_amax.copy_(amax), our_history, our_scales, format, rule, margin)
            history = torch.cat([history[..., 1:], amax.nan_to_num(0, 0)[..., None]], -1)
            chosen = history.amax(-1) if rule == "max" else amax
            scales = torch.where(amax.isfinite() & (chosen > 0), largest / chosen / 2**margin, scales)
            assert_same_bits(our_history.cpu(), history, name="history")
            assert_same_bits(our_scales.cpu(), scales, name="scales")
            assert (our_amax == 0).all()


def scales_after(amaxes, device, length):
    history, scale = torch.zeros(1, length, device=device), torch.ones(1, device=device)
    for amax in amaxes:
        fp8.update_scales(DIRECT, torch.tensor([float(amax)], device=device), history, scale)
        yield scale.item()


def test_an_amax_that_is_not_finite_costs_one_step(device):
    assert list(scales_after([0, 2, math.inf, 4, math.nan, 8], device, 16)) == [1, 224, 224, 112, 112, 56]


def test_an_old_amax_leaves(device):
    assert list(scales_after([8, 2, 2, 0, 0], device, 2)) == [56, 56, 224, 224, 224]


def test_a_tiny_amax_gives_a_finite_scale(device):
    assert list(scales_after([1e-38, 1], device, 1)) == [torch.finfo(torch.float32).max, 448]


def test_refusals():
    amax, scales = torch.ones(2), torch.ones(2)
    assert_refused(fp8.update_scales, (DIRECT, amax, torch.ones(2, 0), scales), "history", ValueError)
    assert_refused(fp8.update_scales, (DIRECT, amax, torch.ones(2, 4), scales), "margin", ValueError, margin=math.nan)
