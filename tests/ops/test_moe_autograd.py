"""The experts under autograd, autocast, checkpointing, compilation and streams."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from fusedops.arrays.torch import DIRECT
from tests.support.accuracy import assert_results_accurate, assert_same_bits, assert_same_results, run
from tests.support.compiler import compile_whole
from tests.support.graphs import overwrite
from tests.support.memory import recorded_launches
from tests.support.moe_references import GPT_OSS, MOE, ROUTED, sample_moe, transposed
from tests.support.ops import (
    check,
    check_on_a_gpu_that_is_not_current,
    each_of,
    flat_results,
    random_grads,
    trainable_mixes,
    with_trainable,
)

PRODUCTS = ("grouped_gemm", "grouped_gate_forward", "grouped_gate_backward", "grouped_weight_gradient")

each_form = each_of([MOE, ROUTED])


def count_gemms(launches):
    return sum(name in PRODUCTS for name, _ in launches)


def retyped(inputs, dtype, *names):
    return inputs | {name: inputs[name].detach().to(dtype).requires_grad_() for name in names}


@each_form
def test_frozen_inputs_cost_no_work(device, op):
    sample = op.sample(150, 32, torch.bfloat16, device, experts=8, **({"bias": True} if op is MOE else {}))
    for mix in map(set, trainable_mixes(sample)):
        with recorded_launches() as launches:
            check(op, with_trainable(sample, mix))
        through_down = bool(mix - {"down", "down_bias", "addend"})
        through_gate_up = bool(mix & {"x", "top_k_scores"})
        assert count_gemms(launches) == 2 + through_down + through_gate_up + len(mix & {"gate_up", "down"}), mix


@each_form
def test_a_tangent_is_refused_without_grad_mode_too(op):
    x, *rest = op.sample(5, 8, torch.float32).values()
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        op.fused(forward_ad.make_dual(x, torch.ones_like(x)), *rest)


@each_form
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad_mode(device, op, mode):
    inputs = op.sample(67, 64, torch.bfloat16, device)
    with mode():
        out = op.fused(*inputs.values())
    assert not out.requires_grad
    assert_same_bits(out, op.fused(*inputs.values()))


def test_fp32_routing_weights_with_bf16_experts(kernel_device):
    check(MOE, retyped(sample_moe(150, 64, torch.bfloat16, kernel_device), torch.float32, "top_k_weights"))


@each_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_autocast_gives_eager_s_values_and_dtypes(device, op, dtype):
    inputs = retyped(op.sample(150, 64, device=device), dtype, "x")
    if op is ROUTED:  # These two come out of products.
        inputs = retyped(inputs, torch.bfloat16, "top_k_scores", "addend")
    check(op, inputs, context=partial(torch.autocast, device, torch.bfloat16))


@each_form
def test_broadcast_gradient_from_sum(kernel_device, op):
    inputs = op.sample(150, 64, torch.bfloat16, kernel_device)
    check(op, inputs, [inputs["x"].new_ones(()).expand(150, 64)])


@each_form
def test_backward_can_be_repeated_after_the_output_is_changed_in_place(device, op):
    inputs = op.sample(150, 64, torch.bfloat16, device)
    grads, out = random_grads(op, inputs), op.fused(*inputs.values()).add_(0)
    first = flat_results(out, inputs, grads)
    assert_same_results(flat_results(out, inputs, grads), first)
    assert_results_accurate(op, first, inputs, grads)


@each_form
def test_a_second_derivative_raises(device, op):
    inputs = op.sample(7, 8, device=device)
    for tensor in [tensor for name, tensor in inputs.items() if tensor.requires_grad and name != "addend"]:
        (gradient,) = torch.autograd.grad(op.fused(*inputs.values()).sum(), tensor, create_graph=True)
        with pytest.raises(RuntimeError, match="second derivative"):
            (gradient.square().sum() + tensor.sum()).backward()


@each_form
def test_checkpointing_stops_before_the_down_product(device, op):
    inputs = op.sample(67, 64, torch.bfloat16, device)
    grads = random_grads(op, inputs)
    expected = run(op.fused, inputs, grads)
    with recorded_launches() as launches:
        assert_same_results(run(partial(checkpoint, op.fused, use_reentrant=False), inputs, grads), expected)
    assert count_gemms(launches) == 2 + 1 + 4

    checkpoint(op.fused, *inputs.values(), use_reentrant=True).backward(*grads)
    assert_same_bits(inputs["gate_up"].grad, expected["dgate_up"])


@each_form
def test_what_is_kept_for_backward_and_for_how_long(device, op):
    tokens, hidden, width, k = 50, 64, 24, 3
    inputs = op.sample(tokens, hidden, device=device, width=width, k=k)
    allocate, matrices, alive_at_gradient = DIRECT.empty, [], {}

    def alive():
        return sorted(shape for shape, storage in matrices if not storage.expired())

    def empty(*args):
        tensor = allocate(*args)
        if tensor.ndim == 2 and len(tensor) == tokens * k:
            matrices.append((tensor.shape[1], StorageWeakRef(tensor.untyped_storage())))
        return tensor

    def empty_like(weight):
        alive_at_gradient[weight.shape] = alive()
        return torch.empty_like(weight)

    with mock.patch.multiple(DIRECT, empty=empty, empty_like=empty_like):
        out = op.fused(*inputs.values())
        assert alive() == [2 * width]
        out.backward(torch.ones_like(out))
    assert alive_at_gradient[inputs["down"].shape] == [width, 2 * width, 2 * width]  # hidden, pre and dpre
    assert alive_at_gradient[inputs["gate_up"].shape] == [2 * width] + [hidden] * (op is ROUTED)  # dpre, scaled inputs
    assert alive() == []


@pytest.mark.parametrize("trainable", [("x", "top_k_weights", "gate_up_bias", "down_bias"), ("down",)], ids=str)
def test_compiling_with_biases_frozen_inputs_and_autocast(device, trainable):
    inputs = transposed(sample_moe(19, 32, device=device, bias=True))
    inputs = with_trainable(inputs, trainable)
    options = {"context": partial(torch.autocast, device, torch.bfloat16), **GPT_OSS}
    grads, function = random_grads(MOE, inputs, **options), compile_whole(MOE.fused)
    assert_same_results(run(function, inputs, grads, **options), run(MOE.fused, inputs, grads, **options))


@pytest.mark.cuda
@each_form
def test_inputs_made_on_a_side_stream(op):
    inputs, late_inputs = (op.sample(300, 256, torch.bfloat16, "cuda") for _ in range(2))
    grads = random_grads(op, inputs)
    expected = run(op.fused, late_inputs, grads)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        run(op.fused, inputs, grads)  # Fills this stream's memory pool: a fresh allocation could synchronise.
        torch.cuda._sleep(20_000_000)  # About 10 ms, in which a kernel on another stream would read the old values.
        overwrite(inputs.values(), late_inputs.values())
        ours = run(op.fused, inputs, grads)
    torch.cuda.synchronize()
    assert_same_results(ours, expected)


@pytest.mark.cuda
def test_tensors_on_a_device_that_is_not_current():
    check_on_a_gpu_that_is_not_current(MOE, (300, 256))
