"""How every op behaves under autograd and autocast."""

import collections
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from tests.support.accuracy import as_tuple, assert_results_accurate, assert_same_results, run
from tests.support.cases import cases
from tests.support.memory import recorded_allocations, recorded_launches
from tests.support.ops import (
    NORM_ROPE,
    ROPE,
    SIZES,
    assert_repeatable,
    check,
    each_dtype,
    each_op,
    each_size,
    flat_results,
    random_grads,
    trainable_mixes,
    trainable_names,
    with_trainable,
)


@each_op
@each_size
def test_each_mix_of_trainable_and_frozen(kernel_device, op, size):
    inputs = op.sample(*size, torch.bfloat16, kernel_device)
    for mix in trainable_mixes(inputs):
        check(op, with_trainable(inputs, mix))


@each_op
@each_size
def test_frozen_inputs_cost_no_work(device, op, size):
    """Kernels write only into what the op allocates, so a gradient with no memory was not computed."""
    sample = op.sample(*size, device=device)
    grads = random_grads(op, sample)
    for mix in trainable_mixes(sample):
        inputs = with_trainable(sample, mix)
        outputs = as_tuple(op.fused(*inputs.values()))
        used = [(y, dy) for y, dy in zip(outputs, grads, strict=True) if y.requires_grad]
        with recorded_allocations() as allocated:
            torch.autograd.backward(*zip(*used, strict=True))
        assert [name for name, tensor in inputs.items() if tensor.grad is not None] == list(mix)

        sizes = collections.Counter(tensor.numel() for tensor in allocated if tensor.numel())
        extra = sizes - collections.Counter(inputs[name].numel() for name in mix)
        if set(mix) & set(op.parameters):  # Then there is also a workspace of partial sums.
            assert extra.total() <= 1, f"training {mix} also allocates {extra}"
        else:
            assert not extra, f"training {mix} also allocates {extra}"


@each_op
@each_size
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad_mode_one_launch_makes_only_the_outputs(device, op, size, mode):
    inputs = op.sample(*size, device=device)
    expected = as_tuple(op.fused(*inputs.values()))
    with mode(), recorded_allocations() as allocated, recorded_launches() as launches:
        outputs = as_tuple(op.fused(*inputs.values()))
    assert (len(launches), len(allocated)) == (1, len(outputs))
    assert not any(output.requires_grad for output in outputs)
    assert_same_results(dict(enumerate(outputs)), dict(enumerate(expected)))


@each_op
@each_size
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize("first_dtype", [torch.bfloat16, torch.float32], ids=["first_bf16", "first_fp32"])
def test_autocast_gives_eager_s_values_and_dtypes(device, op, size, dtype, first_dtype):
    """Parameters and tables stay fp32, as in mixed-precision training. Activations may be either."""
    inputs = op.sample(*size, device=device)
    activations = [name for name in trainable_names(inputs) if name not in op.parameters]
    for name in activations:
        cast = first_dtype if name == activations[0] or op in (ROPE, NORM_ROPE) else dtype
        inputs[name] = inputs[name].detach().to(cast).requires_grad_()
    check(op, inputs, context=partial(torch.autocast, device, torch.bfloat16))


@each_op
@each_dtype
@pytest.mark.parametrize("width", [10, 256])
def test_no_tokens(kernel_device, op, dtype, width):
    ours = check(op, op.sample(0, width, dtype, kernel_device)).ours
    for name in op.parameters:
        assert not ours[f"d{name}"].any()


@each_op
@each_size
def test_broadcast_gradient_from_sum(kernel_device, op, size):
    inputs = op.sample(*size, device=kernel_device)
    check(op, inputs, [grad.new_ones(()).expand_as(grad) for grad in random_grads(op, inputs)])


@each_op
@each_size
def test_lazy_negation_is_honoured(device, op, size):
    inputs = op.sample(*size, device=device)
    grads = random_grads(op, inputs)

    def lazily_negative(tensor):
        view = torch._neg_view(-tensor.detach())
        assert view.is_neg()
        return view.requires_grad_(tensor.requires_grad)

    for name in inputs:
        check(op, {**inputs, name: lazily_negative(inputs[name])}, grads)
    check(op, inputs, [lazily_negative(grad) for grad in grads])


