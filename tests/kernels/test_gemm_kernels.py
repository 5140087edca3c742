"""The raw matrix kernels, on drawn groups, sizes, layouts and options."""

import dataclasses
import itertools
import math
import warnings

import pytest
import torch

from fusedops.kernel_config import CANDIDATES
from tests.support import references
from tests.support.accuracy import assert_accurate
from tests.support.gemm_checks import (
    ALL,
    GEMM_KERNELS,
    assert_only_written,
    assert_same_outputs,
    check_call,
    launch,
    memories_of,
    outputs_of,
)
from tests.support.gemm_draws import GROUP_SIZES, LAYOUTS, GemmDraw
from tests.support.ops import both_cuda_kernels, each_dtype

BOTH = (False, True)
GROUPED = GEMM_KERNELS[:-1]
TILED = tuple(kernel for kernel in GROUPED if kernel != "grouped_bias_gradient")
GATES = ("grouped_gate_forward", "grouped_gate_backward")
# Several tiles each way, the last of them ragged, and more stages than a pipeline holds.
HOPPER = {"sizes": GROUP_SIZES, "inputs": 392, "outputs": 264}
HOPPER |= {"fast": True, "dtype": torch.bfloat16, "index_dtype": torch.int32}
SMALL = {"sizes": (70, 0, 5, 130), "inputs": 72, "outputs": 136}


def each(name, values):
    return pytest.mark.parametrize(name, values)


def drawn(kernel, device, seed=0, **fixed):
    return getattr(GemmDraw(seed + 1000 * GEMM_KERNELS.index(kernel), device, **fixed), kernel)()


def check(kernel, device, seed=0, **fixed):
    return check_call(kernel, drawn(kernel, device, seed, **fixed))


def combinations(**choices):
    """(seed, keywords) for each combination."""
    return enumerate(dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values()))


@each("kernel", GEMM_KERNELS)
@each("seed", range(27))
def test_drawn_calls(kernel_device, kernel, seed):
    check(kernel, kernel_device, seed)


@each("transposed", BOTH)
@each("gathered", BOTH)
def test_each_way_to_load_and_store_a_product(kernel_device, transposed, gathered):
    for seed, fixed in combinations(scattered=BOTH, biased=BOTH):
        check("grouped_gemm", kernel_device, seed, **HOPPER, **fixed, transposed=transposed, gathered=gathered)


@each("transposed", BOTH)
@each("side", [None, "dy", "x"])
def test_each_way_to_load_and_store_a_weight_gradient(kernel_device, transposed, side):
    fixed = HOPPER | {"transposed": transposed, "gathered": side is not None, "side": side}
    for seed, (wide, accumulate) in enumerate([(False, False), (True, False), (True, True)]):
        check("grouped_weight_gradient", kernel_device, seed, **fixed, wide=wide, accumulate=accumulate)


@each("kernel", GATES)
@each("layout", LAYOUTS)
def test_each_way_to_load_and_store_a_gate(kernel_device, kernel, layout):
    separate = BOTH if (kernel, layout) == ("grouped_gate_forward", "halves") else [False]
    for seed, fixed in combinations(transposed=BOTH, gathered=BOTH, separate=separate):
        check(kernel, kernel_device, seed, **HOPPER, **fixed, layout=layout, all_outputs=True)


@each("kernel", GATES)
@each("activation", references.ACTIVATIONS)
def test_each_activation(kernel_device, kernel, activation):
    for seed, fixed in combinations(layout=LAYOUTS, clamp=[(math.inf, 0.0), (1.25, 1.0)]):
        fixed |= {"fast": True, "index_dtype": torch.int32, "all_outputs": True}
        check(kernel, kernel_device, seed, **SMALL, **fixed, activation=activation)


@each_dtype
def test_each_order_of_a_dense_product(kernel_device, dtype):
    for seed, fixed in combinations(x=BOTH, weight=BOTH, y=BOTH, biased=BOTH):
        call = drawn("dense_gemm", kernel_device, seed, **SMALL, **fixed, fast=True, dtype=dtype, transposed=False)
        transposed = {name: call[name].T.contiguous().T for name in ("x", "weight", "y") if fixed[name]}
        check_call("dense_gemm", call | transposed)


