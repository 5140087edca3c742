"""The kernel that splits fp32 values into bf16 parts, and adds up the terms of their products."""

import itertools
import math
import re

import pytest
import torch
import torch.nn.functional as F

from fusedops import _C
from tests.support.accuracy import assert_accurate, assert_same_bits
from tests.support.ops import each_dtype

BF16 = torch.bfloat16


def nans(*shape, dtype=BF16, device="cpu"):
    return torch.full(shape, math.nan, dtype=dtype, device=device)


def slots_of(values, swapped):
    first = values.to(BF16)
    second = (values - first).to(BF16)
    third = (values - first - second).to(BF16)
    return torch.cat([second, first, third, first] if swapped else [first, second, third, first], -1)


@pytest.mark.sanitize
@pytest.mark.parametrize("swapped", [False, True])
def test_the_parts_add_up_to_the_exact_value(device, swapped):
    values = (torch.randn(301, 5) * torch.logspace(-20, 20, 5)).to(device)
    slots = nans(301, 20, device=device)
    _C.lora_slots(values, slots, 5, 1.0, swapped)
    assert_same_bits(slots, slots_of(values, swapped))
    assert_same_bits(sum(slots.double().split(5, 1)[:3]), values.double())


@pytest.mark.sanitize
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_groups_in_each_order_are_padded_to_the_rank(device, order):
    values = torch.randn(5, 37, 3, device=device).permute(2, 1, 0)
    stored = nans(*[(3, 37, 32)[dim] for dim in order], device=device)
    slots = stored.permute([order.index(dim) for dim in range(3)])
    _C.lora_slots(values, slots, 8, 0.5, True)
    assert_same_bits(slots, slots_of(F.pad(0.5 * values, (0, 3)), True))


@each_dtype
def test_a_single_slot_is_rounded_and_padded(device, dtype):
    values, room = torch.randn(3, 37, 5, device=device), nans(3, 37, 9, dtype=dtype, device=device)
    _C.lora_slots(values, room[..., :8], 8, 2.0, False)
    assert_same_bits(room[..., :8], F.pad(2 * values, (0, 3)).to(dtype))
    assert room[..., 8].isnan().all()


@each_dtype
@pytest.mark.parametrize("columns", [5, 8])
def test_three_terms_are_summed_without_their_padding(device, dtype, columns):
    terms, room = torch.randn(3, 37, 4, 8, device=device), nans(3, 37, 9, dtype=dtype, device=device)
    terms[:, :, 3] = terms[..., columns:] = math.nan
    _C.lora_slots(terms.flatten(2), room[..., :columns], 8, 1.7, False)
    used = terms[:, :, :3, :columns]
    exact = 1.7 * used.double()
    assert_accurate(room[..., :columns], (1.7 * used.sum(2)).to(dtype), exact.sum(2), exact.abs().sum(2))
    assert room[..., columns:].isnan().all()


def test_no_terms_give_zeros(device):
    slots = nans(7, 32, device=device)
    _C.lora_slots(torch.empty(7, 0, device=device), slots, 8, 1.0, False)
    assert not slots.any()


@pytest.mark.parametrize(
    ("terms", "slots", "rank", "message"),
    [
        (nans(3, 2), nans(3, 6), 2, "slots has 6 columns but must have at most the rank, 2, or 4 times that"),
        (nans(3, 3), nans(3, 8), 2, "terms has 3 columns but must have at most the rank, 2, or 4 times that"),
        (nans(3, 2), nans(3, 2), -2, "terms has 2 columns but must have at most the rank, -2"),
        (nans(4, 3, 2), nans(3, 8), 2, "slots has 1 groups but terms has 4"),
        (nans(3, 2), nans(3, 8, dtype=torch.float16), 2, "several slots must be bfloat16"),
    ],
)
def test_refusals(terms, slots, rank, message):
    with pytest.raises(TypeError if "bfloat16" in message else ValueError, match=re.escape(message)):
        _C.lora_slots(terms, slots, rank, 1.0, False)
