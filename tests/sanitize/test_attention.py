"""Attention's kernels at every width that has its own, with several steps and a ragged end."""

import pytest
import torch

from tests.sanitize.checks import MARKS, check_on
from tests.support.attention import ATTENTION, sample, sample_packed

pytestmark = MARKS


@pytest.mark.parametrize(("width", "v_width"), [(9, 11), (56, 56), (120, 120), (184, 120), (248, 248), (504, 504)])
def test_attention(kernel_device, width, v_width):
    for make in (sample, sample_packed):
        check_on(kernel_device, ATTENTION, make(211, width, torch.bfloat16, v_width=v_width), causal=True)
