"""The MXFP8 casts."""

import math

import pytest
import torch

from fusedops.arrays.torch import DIRECT
from fusedops.ops import fp8
from tests.support.accuracy import assert_same_bits
from tests.support.fp8_kernel_checks import FORMATS, check_block_codes, check_rounding, check_weight_rounding
from tests.support.gemm_draws import GemmDraw
from tests.support.memory import guarded_allocations


def uneven(*shape):
    """Neighbouring blocks then differ in scale, and some values are subnormal codes."""
    return torch.randn(shape) * 2.0 ** torch.randint(-9, 5, (shape[-2], 1)) * 2.0 ** torch.randint(-9, 5, shape[-1:])


@pytest.mark.parametrize("seed", range(24))
def test_rows(kernel_device, seed):
    draw = GemmDraw(seed, kernel_device)
    x, gather = draw.operand(draw.inputs, draw.chance(0.4))
    x.mul_(uneven(*x.shape).to(x))
    check_rounding(x, draw.offsets(), draw.other_dtype(), draw.choice(list(FORMATS)), gather=gather)


@pytest.mark.parametrize("seed", range(18))
def test_weights(kernel_device, seed):
    draw = GemmDraw(seed, kernel_device)
    weight = draw.place(uneven(draw.choice((1, 3)), draw.outputs, draw.inputs), either_order=True)
    format = draw.choice(list(FORMATS))
    check_weight_rounding(weight, draw.other_dtype(), format, listed=draw.chance(0.5))
    check_block_codes(weight[0], format)


def test_the_scale_is_the_least_that_does_not_saturate(kernel_device):
    amaxes = [448, 449, 224, 225, 1, 0, 2.0**-130, 2.0**127, math.inf, math.nan]
    matrix = torch.tensor(amaxes, device=kernel_device)[:, None].repeat(1, 32)
    codes, exponents = fp8.quantize_blocks(DIRECT, matrix)
    assert exponents.flatten().tolist() == [127, 128, 126, 127, 119, 0, 0, 246, 255, 255]
    expected = torch.tensor([448, 448, 224, 224, 1, 0, 2.0**-130, 2.0**127, math.nan, math.nan])
    assert_same_bits(fp8.dequantize_blocks(DIRECT, codes, exponents, torch.float32)[:, 0].cpu(), expected)
    assert_same_bits(fp8.round_blocks(DIRECT, matrix, None, torch.float32)[0][:, 0].cpu(), expected)


@pytest.mark.parametrize("odd", [math.inf, math.nan])
def test_a_value_that_is_not_finite_spoils_only_its_blocks(kernel_device, odd):
    x = torch.randn(96, 96, device=kernel_device)
    x[40, 70] = odd
    by_rows, by_columns = fp8.round_blocks(DIRECT, x, None, torch.bfloat16, along_columns=True)
    assert (~by_rows.isfinite()).nonzero().tolist() == [[40, column] for column in range(64, 96)]
    assert (~by_columns.isfinite()).nonzero().tolist() == [[row, 70] for row in range(32, 64)]


def test_either_direction_alone(kernel_device):
    x = uneven(70, 136).to(kernel_device)
    both = fp8.round_blocks(DIRECT, x, None, torch.bfloat16, along_columns=True)
    assert_same_bits(fp8.round_blocks(DIRECT, x, None, torch.bfloat16)[0], both[0])
    assert_same_bits(
        fp8.round_blocks(DIRECT, x, None, torch.bfloat16, along_rows=False, along_columns=True)[1], both[1]
    )


@pytest.mark.parametrize("ends", [(50, 20, 200), (-5000, 2**40, 7)])
def test_bad_offsets(kernel_device, ends):
    x, offsets = torch.randn(200, 64, device=kernel_device), torch.tensor(ends, device=kernel_device)
    with guarded_allocations():
        assert all(each.isnan().all() for each in fp8.round_blocks(DIRECT, x, offsets, x.dtype, along_columns=True))
