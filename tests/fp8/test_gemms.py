"""The products of FP8 codes, against float64 products of the same values."""

import re

import pytest
import torch

from fusedops.arrays.torch import DIRECT
from fusedops.kernel_config import CANDIDATES
from fusedops.ops import fp8
from tests.support.accuracy import assert_same_bits
from tests.support.fp8_kernel_checks import FORMATS, Operands, decode, each_format, offsets_of
from tests.support.gemm_draws import GROUP_SIZES
from tests.support.memory import guarded_allocations
from tests.support.ops import DTYPES, each_dtype
from tests.support.refusals import assert_refused

# Group sizes, rows past them, inputs and outputs. The last two are not for the Hopper kernel.
SHAPES = {
    "one": ((300,), 0, 400, 264),
    "each": (GROUP_SIZES, 5, 272, 136),
    "tiles": ((520, 0, 200), 140, 528, 520),
    "narrow": ((64, 65), 0, 16, 8),
    "dozens": ((0, 1, 7, 2, 0) * 8 + (130,), 3, 144, 72),
    "ragged": ((65, 0, 130), 5, 123, 131),
    "ragged outputs": ((33, 200), 0, 160, 35),
}
each_shape = pytest.mark.parametrize("shape", SHAPES)


def operands_of(shape, device, format):
    sizes, rest, inputs, outputs = SHAPES[shape]
    return Operands(sizes, inputs, outputs, device, format, rest=rest, grouped=len(sizes) > 1)


@each_shape
@each_dtype
def test_gemm(kernel_device, shape, dtype):
    turn = DTYPES.index(dtype) + list(SHAPES).index(shape)
    operands = operands_of(shape, kernel_device, list(FORMATS)[turn % 2])
    operands.check_product(dtype, biased=turn % 3 > 0, listed=turn % 3 == 2, zero_rest=turn % 4 < 2)


@each_shape
@each_dtype
def test_weight_gradient(kernel_device, shape, dtype):
    turn = DTYPES.index(dtype) + list(SHAPES).index(shape)
    operands = operands_of(shape, kernel_device, list(FORMATS)[turn % 2])
    operands.check_weight_gradient(dtype, listed=turn % 3 == 2, by_columns=turn % 4 == 3)


@each_shape
def test_accumulation(kernel_device, shape):
    operands = operands_of(shape, kernel_device, "e5m2")
    operands.check_weight_gradient(torch.float32, accumulate=True, listed=shape == "tiles", by_columns=shape == "each")


@each_dtype
@each_format
@pytest.mark.parametrize(("rows", "outputs"), [(133, 528), (256, 512), (7, 515)])
def test_a_lone_weight_that_is_large_enough_for_cublas(kernel_device, rows, outputs, format, dtype):
    """It takes neither the ragged outputs nor an fp32 bias."""
    operands = Operands([rows], 512, outputs, kernel_device, format, grouped=False)
    checked = (
        operands.check_product(dtype, biased=format == "e4m3", accumulate=format == "e5m2"),
        operands.check_weight_gradient(
            dtype, accumulate=dtype == torch.float32, listed=rows == 256, by_columns=format == "e4m3"
        ),
    )
    for first, again in checked:
        assert_same_bits(again(), first)


@pytest.mark.cuda
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=["fp32", "bf16"])
def test_lone_weights_run_on_cublas(format, dtype):
    """Our own kernels take over from a cuBLASLt that refuses, so no result would show that."""
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8 tensor cores")
    operands = Operands([1000], 1024, 1024, "cuda", format, grouped=False)
    checked = (
        operands.check_product(dtype, biased=dtype != torch.float32),
        operands.check_product(dtype, accumulate=True),
        operands.check_weight_gradient(dtype),
        operands.check_weight_gradient(dtype, accumulate=dtype == torch.float32, by_columns=True),
    )
    for _, again in checked:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            again()
            torch.cuda.synchronize()
        names = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        assert any(re.search("nvjet|cutlass|xmma", name) for name in names), names


@pytest.mark.cuda
def test_cublas_waits_for_the_scale_of_the_cast_before_it():
    """A cast lets the next kernel start early, and in a graph nothing else holds that kernel back."""
    x, weight = ones("cuda", (128, 512), (512, 512))
    codes = fp8.cast_weight(DIRECT, weight, None)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fp8.gemm(DIRECT, *fp8.cast(DIRECT, x, None, None)[::2], *codes[::2], None, x.dtype)
    for power in range(20):
        x.fill_(2**power)
        graph.replay()
        assert (y == 512 * 2**power).all()


def test_long_sums(kernel_device):
    Operands([40], 8208, 64, kernel_device).check_product(torch.float32, biased=True)
    Operands([8200], 48, 64, kernel_device, "e5m2").check_weight_gradient(torch.float32, accumulate=True)


@pytest.mark.parametrize("shape", ["each", "tiles"])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=["fp32", "bf16"])
def test_every_configuration_gives_the_same_bits(device, shape, dtype):
    operands = operands_of(shape, device, "e5m2")
    for first, again in (operands.check_product(dtype, biased=True), operands.check_weight_gradient(dtype)):
        for config in CANDIDATES:
            assert_same_bits(again(config=config), first, name=str(config))


