"""The delta rule's kernels at every number of boxes, with more chunks than stages and a ragged end."""

import pytest
import torch

from tests.sanitize.checks import MARKS, check_on
from tests.support.gated_delta_rule import DECAY_GATE, GATED_DELTA_RULE, repeating, sample, sample_packed

pytestmark = MARKS


@pytest.mark.parametrize(("width", "v_width"), [(9, 11), (56, 120), (120, 136), (184, 56), (248, 248)])
def test_chunks(kernel_device, width, v_width):
    for make in (sample, sample_packed):
        inputs = make(275, width, torch.bfloat16, v_width=v_width, sequences=1, heads=3, key_heads=1)
        check_on(kernel_device, GATED_DELTA_RULE, inputs, normalize_qk=True, keeps_state=make is sample)


@pytest.mark.parametrize(("width", "v_width", "heads"), [(8, 8, 1), (120, 120, 2), (248, 136, 1)])
def test_split_chunks(kernel_device, width, v_width, heads):
    inputs = repeating(330, width, torch.bfloat16, v_width=v_width, heads=heads, key_heads=1)
    check_on(kernel_device, GATED_DELTA_RULE, inputs, normalize_qk=True)


def test_the_recurrence(kernel_device):
    check_on(kernel_device, GATED_DELTA_RULE, sample_packed(11, 40, v_width=136), normalize_qk=True)
    check_on(kernel_device, GATED_DELTA_RULE, sample(11, 40, v_width=136), keeps_state=True)


def test_the_decay_gate(kernel_device):
    check_on(kernel_device, DECAY_GATE, DECAY_GATE.sample(555, 7, torch.bfloat16))
