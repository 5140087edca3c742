"""Puts the matrix ops through the tests that all ops share."""

import pytest
import torch

from tests import test_autograd, test_cuda
from tests.support.compiler import assert_compiles
from tests.support.linear_ops import GATED_MLP, GROUPED_LINEAR, LINEAR, MLPS, force_epilogue
from tests.support.ops import assert_repeatable, check, each_dtype

# (rows, width). Only the second reaches the Hopper kernel.
each_size = pytest.mark.parametrize("size", [(29, 18), (150, 72)], ids=["ragged", "aligned"])


@pytest.fixture(
    params=[(LINEAR, False), (GROUPED_LINEAR, False), *((op, path) for op in MLPS for path in (False, True))],
    ids=lambda pair: pair[0].name + "-epilogue" * pair[1],
)
def op(request, monkeypatch):
    op, epilogue = request.param
    force_epilogue(monkeypatch, epilogue)
    return op


def each_test(*tests):
    return pytest.mark.parametrize("shared_test", tests, ids=lambda test: test.__name__.removeprefix("test_"))


@each_dtype
@each_size
def test_accuracy(kernel_device, op, dtype, size):
    check(op, op.sample(*size, dtype, kernel_device))


@each_size
@each_test(
    test_autograd.test_each_mix_of_trainable_and_frozen,
    test_autograd.test_broadcast_gradient_from_sum,
    test_autograd.test_lazy_negation_is_honoured,
    test_autograd.test_backward_can_be_repeated,
)
def test_gradients(kernel_device, op, size, shared_test):
    shared_test(kernel_device, op, size)


@each_test(
    test_autograd.test_changing_a_saved_tensor_is_noticed,
    test_autograd.test_the_output_may_be_changed_in_place,
    test_autograd.test_tensors_are_freed_without_the_cycle_collector,
    test_autograd.test_forward_and_backward_from_fresh_threads,
)
def test_autograd_s_rules(device, op, shared_test):
    shared_test(device, op)


@pytest.mark.parametrize("dy_requires_grad", [False, True])
def test_a_second_derivative_raises(device, op, dy_requires_grad):
    test_autograd.test_a_second_derivative_raises(device, op, dy_requires_grad)


@pytest.mark.parametrize("saved", ["fusedops.", ""], ids=["kernels", "everything"])
def test_selective_checkpointing(device, op, saved):
    test_autograd.test_selective_checkpointing_with_any_policy(device, op, saved)


@pytest.mark.parametrize("x_dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_autocast(device, op, x_dtype):
    test_autograd.test_autocast_gives_eager_s_values_and_dtypes(device, op, (150, 72), x_dtype, x_dtype)


@each_dtype
@pytest.mark.parametrize("width", [10, 16])
def test_no_tokens(kernel_device, op, dtype, width):
    test_autograd.test_no_tokens(kernel_device, op, dtype, width)


def test_twenty_runs_give_the_same_bits(kernel_device, op):
    inputs = op.sample(*((4099, 512) if kernel_device == "cuda" else (130, 32)), torch.bfloat16, kernel_device)
    assert_repeatable(op, inputs)


@pytest.mark.parametrize("op", [(GROUPED_LINEAR, False), (GATED_MLP, True)], indirect=True, ids=["grouped", "mlp"])
def test_compiles_under_autocast_with_a_frozen_weight(device, op):
    inputs = op.sample(40, 32, device=device)
    inputs[op.parameters[0]].requires_grad_(False)
    assert_compiles(op, inputs, context=lambda: torch.autocast(device, torch.bfloat16))


@pytest.mark.cuda
@each_size
@each_test(
    test_cuda.test_inputs_made_on_a_side_stream,
    test_cuda.test_tensors_on_a_device_that_is_not_current,
)
def test_streams_and_devices(op, size, shared_test):
    shared_test(op, size)


@pytest.mark.cuda
def test_a_cpu_tensor_among_cuda_tensors_is_refused(op):
    test_cuda.test_a_cpu_tensor_among_cuda_tensors_is_refused(op)