@each("kernel", GROUPED)
@each("groups", [33, 512])
def test_many_groups(kernel_device, kernel, groups):
    sizes = [(0, 3, 0, 1, 9)[group % 5] if group % 32 else 129 for group in range(groups)]
    check(kernel, kernel_device, groups, **HOPPER | {"sizes": sizes, "inputs": 72, "outputs": 136})


@each("kernel", GEMM_KERNELS)
@each("fast", BOTH)
def test_nothing_to_multiply(kernel_device, kernel, fast):
    """No groups, no rows, no inputs or no outputs. Sums of nothing are zero."""
    empties = [{"sizes": sizes, "rest": rest} for sizes in ([], [0], [0, 0, 0]) for rest in (0, 130)]
    empties += [{"sizes": [0], "grouped": False}, {"inputs": 0}, {"inputs": 0, "biased": True}, {"outputs": 0}]
    for seed, empty in enumerate(empties):
        check(kernel, kernel_device, seed, **SMALL | {"fast": fast, "dtype": torch.bfloat16} | empty)


@each("kernel", GEMM_KERNELS)
@each_dtype
def test_a_single_row_column_or_input(kernel_device, kernel, dtype):
    """The stride of a dimension of size 1 says nothing of the layout."""
    sizes = {"sizes": [300], "inputs": 264, "outputs": 264, "rest": 0, "dtype": dtype, "all_outputs": False}
    for seed, single in enumerate([{"sizes": [1]}, {"inputs": 1}, {"outputs": 1}]):
        check(kernel, kernel_device, seed, **sizes | single, fast=False)


@each("kernel", TILED)
@each("seed", range(3))
def test_every_configuration_gives_the_same_bits(device, kernel, seed):
    # On the GPU, enough tiles for every persistent block to take several.
    large = {"sizes": (*GROUP_SIZES, 4000, 2500, 777), "outputs": 1288, "inputs": 712}
    fixed = HOPPER | (large if device == "cuda" else SMALL) | {"gathered": seed == 1, "transposed": seed == 2}
    call = drawn(kernel, device, seed, **fixed)
    start = {name: tensor.clone() for name, tensor in outputs_of(kernel, call).items()}
    expected = {name: tensor.clone() for name, tensor in check_call(kernel, call).items()}
    for config in CANDIDATES:
        print(config)
        for name, tensor in start.items():
            call[name].copy_(tensor)
        assert_same_outputs(launch(kernel, call | dataclasses.asdict(config)), expected)


@each("kernel", GROUPED)
@each("fast", BOTH)
@each("transposed", BOTH)
def test_nan_stays_in_its_group(kernel_device, kernel, fast, transposed):
    """Tiles and stages reach past a group's end, and zero times NaN is NaN."""
    fixed = HOPPER | SMALL | {"sizes": (70, 9, 130), "gathered": False, "scattered": False}
    clean, call = (drawn(kernel, kernel_device, **fixed | {"fast": fast, "transposed": transposed}) for _ in range(2))
    for name in call.keys() & {"x", "dy", "pre"}:
        call[name][70:79] = math.nan
    for name in call.keys() & {"weight", "up_weight", "bias"}:
        if call[name] is not None:
            call[name][1] = math.nan
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ours, expected = launch(kernel, call), launch(kernel, clean)
    by_group = "gradient" in kernel
    for others in (0, 2) if by_group else (slice(70), slice(79, 209)):
        assert_same_outputs(ours, expected, others)
    assert next(iter(ours.values()))[1 if by_group else slice(70, 79)].isnan().any()


