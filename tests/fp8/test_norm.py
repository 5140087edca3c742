"""The norm that writes codes, against the norm and the cast apart."""

import math

import pytest
import torch

from fusedops.arrays.torch import DIRECT
from fusedops.ops import fp8
from tests.support.fp8_kernel_checks import check_norm
from tests.support.ops import each_dtype
from tests.support.refusals import assert_refused

each = pytest.mark.parametrize


def operands(rows, columns, device, dtype=torch.bfloat16):
    return [(3 * torch.randn(shape)).to(device, dtype) for shape in ((rows, columns), (rows, columns), (columns,))]


@each_dtype
@each(("rows", "columns"), [(261, 16), (128, 272), (5, 1008), (9, 4096), (9, 4112), (2, 16400), (0, 16), (3, 0)])
def test_shapes(kernel_device, rows, columns, dtype):
    x, residual, weight = operands(rows, columns, kernel_device, dtype)
    check_norm(x, None, weight)
    check_norm(x, residual, weight)


@each("weight_in_fp32", [False, True])
@each("offset", [0.0, 1.0])
def test_formulas(kernel_device, offset, weight_in_fp32):
    x, residual, weight = operands(33, 144, kernel_device)
    for given in (weight, weight.float(), None):
        check_norm(x, residual, given, 300.0, transposed=False, offset=offset, weight_in_fp32=weight_in_fp32)


@each("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_term_of_a_wide_sum(kernel_device, dtype):
    x, residual, weight = operands(33, 144, kernel_device, torch.float32)
    check_norm(x, residual.to(dtype), weight)


@each("spoilt", [math.inf, math.nan])
def test_a_value_that_is_not_finite_reaches_the_amax(kernel_device, spoilt):
    x, residual, weight = operands(140, 144, kernel_device)
    weight[130] = spoilt
    check_norm(x, residual, weight)


def test_strided_inputs(kernel_device):
    x, residual, weight = operands(70, 96, kernel_device)
    check_norm(x[:, :48], residual[:, 48:], weight[:48])
    check_norm(x[:, ::2], residual[:, 1:49], weight[::2])


@pytest.mark.cuda
@each("columns", [2048, 4096, 8192])
def test_many_blocks(columns):
    x, residual, weight = operands(2100, columns, "cuda")
    check_norm(x, None, weight)
    check_norm(x, residual, weight)


def test_refusals():
    x, residual, weight = operands(4, 16, "cpu")
    assert_refused(fp8.norm_forward, (DIRECT, x, residual, weight, None, torch.ones(1), 1e-6), "summed", ValueError)
    assert_refused(fp8.norm_forward, (DIRECT, x, None, weight, None, torch.ones(1), -1.0), "eps", ValueError)
    assert_refused(fp8.norm_forward, (DIRECT, x[:, :8], None, None, None, torch.ones(1), 1e-6), "codes", ValueError)
