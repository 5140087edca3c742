"""FP8 training written with torch alone: quantise each GEMM's operands, then multiply."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fusedops.fp8 import DelayedScaling, Float8CurrentScaling, Format, MXFP8BlockScaling
from fusedops.fp8.parameter import Fp8Tensor
from tests.support.accuracy import assert_accurate

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RECIPES = {"delayed": DelayedScaling(), "current": Float8CurrentScaling(), "mxfp8": MXFP8BlockScaling()}
each_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


class Coded(NamedTuple):
    codes: torch.Tensor
    inverse_scale: float

    @property
    def T(self):
        return Coded(self.codes.T, self.inverse_scale)


def narrow(values, fp8):
    largest = torch.finfo(fp8).max
    return values.clamp(-largest, largest).to(fp8)


def round_blocks(matrix, fp8):
    rows, columns = matrix.shape
    blocks = F.pad(matrix.float(), (0, -columns % 32)).view(rows, (columns + 31) // 32, 32)
    mantissa, exponent = torch.frexp(blocks.abs().amax(-1, keepdim=True))
    top_mantissa, top_exponent = math.frexp(torch.finfo(fp8).max)
    exponent = exponent - top_exponent + (mantissa > top_mantissa).int()
    unit = ((exponent + 127) << 23).view(torch.float32)  # Not `exp2`, which need not be exact.
    return (narrow(blocks / unit, fp8).float() * unit).flatten(1)[:, :columns]


def _in_float64(operand):
    return operand.codes.double() * operand.inverse_scale if isinstance(operand, Coded) else operand.double()


def _eager_product(a, b):
    """a @ b.T in fp32. Tensor cores sum FP8 in fewer bits, so on a GPU that has them they are the yardstick."""
    if not isinstance(a, Coded):
        return a.float() @ b.float().T
    if not (a.codes.is_cuda and a.codes.numel() and torch.cuda.get_device_capability() >= (8, 9)):
        return a.codes.float() @ b.codes.float().T * a.inverse_scale * b.inverse_scale

    def padded(codes):
        rows, columns = codes.shape
        return F.pad(codes.view(torch.uint8), (0, -columns % 16, 0, -rows % 16)).contiguous().view(codes.dtype)

    scales = [torch.full((), each.inverse_scale, device=a.codes.device) for each in (a, b)]
    result = torch._scaled_mm(
        padded(a.codes), padded(b.codes).T, *scales, out_dtype=torch.float32, use_fast_accum=False
    )
    return result[: len(a.codes), : len(b.codes)]


class Expected(NamedTuple):
    eager: torch.Tensor  # not yet rounded to the result's dtype
    exact: torch.Tensor
    terms: torch.Tensor

    def plus(self, addend):
        return Expected(self.eager + addend.float(), self.exact + addend.double(), self.terms + addend.double().abs())


def expected_product(a, b):
    exact_a, exact_b = _in_float64(a), _in_float64(b)
    return Expected(_eager_product(a, b), exact_a @ exact_b.T, exact_a.abs() @ exact_b.abs().T)


def assert_expected(ours, expected, name):
    eager, exact, terms = (each.reshape(ours.shape) for each in expected)
    assert_accurate(ours.detach(), eager.to(ours.dtype), exact, terms, name=name)


def matrices_of(weights, gemms):
    """Each GEMM's weight: its values, or the codes of a parameter that has one scale a GEMM."""
    matrices = []
    for weight in weights:
        shape = gemms // len(weights), -1, weight.shape[-1]
        if isinstance(weight, Fp8Tensor) and not weight.blockwise:
            matrices += map(Coded, weight.codes.view(E4M3).view(shape), weight.inverse_scales.tolist())
        else:
            matrices += (weight.rounded() if isinstance(weight, Fp8Tensor) else weight).detach().reshape(shape)
    return matrices


class Reference:
    """One layer over several steps. With no recipe it quantises nothing."""

    def __init__(self, recipe):
        self.recipe = recipe
        self.scales = {}  # of those that have a history
        self.amaxes = defaultdict(list)

    def _operand(self, matrix, key, fp8):
        """The matrix as a sum along its rows sees it, and its transpose likewise."""
        recipe = self.recipe
        if recipe is None or isinstance(matrix, Coded):
            return matrix, matrix.T
        if recipe.mxfp8():
            return round_blocks(matrix, fp8), round_blocks(matrix.T, fp8)
        largest = np.float32(torch.finfo(fp8).max)
        amax = np.float32(matrix.abs().max().item() if matrix.numel() else 0)
        scale = self.scales.get(key, largest / amax if amax else np.float32(1))
        if recipe.delayed():
            self.amaxes[key].append(amax)
            if recipe.amax_compute_algo == "max":
                amax = max(self.amaxes[key][-recipe.amax_history_len :])
            if amax:
                self.scales[key] = largest / amax / np.float32(2.0**recipe.margin)
        coded = Coded(narrow(matrix.float() * float(scale), fp8), float(np.float32(1) / scale))
        return coded, coded.T

    def step(self, x, matrices, bias, splits, dy):
        """`Expected` results "y", "dx", "dweight" and "dbias", with the GEMMs' parts one below another."""
        hybrid = self.recipe is not None and self.recipe.fp8_format is Format.HYBRID
        xs, dys = (each.detach().flatten(0, -2).split(splits) for each in (x, dy))
        parts = defaultdict(list)
        for gemm, matrix in enumerate(matrices):
            x8, x8_t = self._operand(xs[gemm], (0, gemm), E4M3)
            w8, w8_t = self._operand(matrix, (1, gemm), E4M3)
            dy8, dy8_t = self._operand(dys[gemm], (2, gemm), E5M2 if hybrid else E4M3)
            y = expected_product(x8, w8)
            parts["y"].append(y if bias is None else y.plus(bias.detach().view(len(matrices), -1)[gemm]))
            parts["dx"].append(expected_product(dy8, w8_t))
            parts["dweight"].append(expected_product(dy8_t, x8_t))
            if bias is not None:
                exact = dys[gemm].double()
                parts["dbias"].append(Expected(dys[gemm].float().sum(0), exact.sum(0), exact.abs().sum(0)))
        return {name: Expected(*map(torch.cat, zip(*each, strict=True))) for name, each in parts.items()}

    def scale_table(self, gemms):
        return torch.tensor([[float(self.scales.get((role, gemm), 1)) for gemm in range(gemms)] for role in range(3)])
