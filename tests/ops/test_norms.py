"""What holds for every norm: all row widths, long sums and extreme values."""

import dataclasses
import math

import pytest
import torch

from tests.support import references
from tests.support.accuracy import assert_same_bits
from tests.support.draws import VECTOR_WIDTHS
from tests.support.ops import (
    ADD_RMS_NORM,
    LAYER_NORM,
    NORMS,
    POLY_NORM,
    RMS_NORM,
    check,
    each_dtype,
    each_of,
    each_size,
)

each_norm = each_of(NORMS)


def _poly_norm_in_fp32(x, weight, bias):
    return references.poly_norm(*map(references.widen, (x, weight, bias))).to(x.dtype)


# In 16 bits the plain formula overflows on large values, and would excuse any answer.
STRICT_POLY_NORM = dataclasses.replace(POLY_NORM, reference=_poly_norm_in_fp32)


def scaled_sample(op, scale, size, dtype, device):
    inputs = op.sample(*size, dtype, device)
    for name in inputs.keys() - op.parameters:
        inputs[name].detach().mul_(scale)
    return inputs


@pytest.mark.cuda
@each_norm
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("width", VECTOR_WIDTHS)
def test_every_width_with_more_rows_than_the_gpu_holds_at_once(op, dtype, width):
    shapes = {name: tensor.shape for name, tensor in op.sample(1, width).items()}
    rows = 2**23 // width + 3
    inputs = {
        name: torch.randn(shape if name in op.parameters else (rows, width), dtype=dtype, device="cuda")
        for name, shape in shapes.items()
    }
    check(op, {name: tensor.requires_grad_() for name, tensor in inputs.items()})


@each_norm
@pytest.mark.parametrize("width", [1, 2, 3])
def test_very_narrow_rows(device, op, width):
    check(op, op.sample(300, width, device=device), eps=0.1)


@each_norm
@each_dtype
@pytest.mark.parametrize("size", [(20011, 8), (2, 70000)], ids=["many_rows", "long_rows"])
def test_long_sums_of_one_sign(kernel_device, op, dtype, size):
    """Such a sum stalls if it is kept in 16 bits, and drifts in fp32 if it is taken one term at a time."""
    inputs = op.sample(*size, dtype, kernel_device)
    inputs["x"].detach().abs_()
    outputs = 2 if op is ADD_RMS_NORM else 1
    check(op, inputs, [(torch.rand(size) / 8).to(kernel_device, dtype) for _ in range(outputs)])


@each_of([RMS_NORM, ADD_RMS_NORM, LAYER_NORM])
@each_dtype
@each_size
def test_extreme_values(kernel_device, op, dtype, size):
    for scale in (0.0, 1e-20, 1e-3, 5e3, 1e15):
        if scale < torch.finfo(dtype).max:
            check(op, scaled_sample(op, scale, size, dtype, kernel_device))


@each_dtype
@each_size
def test_extreme_values_in_poly_norm(kernel_device, dtype, size):
    for scale in (0.0, 1e-20, 1e-2, 30.0, 5e3):
        check(STRICT_POLY_NORM, scaled_sample(POLY_NORM, scale, size, dtype, kernel_device))


@each_norm
@each_dtype
@each_size
def test_nan_stays_in_its_row(kernel_device, op, dtype, size):
    inputs = op.sample(*size, dtype, kernel_device)
    clean = op.fused(*inputs.values())
    inputs["x"].detach()[2, 5] = math.nan
    ours = check(op, inputs).ours
    assert ours["out0"][2].isnan().all() and ours["dx"][2].isnan().all()
    others = [row for row in range(size[0]) if row != 2]
    assert_same_bits(ours["out0"][others], (clean[0] if op is ADD_RMS_NORM else clean)[others])
