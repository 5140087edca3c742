"""The FP8 kernels."""

import pytest
import torch

from fusedops.arrays.torch import DIRECT
from fusedops.ops import fp8
from tests.sanitize.checks import MARKS
from tests.support import fp8_kernel_checks as checks

pytestmark = MARKS
each_case = pytest.mark.parametrize(
    ("width", "dtype"), [(136, torch.bfloat16), (136, torch.float32), (75, torch.float16)]
)


@each_case
def test_rows(kernel_device, width, dtype):
    x, offsets = torch.randn(140, width).to(kernel_device, dtype), checks.offsets_of([3, 0, 137], kernel_device)
    for gather in (None, torch.randint(-3, 143, (150,)).to(kernel_device)):
        checks.check_cast(x, offsets, None, "e5m2", gather=gather)
        checks.check_rounding(x, offsets, dtype, "e4m3", gather=gather)
    bad = torch.tensor([-5000, 2**30, 7], device=kernel_device)
    assert fp8.cast(DIRECT, x, bad, None, transposed=True).inverse_scales.cpu().isnan().all()


@each_case
def test_weights(kernel_device, width, dtype):
    weight = torch.randn(3, 40, width).to(kernel_device, dtype)
    checks.check_weight_cast(weight.mT, None, "e4m3")
    codes = checks.check_weight_cast(weight, torch.ones(3).to(kernel_device), "e4m3", listed=True).codes
    checks.check_arranging(codes[..., :width].clone(), listed=True)
    checks.check_dequantizing(codes[..., :width].clone(), dtype, "e4m3")
    checks.check_weight_rounding(weight, dtype, "e4m3", listed=True)
    checks.check_block_codes(weight[0].clone(), "e4m3")
    fp8.cast_weight(DIRECT, weight, None)


@each_case
def test_gate(kernel_device, width, dtype):
    gate, up, dy = (torch.randn(133, width).to(kernel_device, dtype) for _ in range(3))
    checks.check_gate(gate, up, dy, "silu", (None, 0.0, 2.0))


@pytest.mark.parametrize(("rows", "width"), [(133, 48), (3, 1008), (2, 4112)])
def test_norm(kernel_device, rows, width):
    x, residual = (torch.randn(rows, width).to(kernel_device, torch.bfloat16) for _ in range(2))
    checks.check_norm(x, None, residual[0].clone())
    checks.check_norm(x.float(), residual, None)


def test_scales(kernel_device):
    amax, history, scales = (torch.ones(shape).to(kernel_device) for shape in [(2,), (2, 1030), (2,)])
    fp8.update_scales(DIRECT, amax, history, scales)
    assert scales.tolist() == [448, 448]


# More stages than a pipeline holds, in both the product and the weight gradient.
@pytest.mark.parametrize(("inputs", "outputs"), [(784, 136), (75, 131)])
def test_gemms(kernel_device, inputs, outputs):
    operands = checks.Operands([3, 0, 780], inputs, outputs, kernel_device, "e5m2", rest=5, references_on="cpu")
    operands.check_product(torch.bfloat16, biased=True, zero_rest=True)
    operands.check_weight_gradient(torch.bfloat16, listed=True)


def test_dense_gemms(kernel_device):
    operands = checks.Operands([130], 512, 528, kernel_device, "e5m2", grouped=False, references_on="cpu")
    operands.check_product(torch.bfloat16, accumulate=True)
    operands.check_weight_gradient(torch.bfloat16)