@each("kernel", GROUPED)
@each("fast", BOTH)
def test_bad_offsets_make_everything_nan(kernel_device, kernel, fast):
    sizes = [3] * 70
    faults = [(0, -1), (1, 2), (40, 100), (69, 211), (69, -(2**31)), (35, 2**31 - 1), (69, 2**32 + 210), (9, -(2**63))]
    for seed, (group, end) in enumerate(faults):
        index_dtype = torch.int32 if -(2**31) <= end < 2**31 and seed % 3 else torch.int64
        fixed = HOPPER | SMALL | {"fast": fast, "sizes": sizes, "rest": 0, "index_dtype": index_dtype}
        call = drawn(kernel, kernel_device, seed, **fixed)
        call["offsets"][group] = end
        outputs = outputs_of(kernel, call)
        for tensor in outputs.values():
            tensor.zero_()
        memories = memories_of(call)
        for name, tensor in launch(kernel, call).items():
            assert tensor.isnan().all(), f"{name}, with offset {group} at {end}"
        assert_only_written(call, memories, dict.fromkeys(outputs, ALL))


@each("kernel", GEMM_KERNELS)
def test_broadcast_operands(kernel_device, kernel):
    for seed, dim in enumerate((0, -1)):
        call = drawn(kernel, kernel_device, seed, **HOPPER | SMALL, gathered=False)
        for name in call.keys() & {"x", "dy", "weight"}:
            call[name] = call[name].narrow(dim, 0, 1).expand_as(call[name])
        check_call(kernel, call)


@each("kernel", ["grouped_gemm", "grouped_weight_gradient", "grouped_bias_gradient", "dense_gemm"])
@each_dtype
def test_long_sums(kernel_device, kernel, dtype):
    long = {"sizes": [20000, 4100], "inputs": 40} if "gradient" in kernel else {"sizes": [30, 10], "inputs": 20000}
    check(kernel, kernel_device, **HOPPER | long | {"outputs": 136, "dtype": dtype}, wide=False, accumulate=False)


@each("kernel", ["grouped_weight_gradient", "dense_gemm"])
@each("accumulate", BOTH)
def test_long_sums_into_fp32(kernel_device, kernel, accumulate):
    long = {"sizes": [2500, 1100], "inputs": 136} if "gradient" in kernel else {"sizes": [136], "inputs": 2504}
    check(kernel, kernel_device, **HOPPER | long, wide=True, accumulate=accumulate)


@each("kernel", ["grouped_gemm", "grouped_weight_gradient", "dense_gemm"])
@each("transposed", BOTH)
def test_tf32(kernel_device, kernel, transposed):
    """Operands that TF32 holds exactly, with sums that fp32 does, leave nothing to round."""
    call = drawn(kernel, kernel_device, **SMALL, fast=True, dtype=torch.float32, transposed=transposed)
    for name in call.keys() & {"x", "dy", "weight"}:
        call[name].mul_(16).round_()
    check_call(kernel, call | {"tf32": True})


def test_tf32_rounds_no_more_than_to_ten_bits(kernel_device):
    x, weight = torch.randn(2, 200, 264, device=kernel_device)
    call = drawn("grouped_gemm", kernel_device, sizes=[200], grouped=False, outputs=200, dtype=torch.float32)
    y = torch.empty(200, 200, device=kernel_device)
    plain = {"x": x, "weight": weight, "bias": None, "gather": None, "scatter": None, "y": y, "tf32": True}
    launch("grouped_gemm", call | plain)
    assert_accurate(y, x.half().float() @ weight.half().float().T, x.double() @ weight.double().T)


@pytest.mark.cuda
@both_cuda_kernels
@each("kernel", GEMM_KERNELS)
def test_a_captured_graph_replays_on_new_groups(kernel_device, kernel):
    fixed = HOPPER | {"sizes": (200, 200), "rest": 0, "outputs": 328}
    captured, direct = (drawn(kernel, kernel_device, **fixed) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # With no warm-up at these sizes.
        replayed = launch(kernel, captured)
    if kernel in GROUPED:
        captured["offsets"][0] = direct["offsets"][0] = 0
    graph.replay()
    assert_same_outputs(replayed, check_call(kernel, direct))
