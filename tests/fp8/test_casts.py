"""The FP8 conversions and the casts with a scale for each group."""

import math

import numpy as np
import pytest
import torch

from fusedops.arrays import backend_of
from fusedops.arrays.torch import DIRECT
from fusedops.ops import fp8
from tests.support.accuracy import assert_same_bits
from tests.support.fp8_kernel_checks import (
    FORMATS,
    POISON,
    check_arranging,
    check_cast,
    check_dequantizing,
    check_weight_cast,
    decode,
    each_format,
    encode,
    offsets_of,
)
from tests.support.gemm_draws import GROUP_SIZES, GemmDraw
from tests.support.memory import guarded_allocations
from tests.support.ops import DTYPES, each_dtype, each_half_dtype
from tests.support.refusals import assert_refused


@each_format
@each_half_dtype
def test_every_16_bit_value(kernel_device, format, dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype).view(256, 256)
    codes = check_cast(x.to(kernel_device), None, torch.ones(1, device=kernel_device), format).codes.cpu()
    largest = torch.finfo(FORMATS[format]).max
    in_range, beyond = x.abs() <= largest, x.abs() > largest
    assert torch.equal(codes[in_range], x[in_range].to(FORMATS[format]).view(torch.uint8))
    assert torch.equal(decode(codes, format)[beyond], x[beyond].float().sign() * largest)
    assert torch.equal(decode(codes, format).isnan(), x.isnan())


@each_format
def test_fp32_is_rounded_once(kernel_device, format):
    values = decode(torch.arange(128, dtype=torch.uint8), format).nan_to_num(0, 0)
    ties = (values + values.roll(1)) / 2
    x = torch.stack([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)])
    check_cast(torch.cat([x, -x]).to(kernel_device), None, torch.ones(1, device=kernel_device), format)


@each_format
@each_dtype
def test_every_code(kernel_device, format, dtype):
    check_dequantizing(torch.arange(256, device=kernel_device).byte().view(1, 16, 16), dtype, format)


def drawn_scaling(draw, groups):
    """(scales, options), the scales being for each group, broadcast, single or current."""
    each = draw.place(torch.rand(groups) * 200 + 0.5, torch.float32)
    scales = draw.choice([each, each, each[:1].expand(groups), each[:1], None, None])
    codes, transposed = draw.choice([(True, True)] * 4 + [(True, False), (False, True), (False, False)])
    return scales, {"shared": draw.chance(0.25), "codes": codes, "transposed": transposed}


@pytest.mark.parametrize("seed", range(45))
def test_rows(kernel_device, seed):
    draw = GemmDraw(seed, kernel_device)
    x, gather = draw.operand(draw.inputs, draw.chance(0.4))
    scales, options = drawn_scaling(draw, len(draw.sizes))
    check_cast(x, draw.offsets(), scales, draw.choice(list(FORMATS)), gather=gather, **options)


@pytest.mark.parametrize("seed", range(27))
def test_weights(kernel_device, seed):
    draw = GemmDraw(seed, kernel_device)
    groups, format = draw.choice((1, 3, 5)), draw.choice(list(FORMATS))
    weight = draw.place(torch.randn(groups, draw.outputs, draw.inputs), either_order=True)
    scales, options = drawn_scaling(draw, groups)
    check_weight_cast(weight, scales, format, listed=draw.chance(0.5), **options)
    codes = draw.place(torch.randint(256, weight.shape), torch.uint8, either_order=True)
    check_arranging(codes, listed=draw.chance(0.5))
    check_dequantizing(codes, draw.dtype, format)


def test_many_bands_of_tiles(kernel_device):
    x = torch.randn(4700, 264).to(kernel_device, torch.bfloat16)
    check_cast(x, offsets_of([2100, 0, 256, 2300], kernel_device), None, "e5m2")
    check_cast(x, None, None, "e4m3")
    check_weight_cast(x.view(2, -1, 264), None, "e4m3")


