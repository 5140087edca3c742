"""FP8 parameters, and what they should hold."""

import io

import pytest
import torch

from fusedops import fp8
from tests.support.accuracy import assert_same_bits

each_layout = pytest.mark.parametrize("blockwise", [False, True], ids=["per-gemm", "blockwise"])


def draw_weight(device, blockwise, dtype=torch.float32):
    """Two GEMMs of 6 x 40, the second's values ten times the first's."""
    values = torch.randn(12, 40) * torch.tensor([0.02, 0.2]).repeat_interleave(6)[:, None]
    return torch.nn.Parameter(fp8.Fp8Tensor.quantize(values.to(device, dtype), gemms=2, blockwise=blockwise))


def rounded_as(weight, values):
    return fp8.Fp8Tensor.quantize(values, gemms=len(weight.inverse_scales), blockwise=weight.blockwise)


def assert_same_bytes(ours, expected):
    assert type(ours) is fp8.Fp8Tensor
    assert torch.equal(ours.codes.cpu(), expected.codes.cpu())
    assert_same_bits(ours.inverse_scales.cpu(), expected.inverse_scales.cpu(), name="scales")


def reloaded(state, **keywords):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True, **keywords)