@each_op
@pytest.mark.parametrize("dy_requires_grad", [False, True])
def test_a_second_derivative_raises(device, op, dy_requires_grad):
    inputs = op.sample(*SIZES["small"], device=device)
    grads = [grad.requires_grad_(dy_requires_grad) for grad in random_grads(op, inputs)]
    first = next(iter(inputs.values()))
    (gradient,) = torch.autograd.grad(op.fused(*inputs.values()), first, grads, create_graph=True)
    if op is ROPE and not dy_requires_grad:  # A linear map: its gradient is a true constant.
        assert not gradient.requires_grad
        return
    with pytest.raises(RuntimeError, match="second derivative"):
        # With another path to the input, a gradient that had left the graph would pass silently for a constant.
        (gradient.square().sum() + first.sum()).backward()


@each_op
@each_size
def test_backward_can_be_repeated(device, op, size):
    inputs = op.sample(*size, torch.bfloat16, device)
    grads, outputs = random_grads(op, inputs), op.fused(*inputs.values())
    first = {name: tensor.clone() for name, tensor in flat_results(outputs, inputs, grads).items()}
    assert_same_results(flat_results(outputs, inputs, grads), first)


@each_op
def test_changing_a_saved_tensor_is_noticed(device, op):
    inputs = op.sample(*SIZES["small"], device=device)
    grads, outputs = random_grads(op, inputs), as_tuple(op.fused(*inputs.values()))
    for tensor in inputs.values():
        tensor.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.backward(outputs, grads)


@each_op
def test_the_output_may_be_changed_in_place(device, op):
    inputs = op.sample(*SIZES["small"], device=device)
    grads = random_grads(op, inputs)
    outputs = as_tuple(op.fused(*inputs.values()))
    outputs[0].add_(0)
    assert_results_accurate(op, flat_results(outputs, inputs, grads), inputs, grads)


@each_op
def test_tensors_are_freed_without_the_cycle_collector(device, op):
    gc.disable()
    try:
        inputs = op.sample(*SIZES["small"], device=device)
        outputs = as_tuple(op.fused(*inputs.values()))
        alive = [weakref.ref(tensor) for tensor in (*inputs.values(), *outputs)]
        del inputs, outputs
        assert not any(reference() is not None for reference in alive)
    finally:
        gc.enable()


@each_op
@pytest.mark.parametrize("size", [(512, 42), (4099, 64), (512, 1024)], ids=str)
def test_twenty_runs_give_the_same_bits(kernel_device, op, size):
    rows, width = size
    inputs = op.sample(rows if kernel_device == "cuda" else rows // 16, width, device=kernel_device)
    assert_repeatable(op, inputs)


@each_op
def test_forward_and_backward_from_fresh_threads(device, op):
    """A new thread has no CUDA context until something gives it one."""
    inputs = op.sample(*SIZES["fast"], device=device)
    grads = random_grads(op, inputs)
    expected = run(op.fused, inputs, grads)

    def in_new_thread(function, *args):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *args).result()

    def backward_on_this_thread(outputs):
        with torch.autograd.set_multithreading_enabled(False):
            return flat_results(outputs, inputs, grads)

    assert_same_results(in_new_thread(backward_on_this_thread, in_new_thread(op.fused, *inputs.values())), expected)


@each_op
@pytest.mark.parametrize("saved", ["fusedops.", "aten.", ""], ids=["kernels", "allocations", "everything"])
def test_selective_checkpointing_with_any_policy(device, op, saved):
    """A kernel returns nothing to save, so a recomputation that skipped it would leave its outputs unwritten."""

    def policy(context, function, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if str(function).startswith(saved) else CheckpointPolicy.PREFER_RECOMPUTE

    def block(*tensors):
        return tuple(output.square() for output in as_tuple(op.fused(*tensors)))

    contexts = partial(create_selective_checkpoint_contexts, policy)
    inputs = op.sample(*SIZES["small"], device=device)
    grads = random_grads(op, inputs)
    checkpointed = run(partial(checkpoint, block, use_reentrant=False, context_fn=contexts), inputs, grads)
    assert_same_results(checkpointed, run(block, inputs, grads))


@cases()
def test_inputs_may_change_before_backward_where_torch_allows_it(case, monkeypatch):
    case.choose_paths(monkeypatch)
    inputs, grads = case.draw(9, 32, torch.float32, "cpu")
    expected = case.step(case.build(32, torch.float32, "cpu"), inputs, grads)
    built = case.build(32, torch.float32, "cpu")

    def then_overwrite(*leaves):
        copies = [leaf.clone() for leaf in leaves]
        outputs = built(*copies)
        for each in copies:
            each.detach().zero_()
        return outputs

    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        assert_same_results(case.step(built, inputs, grads, through=then_overwrite), expected)
