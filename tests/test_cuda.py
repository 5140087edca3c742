"""Streams and devices."""

import pytest
import torch
import torch.cuda.green_contexts

from tests.support.accuracy import assert_same_results, run
from tests.support.graphs import overwrite
from tests.support.linear_ops import GROUPED_LINEAR, LINEAR
from tests.support.ops import (
    RMS_NORM,
    SIZES,
    assert_results_accurate,
    check,
    check_on_a_gpu_that_is_not_current,
    each_op,
    each_size,
    random_grads,
)

pytestmark = pytest.mark.cuda


@each_op
@each_size
def test_inputs_made_on_a_side_stream(op, size):
    inputs, late_inputs = (op.sample(*size, torch.bfloat16, "cuda") for _ in range(2))
    grads, late_grads = (random_grads(op, inputs) for _ in range(2))
    expected = check(op, late_inputs, late_grads).ours
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        run(op.fused, inputs, grads)  # Fills this stream's memory pool: a fresh allocation could synchronise.
        torch.cuda.synchronize()
        torch.cuda._sleep(20_000_000)  # About 10 ms, in which a kernel on another stream would read the old values.
        overwrite([*inputs.values(), *grads], [*late_inputs.values(), *late_grads])
        ours = run(op.fused, inputs, grads)
    side.synchronize()
    assert_same_results(ours, expected)


@each_op
@each_size
def test_tensors_on_a_device_that_is_not_current(op, size):
    check_on_a_gpu_that_is_not_current(op, size)


@each_op
def test_a_cpu_tensor_among_cuda_tensors_is_refused(op):
    inputs = op.sample(*SIZES["fast"], device="cuda")
    for name in list(inputs)[1:]:
        with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
            op.fused(*{**inputs, name: inputs[name].cpu()}.values())
    check(op, inputs)


@pytest.fixture(scope="session")
def green_context():
    """It outlives the other tests, since torch keeps what it first made there."""
    return torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)


@pytest.mark.filterwarnings("ignore:.*set_context.*:FutureWarning")
@pytest.mark.parametrize("op", [RMS_NORM, LINEAR, GROUPED_LINEAR], ids=lambda op: op.name)
def test_inputs_made_in_a_green_context(op, green_context):
    """Its NULL stream is not the primary context's. The ops cover a plain kernel, cuBLASLt and the Hopper GEMM."""
    inputs, late_inputs = (op.sample(4096, 1024, torch.bfloat16, "cuda") for _ in range(2))
    grads = random_grads(op, inputs)
    torch.cuda.synchronize()
    green_context.set_context()
    try:
        with torch.autograd.set_multithreading_enabled(False):  # Autograd's own threads stay in the primary context.
            expected = run(op.fused, late_inputs, grads)
            run(op.fused, inputs, grads)  # Fills the memory pool: a fresh allocation could synchronise.
            torch.cuda.synchronize()
            torch.cuda._sleep(100_000_000)
            overwrite(inputs.values(), late_inputs.values())
            assert_same_results(run(op.fused, inputs, grads), expected)
    finally:
        green_context.pop_context()
    assert_results_accurate(op, expected, inputs, grads)
    check(op, inputs, grads)
