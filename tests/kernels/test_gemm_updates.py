"""The low-rank update of the grouped GEMMs, and `lora_gemm`."""

import dataclasses
import math

import pytest
import torch

from fusedops.kernel_config import CANDIDATES
from tests.kernels.test_gemm_kernels import BOTH, GATES, HOPPER, SMALL, check, combinations, drawn, each
from tests.support.gemm_checks import UPDATED_KERNELS, assert_same_outputs, check_call, launch, outputs_of
from tests.support.gemm_draws import GROUP_SIZES, LAYOUTS, GemmDraw
from tests.support.ops import each_dtype, each_half_dtype

# What the Hopper kernel takes. The last stage of the inputs is part full.
SUITED = HOPPER | SMALL | {"updated": True, "crossed": False}
LEAST_HOPPER_ROWS = 512  # of lora_gemm


def lora_call(device, rows, seed=0, **fixed):
    return GemmDraw(seed, device, **fixed | {"sizes": [rows], "grouped": False}).lora_gemm()


@each("kernel", UPDATED_KERNELS)
@each("seed", range(12))
def test_drawn_calls(kernel_device, kernel, seed):
    check(kernel, kernel_device, seed, updated=True)


@each("kernel", UPDATED_KERNELS)
@each("rank", [8, 64, 72, 392])
def test_each_way_to_load_an_update(kernel_device, kernel, rank):
    for seed, fixed in combinations(transposed=BOTH, gathered=BOTH, inputs=(8, 128, 392)):
        check(kernel, kernel_device, seed, **SUITED | fixed, rank=rank)


@each("kernel", GATES)
@each("layout", LAYOUTS)
def test_each_layout_of_a_gate(kernel_device, kernel, layout):
    separate = BOTH if (kernel, layout) == ("grouped_gate_forward", "halves") else [False]
    for seed, fixed in combinations(transposed=BOTH, gathered=BOTH, crossed=BOTH, separate=separate):
        check(kernel, kernel_device, seed, **SUITED | fixed, layout=layout, all_outputs=True)


@each("crossed", BOTH)
def test_scattered_rows_and_rows_past_the_groups(kernel_device, crossed):
    for seed, fixed in combinations(transposed=BOTH, scattered=BOTH, zero_rest=BOTH):
        check("grouped_gemm", kernel_device, seed, **SUITED | fixed | {"crossed": crossed}, rest=140, bad_indices=True)


@each("kernel", UPDATED_KERNELS)
def test_nothing_to_multiply(kernel_device, kernel):
    empties = [{"sizes": sizes, "rest": rest} for sizes in ([], [0, 0, 0]) for rest in (0, 130)]
    for seed, empty in enumerate([*empties, {"inputs": 0}, {"outputs": 0}, {"rank": 0}]):
        check(kernel, kernel_device, seed, **SUITED | empty)


@each("kernel", UPDATED_KERNELS)
@each("gathered", BOTH)
def test_every_configuration_gives_the_same_bits(device, kernel, gathered):
    # On the GPU, enough tiles for every persistent block to take several.
    large = {"sizes": (*GROUP_SIZES, 4000, 2500, 777), "outputs": 1288, "inputs": 200} if device == "cuda" else {}
    call = drawn(kernel, device, **SUITED | large, rank=72, gathered=gathered, layout="halves")
    expected = {name: tensor.clone() for name, tensor in check_call(kernel, call).items()}
    for config in CANDIDATES:
        print(config)
        for tensor in outputs_of(kernel, call).values():
            tensor.fill_(math.nan)
        assert_same_outputs(launch(kernel, call | dataclasses.asdict(config)), expected)


@each("kernel", UPDATED_KERNELS)
@each("transposed", BOTH)
def test_nan_stays_in_its_group(kernel_device, kernel, transposed):
    fixed = SUITED | {"sizes": (70, 9, 130), "rank": 16, "scattered": False, "transposed": transposed}
    clean, call = (drawn(kernel, kernel_device, **fixed) for _ in range(2))
    call["low"][70:79] = call["low_weight"][1] = math.nan
    ours, expected = launch(kernel, call), launch(kernel, clean)
    for others in (slice(70), slice(79, 209)):
        assert_same_outputs(ours, expected, others)
    assert next(iter(ours.values()))[70:79].isnan().any()


@each("kernel", UPDATED_KERNELS)
def test_bad_offsets_make_everything_nan(kernel_device, kernel):
    for seed, fixed in combinations(gathered=BOTH, crossed=BOTH):
        call = drawn(kernel, kernel_device, seed, **SUITED | fixed)
        call["offsets"][1] = 2**31 - 1
        for tensor in outputs_of(kernel, call).values():
            tensor.zero_()
        assert all(tensor.isnan().all() for tensor in launch(kernel, call).values())


@each("seed", range(9))
@each("rows", [70, LEAST_HOPPER_ROWS + 3])
def test_drawn_lora_gemms(kernel_device, rows, seed):
    check_call("lora_gemm", lora_call(kernel_device, rows, seed))


@each_half_dtype
@each("rows", [LEAST_HOPPER_ROWS - 1, LEAST_HOPPER_ROWS])
def test_each_order_of_a_lora_gemm(kernel_device, dtype, rows):
    for seed, fixed in combinations(transposed=BOTH, crossed=BOTH, biased=BOTH):
        check_call("lora_gemm", lora_call(kernel_device, rows, seed, **SUITED | fixed | {"dtype": dtype}))


@each_dtype
def test_a_lora_gemm_of_one_or_none(kernel_device, dtype):
    for seed, case in combinations(rows=(70, 600), name=("rows", "inputs", "outputs", "rank"), size=(0, 1)):
        sizes = {"rows": case["rows"], "outputs": 264, case["name"]: case["size"]}
        check_call("lora_gemm", lora_call(kernel_device, seed=seed, **SUITED | sizes | {"dtype": dtype}))


def is_one_pass(kernel, call):
    """The sums are 257 - 256, which is zero if the 257 is rounded to bf16 before the update is added."""
    x = call["dy" if "dy" in call else "x"].zero_()
    x[:, 0], x[:, -1] = 256, 1
    call["low"].zero_()[:, -1] = -256
    for name in call.keys() & {"weight", "up_weight", "low_weight", "pre"}:
        if call[name] is not None:
            call[name].fill_(1)
    result = next(iter(launch(kernel, call).values()))
    assert (result > 0).all() or (result == 0).all()
    return bool(result.any())


def has_hopper(device):
    return device == "cuda" and torch.cuda.get_device_capability() == (9, 0)


@each("kernel", UPDATED_KERNELS)
@each("crossed", BOTH)
def test_the_hopper_kernel_takes_an_update_in_the_weight_s_order(device, kernel, crossed):
    plain = dict.fromkeys(("biased", "scaled", "scattered", "bad_indices"), False) | {"rest": 0, "crossed": crossed}
    for seed, fixed in combinations(transposed=BOTH, gathered=BOTH, layout=LAYOUTS, separate=BOTH):
        call = drawn(kernel, device, seed, **SUITED | plain | fixed)
        assert is_one_pass(kernel, call) == (has_hopper(device) and not crossed), fixed


@pytest.mark.parametrize(("rows", "is_enough"), [(LEAST_HOPPER_ROWS - 1, False), (LEAST_HOPPER_ROWS, True)])
@each("transposed", BOTH)
def test_the_hopper_kernel_takes_a_lora_gemm_of_enough_rows(device, rows, is_enough, transposed):
    call = lora_call(device, rows, **SUITED, transposed=transposed, biased=False)
    assert is_one_pass("lora_gemm", call) == (has_hopper(device) and is_enough)
