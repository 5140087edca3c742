"""The test helpers reject what they are there to reject."""

import math

import pytest
import torch

from fusedops.arrays.torch import DIRECT
from tests.support.accuracy import assert_accurate, assert_same_bits
from tests.support.memory import guarded_allocations


@pytest.fixture
def exact():
    return torch.randn(4096, dtype=torch.float64)


def test_eager_itself_passes(exact):
    assert_accurate(exact.bfloat16(), exact.bfloat16(), exact)


def test_a_small_error_everywhere_fails_as_a_norm(exact):
    exact[0] = 8
    with pytest.raises(AssertionError, match="norm"):
        assert_accurate((exact + 0.03).bfloat16(), exact.bfloat16(), exact)


@pytest.mark.parametrize(("error", "message"), [(0.2, "worst element"), (math.nan, "nan"), (math.inf, "inf")])
def test_one_wrong_element_fails(exact, error, message):
    ours = exact.bfloat16()
    ours[7] += error
    with pytest.raises(AssertionError, match=message):
        assert_accurate(ours, exact.bfloat16(), exact)


def test_a_swallowed_nan_fails(exact):
    ours = exact.float()
    exact[7] = math.nan
    with pytest.raises(AssertionError, match="1 of 4096"):
        assert_accurate(ours, exact.float(), exact)


def test_terms_raise_the_floor_by_fp32_s_eps(exact):
    ours = (exact + 1e-5).float()
    assert_accurate(ours, exact.float(), exact, torch.full_like(exact, 100))
    with pytest.raises(AssertionError):
        assert_accurate(ours, exact.float(), exact, torch.full_like(exact, 50))


def test_the_sign_of_zero_is_a_bit():
    with pytest.raises(AssertionError):
        assert_same_bits(torch.tensor([0.0]), torch.tensor([-0.0]))


@pytest.mark.parametrize(("index", "message"), [(-1, "before"), (4, "past")])
def test_guards_notice_a_stray_write(index, message):
    with pytest.raises(AssertionError, match=message), guarded_allocations():
        output = DIRECT.empty_like(torch.zeros(4))
        assert output.isnan().all()
        output.as_strided((1,), (1,), output.storage_offset() + index).zero_()
