"""Where listed arrays lie changes no bit, although the portable kernels need not round as Hopper's do."""

import pytest
import torch

from fusedops.arrays.torch import DIRECT
from fusedops.ops import fp8, gemm
from tests.support.accuracy import assert_same_bits
from tests.support.fp8_kernel_checks import offsets_of, place_of, random_codes

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("whole_gpu")]

SIZES, INPUTS, OUTPUTS = (90, 110), 256, 72


def far_apart(pair):
    """More than 2^31 of the largest step that divides their distance, which is 16 bytes."""
    size = pair[0].numel()
    memory = pair.new_empty((2**35 + 16) // pair.element_size() + size)
    return [part.view_as(each).copy_(each) for part, each in zip((memory[:size], memory[-size:]), pair, strict=True)]


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def codes(*shape):
    """With their scales."""
    return random_codes(shape, "e4m3").cuda(), torch.full((2,), 0.1, device="cuda")


def test_fp8_biases():
    bias = randn(2, OUTPUTS)
    operands = DIRECT, *codes(sum(SIZES), INPUTS), *codes(2, OUTPUTS, INPUTS), offsets_of(SIZES, "cuda"), bias.dtype
    assert_same_bits(fp8.gemm(*operands, far_apart(bias)), fp8.gemm(*operands, bias))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fp8_weight_gradients(dtype):
    places, out = place_of(2, sum(SIZES)), randn(2, OUTPUTS, INPUTS).to(dtype)
    operands = DIRECT, *codes(OUTPUTS, places), *codes(INPUTS, places), offsets_of(SIZES, "cuda"), sum(SIZES)
    apart = fp8.weight_gradient(*operands, far_apart(out), dy_format="e4m3")
    assert_same_bits(torch.stack(apart), fp8.weight_gradient(*operands, out, dy_format="e4m3"))


def test_weights():
    x, weight, offsets = randn(sum(SIZES), INPUTS), randn(2, OUTPUTS, INPUTS), offsets_of(SIZES, "cuda")
    assert_same_bits(gemm.grouped(DIRECT, x, far_apart(weight), offsets), gemm.grouped(DIRECT, x, weight, offsets))
