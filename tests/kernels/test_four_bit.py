"""The kernels that decode and encode weights of four bits, against bitsandbytes."""

import itertools
import math
import re

import bitsandbytes.functional as bnb
import pytest
import torch
import torch.nn.functional as F

from fusedops import _C
from fusedops.arrays.torch import DIRECT
from fusedops.ops.four_bit import FourBit, decoded, encoded
from tests.support.accuracy import assert_same_bits
from tests.support.memory import guarded_allocations
from tests.support.ops import each_dtype

BLOCKS = (32, 64, 128, 256, 512, 1024, 2048, 4096)  # All that bitsandbytes has.
NF4_ZERO = 7
each_format = pytest.mark.parametrize("format", ["nf4", "fp4"])
once_and_twice = pytest.mark.parametrize("twice", [False, True], ids=["once", "twice"])


@pytest.fixture(autouse=True)
def _uncompiled():
    """On the CPU, bitsandbytes would compile its kernels for each shape."""
    with torch.compiler.set_stance("force_eager"):
        yield


def levels_of(format):
    levels = bnb.get_4bit_type(format, "cpu")
    if format == "fp4":
        levels[8] = -0.0  # as in its CUDA kernel
    return levels


def nibbles_of(codes):
    return torch.stack([codes >> 4, codes & 15], 1).flatten().long()


def as_four_bit(codes, state):
    if state.nested:
        scales = state.state2.absmax, state.absmax, state.state2.code, state.offset
    else:
        scales = state.absmax, None, None, None
    blocks = state.blocksize, state.state2.blocksize if state.nested else 0
    return FourBit(codes.flatten(), *scales, *blocks, state.quant_type, tuple(state.shape), state.dtype)


