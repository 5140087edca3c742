"""The activations, RoPE and the norms."""

import torch

from tests.sanitize.checks import MARKS, check_on
from tests.support import references
from tests.support.ops import (
    ADD_RMS_NORM,
    NORM_ROPE,
    NORMS,
    PACKED,
    RMS_NORM,
    ROPE,
    each_dtype,
    each_of,
    gated,
    randn,
)

pytestmark = MARKS


def frozen(inputs, names):
    return {**inputs, **{name: inputs[name].detach() for name in names}}


@each_dtype
def test_activations(kernel_device, dtype):
    for activation in references.ACTIVATIONS:
        op = gated(activation)
        inputs = op.sample(5, 264, dtype)
        check_on(kernel_device, op, inputs)
        check_on(kernel_device, op, {**inputs, "up": None})
    for width in (41, 2056):
        check_on(kernel_device, PACKED, PACKED.sample(7, width, dtype))
    for name in ("gate", "up"):
        check_on(kernel_device, op, frozen(inputs, [name]))


@each_dtype
def test_rope(kernel_device, dtype):
    for head_dim, rotary in ((128, 128), (80, 32), (41, 42)):
        for interleaved in (False, True):
            for table_dtype, compute_in_fp32 in ((dtype, False), (torch.float32, False), (torch.float32, True)):
                tables = {name: torch.randn(2, 5, rotary).to(table_dtype) for name in ("cos", "sin")}
                inputs = ROPE.sample(5, head_dim, dtype) | tables
                check_on(kernel_device, ROPE, inputs, interleaved=interleaved, compute_in_fp32=compute_in_fp32)
    for name in "qk":
        check_on(kernel_device, ROPE, frozen(ROPE.sample(5, 64, dtype), [name]))


@each_dtype
def test_norm_rope(kernel_device, dtype):
    for head_dim, rotary, interleaved in ((128, 128, False), (72, 32, False), (256, 64, True), (41, 42, False)):
        for table_dtype, weight_dtype in ((dtype, dtype), (torch.float32, dtype), (torch.float32, torch.float32)):
            inputs = NORM_ROPE.sample(5, head_dim, dtype)
            inputs |= {name: torch.randn(2, 5, rotary).to(table_dtype) for name in ("cos", "sin")}
            inputs |= {name: randn(head_dim, weight_dtype) for name in NORM_ROPE.parameters}
            check_on(kernel_device, NORM_ROPE, inputs, interleaved=interleaved)
    inputs = NORM_ROPE.sample(35, 64, dtype)
    check_on(kernel_device, NORM_ROPE, inputs, offset=1.0, weight_in_fp32=True, compute_in_fp32=True)
    for names in (["q", "q_weight"], ["k", "q_weight"], NORM_ROPE.parameters):
        check_on(kernel_device, NORM_ROPE, frozen(inputs, names))


@each_of(NORMS)
@each_dtype
def test_norms_at_each_width(kernel_device, op, dtype):
    for width in (8, 41, 72, 128, 256, 264, 576, 1032, 2048, 2880, 5120, 8192, 16384, 16392):
        check_on(kernel_device, op, op.sample(35 if width < 512 else 3, width, dtype))


@each_of(NORMS)
def test_norms_with_mixed_dtypes_and_frozen_inputs(kernel_device, op):
    for width in (72, 2880):
        inputs = op.sample(9, width, torch.bfloat16)
        check_on(kernel_device, op, inputs | {name: randn(inputs[name].shape) for name in op.parameters})
        check_on(kernel_device, op, frozen(inputs, op.parameters))
        check_on(kernel_device, op, frozen(inputs, inputs.keys() - op.parameters))
        if op in (RMS_NORM, ADD_RMS_NORM):
            check_on(kernel_device, op, inputs, offset=1.0, weight_in_fp32=True)
            check_on(kernel_device, op, {**inputs, "weight": None})


@each_of(NORMS)
def test_norms_with_several_rows_for_each_persistent_block(kernel_device, op):
    """Shared memory that is reused from one row to the next is where a barrier goes missing."""
    check_on(kernel_device, op, op.sample(1100, 2056, torch.bfloat16))