@each_dtype
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("rows", "columns"), [(40, 17), (4700, 1160)])  # The larger has more tiles than the grid.
def test_only_cold_scales_come_from_the_values(kernel_device, dtype, shared, rows, columns):
    x = (torch.randn(rows, columns) * 100).to(kernel_device, dtype)
    x[-1, -1] = 3000
    scales, sizes = torch.tensor([0, 0, 0.5, 0], device=kernel_device), [rows // 2, 0, 7, rows // 2 - 7]
    gather = torch.randperm(rows, device=kernel_device) if shared else None
    check_cast(x, offsets_of(sizes, kernel_device), scales, "e5m2", shared=shared, gather=gather)
    check_weight_cast(x.view(4, -1, columns), scales, "e4m3", shared=shared, listed=shared)
    check_cast(x, None, scales[:1], "e4m3")


def test_a_broadcast_gradient(kernel_device):
    dy = torch.full((), 0.3, device=kernel_device).expand(150, 136)
    check_cast(dy, offsets_of([20, 130], kernel_device), None, "e5m2")


@pytest.mark.parametrize("shape", [(0, 16), (16, 0), (0, 0)])
def test_nothing_to_cast(kernel_device, shape):
    x = torch.empty(shape, device=kernel_device)
    check_cast(x, offsets_of([0, len(x)], kernel_device), None, "e4m3")
    check_cast(x, None, torch.ones(1, device=kernel_device), "e4m3")
    check_weight_cast(x[None], None, "e4m3")


@pytest.mark.parametrize("odd", [math.inf, -math.inf, math.nan, 0.0, 1e-38])
def test_current_scaling_of_an_extreme_group(kernel_device, odd):
    x = torch.randn(20, 16)
    x[:10], x[3, 5] = 0, odd
    result = check_cast(x.to(kernel_device), offsets_of([10, 10], kernel_device), None, "e4m3")
    assert result.inverse_scales.isfinite().tolist() == [math.isfinite(odd), True]


@pytest.mark.parametrize("ends", [(50, 20, 200), (-1, 50, 200), (50, 100, 201), (-5000, 2**40, 7)])
@pytest.mark.parametrize("current", [False, True])
def test_bad_offsets(kernel_device, ends, current):
    x, offsets = torch.randn(200, 64, device=kernel_device), torch.tensor(ends, device=kernel_device)
    amax = torch.zeros(3, device=kernel_device)
    with guarded_allocations():
        result = fp8.cast(DIRECT, x, offsets, None if current else amax + 1, amax, transposed=True)
    assert (result.codes == POISON).all()
    assert (result.transposed == POISON).all()
    assert result.inverse_scales.isnan().all()
    assert (amax == 0).all()


def test_a_cast_keeps_the_scale_that_it_was_made_with(device):
    x, scales, amax = (
        torch.full((1, 16), 2.0, device=device),
        torch.ones(1, device=device),
        torch.zeros(1, device=device),
    )
    first = fp8.cast(DIRECT, x, None, scales, amax)
    fp8.update_scales(DIRECT, amax, torch.zeros(1, 4, device=device), scales)
    second = fp8.cast(DIRECT, x, None, scales, amax)
    assert first.inverse_scales.item() == 1
    assert second.inverse_scales.item() == pytest.approx(1 / 224)
    assert (decode(first.codes, "e4m3") == 2).all()
    assert (decode(second.codes, "e4m3") == 448).all()


@pytest.mark.parametrize("current", [False, True])
def test_an_infinity_is_passed_on_in_its_groups_inverse_scale(kernel_device, current):
    x, offsets = torch.tensor([[448.0], [math.inf]], device=kernel_device), torch.tensor([1, 2], device=kernel_device)
    scales, amax, history = x.new_ones(2), x.new_zeros(2), x.new_zeros(2, 4)
    inverse_scales = fp8.cast(DIRECT, x, offsets, None if current else scales, amax).inverse_scales
    if not current:
        fp8.update_scales(DIRECT, amax, history, scales, inverse_scales=inverse_scales)
    assert_same_bits(inverse_scales.cpu(), torch.tensor([1, math.nan]))
    assert scales.tolist() == [1, 1]


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=["fp32", "bf16"])
def test_codes_that_are_not_padded(kernel_device, dtype):
    weight = torch.randn(2, 24, 40).to(kernel_device, dtype)
    with guarded_allocations():
        out = fp8.Cast(DIRECT.empty(weight, weight.shape, torch.uint8), None, DIRECT.empty(weight, [2], torch.float32))
        fp8.cast_weight(DIRECT, weight, torch.ones(2, device=kernel_device), out=out)
    assert_same_bits(out.codes.cpu(), encode(weight, 1, "e4m3"))


def test_numpy():
    x, offsets = torch.randn(sum(GROUP_SIZES), 17), offsets_of(GROUP_SIZES, "cpu")
    result = fp8.cast(backend_of(x.numpy()), x.numpy(), offsets.numpy(), None)
    assert isinstance(result.codes, np.ndarray)
    assert_same_bits(torch.from_numpy(result.codes), check_cast(x, offsets, None, "e4m3").codes)


def test_refusals():
    x, offsets, three = torch.randn(8, 16), torch.tensor([4, 8]), torch.ones(3)
    assert "2 groups" in assert_refused(fp8.cast, (DIRECT, x, offsets, three), "scales", ValueError)
    assert_refused(fp8.cast, (DIRECT, x, offsets, None, three), "amax", ValueError)
    assert_refused(fp8.cast, (DIRECT, x, offsets, None, None, "e3m4"), "format", ValueError)
    out = fp8.Cast(torch.empty(8, 32, dtype=torch.uint8), None, three[:1])
    assert_refused(fp8.cast_weight, (DIRECT, x, None), "codes", ValueError, out=out)


@pytest.mark.cuda
def test_offsets_past_32_bits():
    x = torch.ones(1, 4096, dtype=torch.bfloat16, device="cuda").expand(2**19 + 1, -1)
    result = fp8.cast(DIRECT, x, None, torch.ones(1, device="cuda"), transposed=True)
    one = encode(torch.ones(()), 1, "e4m3").item()
    assert (result.codes[-2:] == one).all()
    assert result.transposed[-1, -129:].tolist() == [one] * 2 + [0] * 127