def drawn_weight(count, format, twice, dtype, block=8, scale_block=16):
    """Any codes, on the CPU."""
    blocks = -(-count // block)
    codes, scale_codes = (torch.randint(256, (size,), dtype=torch.uint8) for size in (-(-count // 2), blocks))
    if twice:
        scales = torch.rand(-(-blocks // scale_block)), scale_codes, torch.randn(256), torch.rand(())
    else:
        scales = torch.rand(blocks).to(dtype), None, None, None
    return FourBit(codes, *scales, block, scale_block, format, (count,), dtype)


def reference(weight):
    scales, place = weight.scales.float(), torch.arange(math.prod(weight.shape))
    if weight.scale_codes is not None:
        outer = scales[torch.arange(len(weight.scale_codes)) // weight.scale_block]
        scales = weight.scale_levels[weight.scale_codes.long()] * outer + weight.scale_offset
    return (levels_of(weight.format)[nibbles_of(weight.codes)[place]] * scales[place // weight.block]).to(weight.dtype)


def spread(vector, device, start, step):
    """(a copy, the buffer that it is a slice of). The rest of the buffer is 77."""
    buffer = torch.full((start + step * len(vector) + 16,), 77, dtype=vector.dtype, device=device)
    return buffer[start::step][: len(vector)].copy_(vector), buffer


@each_format
@once_and_twice
@each_dtype
def test_decoding_gives_the_bits_of_bitsandbytes(kernel_device, format, twice, dtype):
    cases = [(block, shape) for block in BLOCKS for shape in ((3, 4096), (37, 131))]
    for block, shape in [*cases, (64, (3, 3)), (64, (130, 258)), (64, (3, 20, 320))]:
        values = (torch.randn(shape) * torch.rand(shape[0], *[1] * (len(shape) - 1))).to(kernel_device, dtype)
        codes, state = bnb.quantize_4bit(values, blocksize=block, compress_statistics=twice, quant_type=format)
        with guarded_allocations():
            ours = decoded(DIRECT, as_four_bit(codes, state))
        expected = bnb.dequantize_4bit(codes, state)
        if kernel_device == "cpu":  # There, the sign of FP4's zero depends on the shape and the processor.
            ours, expected = ours + 0.0, expected + 0.0
        assert_same_bits(ours, expected, name=f"{shape} in blocks of {block}")


@pytest.mark.sanitize
@each_format
@once_and_twice
@each_dtype
def test_every_code_at_each_length(kernel_device, format, twice, dtype):
    """The lengths lie around a packet, and around the packets of a CUDA block."""
    for count in (0, 1, 7, 8, 9, 2055, 8192, 8201):
        weight = drawn_weight(count, format, twice, dtype)
        moved = FourBit(*(each.to(kernel_device) if torch.is_tensor(each) else each for each in weight))
        assert_same_bits(decoded(DIRECT, moved).cpu(), reference(weight), name=f"{count} values")


@once_and_twice
@each_dtype
def test_decoding_unaligned_and_strided_arrays(kernel_device, twice, dtype):
    weight, layouts = drawn_weight(2055, "nf4", twice, dtype), [(0, 1), (1, 1), (4, 1), (0, 3)]
    for read, written in itertools.product(layouts, layouts):
        arrays = [each if each is None else spread(each.reshape(-1), kernel_device, *read)[0] for each in weight[:5]]
        values, buffer = spread(torch.zeros(2055, dtype=dtype), kernel_device, *written)
        _C.four_bit_decode(*arrays, *weight[5:8], values)
        assert_same_bits(buffer.cpu(), spread(reference(weight), "cpu", *written)[1], name=f"{read} to {written}")


@once_and_twice
def test_codes_and_scales_may_be_longer_than_the_values(kernel_device, twice):
    weight = drawn_weight(1000, "nf4", twice, torch.bfloat16)
    moved = FourBit(*(each.to(kernel_device) if torch.is_tensor(each) else each for each in weight))
    with guarded_allocations():
        ours = decoded(DIRECT, moved._replace(shape=(3, 67)))
    assert_same_bits(ours.cpu(), reference(weight)[:201].view(3, 67))


@pytest.mark.sanitize
@each_dtype
@pytest.mark.parametrize("count", [1, 63, 64, 65, 8257])
def test_encoding_picks_the_nearest_level(kernel_device, dtype, count):
    values = torch.randn(count).to(dtype)
    weight = encoded(DIRECT, values.to(kernel_device))
    blocks = F.pad(values, (0, -count % 64)).view(-1, 64)
    assert_same_bits(weight.scales.cpu(), blocks.abs().amax(1))
    assert len(weight.codes) == -(-count // 2)
    codes = nibbles_of(weight.codes.cpu())
    ratios = (blocks.double() / blocks.abs().amax(1, keepdim=True)).flatten()[: len(codes)]
    distances = (ratios[:, None] - levels_of("nf4")).abs()
    # The ratio and the midpoint of two levels are each rounded to fp32.
    assert (distances.gather(1, codes[:, None])[:, 0] <= distances.amin(1) + 2 * torch.finfo().eps).all()


@each_dtype
def test_encoding_unaligned_and_strided_arrays(kernel_device, dtype):
    values = torch.randn(333).to(dtype)
    expected = encoded(DIRECT, values)[:2]
    for layout in ((0, 1), (1, 1), (1, 3)):
        outputs, buffers = zip(
            *(spread(torch.zeros_like(each), kernel_device, *layout) for each in expected), strict=True
        )
        _C.nf4_encode(spread(values, kernel_device, *layout)[0], *outputs)
        for buffer, wanted in zip(buffers, expected, strict=True):
            assert_same_bits(buffer.cpu(), spread(wanted, "cpu", *layout)[1])


@each_dtype
def test_a_block_of_zeros_stays_so_and_one_that_is_not_finite_becomes_nan(kernel_device, dtype):
    values = torch.randn(7, 64).to(dtype)
    values[1] = 0
    values[2, 0] = values[3, 63] = values[4, 20] = math.nan
    values[4, 21], values[5, 33] = math.inf, -math.inf
    weight = encoded(DIRECT, values.to(kernel_device))
    assert_same_bits(weight.scales[1:6].cpu(), torch.tensor([0, math.nan, math.nan, math.nan, math.inf], dtype=dtype))
    assert (nibbles_of(weight.codes).view(7, 64)[1:6] == NF4_ZERO).all()
    back = decoded(DIRECT, weight).cpu()
    assert not back[1].any() and back[2:6].isnan().all() and back[[0, 6]].isfinite().all()


@each_dtype
@pytest.mark.parametrize("shape", [(0, 8), (37, 131), (2, 9, 64)], ids=str)
def test_a_decoded_weight_encodes_to_itself(kernel_device, dtype, shape):
    weight = encoded(DIRECT, torch.randn(shape).to(kernel_device, dtype))
    values = decoded(DIRECT, weight)
    assert (values.shape, values.dtype) == (shape, dtype)
    again = encoded(DIRECT, values)
    assert_same_bits(again.codes, weight.codes)
    assert_same_bits(again.scales, weight.scales)


@each_dtype
def test_bitsandbytes_decodes_our_codes(device, dtype):
    weight = encoded(DIRECT, torch.randn(37, 128).to(device, dtype))
    state = bnb.QuantState(weight.scales.float(), weight.shape, blocksize=weight.block, quant_type="nf4", dtype=dtype)
    assert_same_bits(decoded(DIRECT, weight), bnb.dequantize_4bit(weight.codes[:, None], state))


def some_bytes(count):
    return torch.zeros(count, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("twice", "fault", "message"),
    [
        (False, {"codes": some_bytes(64)}, "codes has 64 elements but needs 65"),
        (False, {"codes": some_bytes(140).view(2, 70)[:, :35]}, "codes has dimensions that do not merge"),
        (False, {"scales": torch.ones(16)}, "scales has 16 elements but needs 17"),
        (False, {"block": 4}, "block is 4 but must be a power of two from 8 to 1048576"),
        (False, {"block": 48}, "block is 48 but"),
        (False, {"block": 2**21}, "block is 2097152 but"),
        (False, {"format": "int4"}, "format"),
        (False, {"scale_offset": torch.ones(())}, "must be given together"),
        (True, {"scale_levels": None}, "must be given together"),
        (True, {"scale_levels": torch.ones(255)}, "scale_levels has shape [255] but must be [256]"),
        (True, {"scale_block": 0}, "scale_block is 0 but"),
        (True, {"scale_codes": some_bytes(16)}, "scale_codes has 16 elements but needs 17"),
        (True, {"scales": torch.ones(1)}, "scales has 1 elements but needs 2"),
    ],
)
def test_refusals_to_decode(twice, fault, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        decoded(DIRECT, drawn_weight(129, "nf4", twice, torch.float32)._replace(**fault))


@pytest.mark.parametrize(
    ("codes", "scales", "message"),
    [(64, 3, "codes has 64 elements but needs 65"), (65, 2, "scales has 2 elements but needs 3")],
)
def test_refusals_to_encode(codes, scales, message):
    with pytest.raises(ValueError, match=message):
        _C.nf4_encode(torch.ones(129), some_bytes(codes), torch.empty(scales))