@each_format
def test_every_pair_of_codes(kernel_device, format):
    codes = torch.zeros(256, 16, dtype=torch.uint8)
    codes[:, 5] = torch.arange(256)
    ours, one = codes.to(kernel_device), torch.ones(1, device=kernel_device)
    y = fp8.gemm(DIRECT, ours, one, ours[None], one, None, torch.float32, x_format=format)
    expected = decode(codes[:, 5, None], format) * decode(codes[:, 5], "e4m3")
    torch.testing.assert_close(y.cpu(), expected, atol=0, rtol=0, equal_nan=True)


def test_scales_whose_product_underflows(kernel_device):
    codes = torch.full((16, 16), 0x78, dtype=torch.uint8, device=kernel_device)  # 2^15 in E5M2, and 2^8 in E4M3
    scale = torch.full((1,), 2.0**-76, device=kernel_device)
    y = fp8.gemm(DIRECT, codes, scale, codes[None], scale, None, torch.float32, x_format="e5m2")
    assert (y == 2.0**-125).all()


def multiply_casts(x, weight, dy, offsets):
    """(y, dx, dweight)."""
    x_cast, weights = (
        fp8.cast(DIRECT, x, offsets, None, transposed=True),
        fp8.cast_weight(DIRECT, weight, None, transposed=True),
    )
    dy_cast = fp8.cast(DIRECT, dy, offsets, None, None, "e5m2", transposed=True)
    return (
        fp8.gemm(DIRECT, *x_cast[::2], *weights[::2], offsets, x.dtype),
        fp8.gemm(DIRECT, *dy_cast[::2], *weights[1:], offsets, x.dtype, x_format="e5m2"),
        fp8.weight_gradient(DIRECT, *dy_cast[1:], *x_cast[1:], offsets, len(x), DIRECT.empty_like(weight)),
    )


def ones(device, *shapes):
    return [torch.ones(shape, dtype=torch.bfloat16, device=device) for shape in shapes]


@pytest.mark.parametrize(("inputs", "outputs"), [(17, 5), (136, 24)])
def test_casts_of_ones(kernel_device, inputs, outputs):
    operands = ones(kernel_device, (3, inputs), (3, outputs, inputs), (3, outputs))
    with guarded_allocations():
        y, dx, dweight = multiply_casts(*operands, offsets_of([2, 0, 1], kernel_device))
    assert (y == inputs).all()
    assert (dx == outputs).all()
    assert [part.unique().tolist() for part in dweight] == [[2], [0], [1]]


def test_no_rows(kernel_device):
    operands = ones(kernel_device, (0, 16), (2, 32, 16), (0, 32))
    with guarded_allocations():
        y, dx, dweight = multiply_casts(*operands, offsets_of([0, 0], kernel_device))
    assert (y.shape, dx.shape) == ((0, 32), (0, 16))
    assert (dweight == 0).all()


@pytest.mark.parametrize("ends", [(50, 20, 200), (-1, 50, 200), (50, 100, 201), (-5000, 2**40, 7)])
def test_bad_offsets(kernel_device, ends):
    operands = Operands([50, 50, 100], 144, 136, kernel_device)
    calls = operands.check_product(torch.bfloat16)[1], operands.check_weight_gradient(torch.float32)[1]
    operands.offsets.copy_(torch.tensor(ends).clamp(max=2**31 - 1))
    assert all(again().isnan().all() for again in calls)
    with guarded_allocations():
        arrays = ones(kernel_device, (200, 144), (3, 136, 144), (200, 136))
        assert all(each.isnan().all() for each in multiply_casts(*arrays, torch.tensor(ends, device=kernel_device)))


@pytest.mark.cuda
def test_a_graph_follows_new_offsets():
    arrays = [torch.randn(shape, device="cuda").bfloat16() for shape in [(300, 144), (2, 136, 144), (300, 136)]]
    offsets, graph = offsets_of([150, 150], "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = multiply_casts(*arrays, offsets)
    offsets[0] = 0
    graph.replay()
    for ours, expected in zip(results, multiply_casts(*arrays, offsets), strict=True):
        assert_same_bits(ours, expected)


def test_refusals():
    codes, one = torch.zeros(16, 256, dtype=torch.uint8), torch.ones(1)
    operands = DIRECT, codes, one, codes, one, None
    for rows in (-1, 127, 256, 2**63 - 1):
        assert_refused(fp8.weight_gradient, (*operands, rows, torch.empty(16, 16)), "places", ValueError)
    narrow = torch.empty(16, 16, dtype=torch.bfloat16)
    assert_refused(fp8.weight_gradient, (*operands, 128, narrow), "dweight", TypeError, accumulate=True)
    product = DIRECT, codes, one, codes[None], one, None, one.dtype
    assert_refused(fp8.gemm, product, "zero_rest", ValueError, accumulate=True, zero_rest=True)
    two = one.expand(2)
    assert_refused(fp8.gemm, (DIRECT, codes, two, codes.expand(2, -1, -1), two, None, one.dtype), "offsets", ValueError)
