"""The gate that writes codes, against the gate and the cast apart."""

import math

import pytest
import torch

from fusedops.arrays.torch import DIRECT
from fusedops.ops import fp8
from fusedops.ops.gated_activation import ACTIVATIONS
from tests.support.fp8_kernel_checks import check_gate
from tests.support.ops import each_dtype
from tests.support.refusals import assert_refused


def operands(rows, columns, device, dtype=torch.bfloat16):
    return [(3 * torch.randn(rows, columns)).to(device, dtype) for _ in range(3)]


@each_dtype
@pytest.mark.parametrize(("rows", "columns"), [(261, 264), (128, 128), (5, 75), (0, 16), (3, 0)])
def test_shapes(kernel_device, rows, columns, dtype):
    check_gate(*operands(rows, columns, kernel_device, dtype), "silu", (3.0, 40.0, 500.0), warm=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(kernel_device, activation):
    gate, up, dy = operands(133, 136, kernel_device)
    gate[7, :2] = torch.tensor([-100, 100])
    check_gate(gate, up, dy, activation, (0.5, 2.0, 1.0), format="e4m3")


@pytest.mark.parametrize("scales", [(None, None, None), (0.0, 0.0, 8.0), (2.0, 8.0, 0.0), (2.0, 8.0, None)], ids=str)
@pytest.mark.parametrize("spoilt", [None, math.inf, math.nan])
def test_current_and_cold_scales(kernel_device, scales, spoilt):
    gate, up, dy = operands(140, 144, kernel_device)
    if spoilt is not None:
        gate[135, 130] = spoilt
    check_gate(gate, up, dy, "silu", scales)


@pytest.mark.parametrize(("codes", "transposed"), [(True, False), (False, True)])
def test_one_layout_of_strided_inputs(kernel_device, codes, transposed):
    gate, up = operands(70, 96, kernel_device)[0].chunk(2, 1)
    for dy in (operands(70, 48, kernel_device)[0], operands(48, 70, kernel_device)[0].T):
        check_gate(gate, up, dy, "silu", (1.0, 2.0, 4.0), codes=codes, transposed=transposed)


def test_refusals():
    gate, up, dy = operands(4, 16, "cpu")
    assert_refused(fp8.gate_forward, (DIRECT, gate, up, "silu", torch.ones(2)), "scales", ValueError)
    assert_refused(fp8.gate_backward, (DIRECT, dy[:3], gate, up, "silu", [(None, None)] * 2), "dy", ValueError)
