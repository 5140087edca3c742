"""The matrix kernels."""

import pytest
import torch

from tests.sanitize.checks import MARKS
from tests.support.gemm_checks import GEMM_KERNELS, UPDATED_KERNELS, check_call, launch
from tests.support.gemm_draws import LAYOUTS, GemmDraw
from tests.support.ops import each_dtype

pytestmark = MARKS

# More stages than a pipeline holds, in both the product and the weight gradient.
SIZES = {"sizes": (3, 0, 330), "rest": 5, "inputs": 328, "outputs": 136, "index_dtype": torch.int32}


def tightly_allocated(kernel, device, seed, **fixed):
    """Without the padding and guards of a drawn call, which would hide a stray access from the sanitizer."""
    call = getattr(GemmDraw(seed, "cpu", **SIZES | fixed), kernel)()
    return {name: value.clone().to(device) if torch.is_tensor(value) else value for name, value in call.items()}


@pytest.mark.parametrize("kernel", GEMM_KERNELS)
def test_aligned(kernel_device, kernel):
    for seed in range(4):
        fixed = {"gathered": seed % 2 == 1, "transposed": seed >= 2, "layout": LAYOUTS[seed % 3], "bad_indices": True}
        call = tightly_allocated(kernel, kernel_device, seed, **fixed, fast=True, dtype=torch.bfloat16)
        check_call(kernel, call, references_on="cpu")


@pytest.mark.parametrize("kernel", GEMM_KERNELS)
@each_dtype
def test_unaligned(kernel_device, kernel, dtype):
    call = tightly_allocated(
        kernel, kernel_device, 0, fast=False, dtype=dtype, sizes=(3, 0, 130), inputs=75, outputs=131
    )
    check_call(kernel, call, references_on="cpu")


@pytest.mark.parametrize("kernel", UPDATED_KERNELS)
def test_a_low_rank_update(kernel_device, kernel):
    for seed, rank in enumerate((8, 72, 72, 16, 3)):
        fixed = {"gathered": seed % 2 == 1, "transposed": seed >= 2, "layout": LAYOUTS[seed % 3], "rank": rank}
        fixed |= {"updated": True, "crossed": False, "fast": True, "dtype": torch.bfloat16}
        check_call(kernel, tightly_allocated(kernel, kernel_device, seed, **fixed), references_on="cpu")


@pytest.mark.parametrize("rows", [70, 515])
def test_lora_gemm(kernel_device, rows):
    fixed = {"sizes": [rows], "grouped": False, "rank": 16, "crossed": False, "fast": True, "dtype": torch.bfloat16}
    check_call("lora_gemm", tightly_allocated("lora_gemm", kernel_device, 0, **fixed), references_on="cpu")


def test_a_sum_in_several_segments(kernel_device):
    fixed = {"sizes": [1100], "inputs": 40, "fast": True, "dtype": torch.float32}
    call = tightly_allocated("grouped_weight_gradient", kernel_device, 0, **fixed)
    check_call("grouped_weight_gradient", call, references_on="cpu")


@pytest.mark.parametrize("kernel", GEMM_KERNELS[:-1])
def test_bad_offsets(kernel_device, kernel):
    call = tightly_allocated(kernel, kernel_device, 0, fast=True, dtype=torch.bfloat16)
    call["offsets"].copy_(torch.tensor([-5000, 2**30, 7]))
    assert all(output.cpu().isnan().all() for output in launch(kernel, call).values())
