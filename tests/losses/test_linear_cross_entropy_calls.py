"""The fused head and loss as a caller meets it: autograd, work and memory, tracing, other arrays and bad input."""

import itertools
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import fusedops
from fusedops.arrays.torch import DIRECT, DISPATCHED
from fusedops.ops import head, linear_cross_entropy
from fusedops.ops.loss_options import make_options
from tests.support.accuracy import assert_results_accurate, assert_same_bits, assert_same_results, run
from tests.support.array_cases import from_numpy, to_numpy
from tests.support.compiler import INDUCTOR
from tests.support.head import (
    LOSS,
    TRAINABLE,
    each_mode,
    grads_for,
    mode_options,
    sample,
    trained_only,
    usual_sample,
)
from tests.support.memory import arguments_of, recorded_allocations, recorded_launches
from tests.support.ops import check, each_dtype
from tests.support.refusals import assert_refused


def gradients_asked_for(launches):
    return {name for launch in launches for name in TRAINABLE if arguments_of(launch).get(f"d{name}") is not None}


@each_mode
def test_frozen_inputs_cost_nothing(kernel_device, mode):
    inputs = usual_sample(kernel_device)
    options = mode_options(mode, inputs)
    for count in range(3):
        for names in itertools.combinations(TRAINABLE, count):
            with recorded_launches() as launches:
                check(LOSS, trained_only(inputs, names), grads_for(inputs, **options), **options)
            assert gradients_asked_for(launches) == set(names)


@each_mode
def test_no_grad_costs_no_gradient_work(device, mode):
    inputs = usual_sample(device)
    with torch.no_grad(), recorded_launches() as launches:
        loss = LOSS.fused(*inputs.values(), **mode_options(mode, inputs))
    assert not loss.requires_grad
    assert not gradients_asked_for(launches)
    assert not arguments_of(launches[0])["keep"]


@pytest.mark.parametrize(
    ("tokens", "trained", "chunk"),
    [(5, TRAINABLE, 5), (4112, TRAINABLE, 4112), (4113, TRAINABLE, 4096), (4104, (), 2048)],
)
def test_default_chunks(tokens, trained, chunk):
    inputs = trained_only(sample(tokens, 8, 3), ("hidden", *trained))
    with recorded_launches() as launches:
        LOSS.fused(*inputs.values()).backward()
    passes = [arguments_of(launch) for launch in launches if launch[0] == "head_loss"]
    assert [len(each["factors"]) for each in passes] == [chunk]  # A reduced loss never makes its logits twice.


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_ten_times_the_tokens_grow_only_what_is_per_token(device, reduction):
    width, classes, chunk = 16, 1000, 32

    def allocated(tokens):
        inputs = sample(tokens, width, classes, torch.bfloat16, device)
        with recorded_allocations() as tensors:
            run(LOSS.fused, inputs, grads_for(inputs, reduction), reduction=reduction, chunk_tokens=chunk)
        return sum(tensor.nbytes for tensor in tensors)

    # dhidden in fp32 and in bf16, and a few numbers.
    assert allocated(640) - allocated(64) <= 576 * (6 * width + 16)


@pytest.mark.parametrize("mode", ["kept", "formed"])
def test_backward_frees_what_forward_saved(mode):
    inputs = usual_sample("cpu")
    with recorded_allocations() as tensors:
        loss = LOSS.fused(*inputs.values(), **mode_options(mode, inputs))
    large = [weakref.ref(tensor) for tensor in tensors if tensor.ndim == 2]
    tensors.clear()
    shapes = [tuple(each().shape) for each in large if each() is not None]
    assert shapes == ([(45, 256)] if mode == "kept" else [(45, 24), (203, 24)])
    loss.backward()
    assert all(each() is None for each in large)


def test_dhidden_may_take_the_memory_of_hidden(monkeypatch):
    hidden, *others = usual_sample("cpu").values()
    temporary = hidden + 1
    storage, loss = weakref.ref(temporary.untyped_storage()), LOSS.fused(temporary, *others)
    del temporary
    seen, gradient = [storage() is not None], head.kept_hidden_gradient
    monkeypatch.setattr(head, "kept_hidden_gradient", lambda *each: (seen.append(storage()), gradient(*each))[1])
    loss.backward()
    assert seen == [True, None]


@each_mode
@each_dtype
def test_backward_twice_after_changing_the_loss_in_place(device, mode, dtype):
    inputs = usual_sample(device, dtype)
    options = mode_options(mode, inputs)
    (grad,) = grads_for(inputs, **options)
    expected = run(LOSS.fused, inputs, [grad / 2], **options)
    loss = LOSS.fused(*inputs.values(), **options)
    loss /= 2
    for _ in range(2):
        gradients = torch.autograd.grad(loss, [inputs[name] for name in TRAINABLE], grad, retain_graph=True)
        for name, gradient in zip(TRAINABLE, gradients, strict=True):
            assert_same_bits(gradient, expected[f"d{name}"], name=name)
            gradient.zero_()


@each_mode
def test_a_second_derivative_raises(mode):
    inputs = usual_sample("cpu", torch.float32)
    loss = LOSS.fused(*inputs.values(), **mode_options(mode, inputs)).sum()
    (dhidden,) = torch.autograd.grad(loss, inputs["hidden"], create_graph=True)
    for name in TRAINABLE:
        with pytest.raises(RuntimeError, match="second derivative"):
            torch.autograd.grad(dhidden.square().sum() + loss, inputs[name], retain_graph=True)


@each_mode
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(mode, reentrant):
    inputs = usual_sample("cpu")
    options = mode_options(mode, inputs)
    grads = grads_for(inputs, **options)
    checkpoint(lambda *tensors: LOSS.fused(*tensors, **options), *inputs.values(), use_reentrant=reentrant).backward(
        *grads
    )
    expected = run(LOSS.fused, inputs, grads, **options)
    for name in TRAINABLE:
        assert_same_bits(inputs[name].grad, expected[f"d{name}"], name=name)


@pytest.fixture
def compiler():
    """Fresh, and with the GPU's scratch arrays on the CPU too: their sizes are the hardest to trace."""
    torch.compiler.reset()
    with mock.patch.object(DISPATCHED, "on_gpu", lambda tensor: True):
        yield


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(
    ("reduction", "counts", "graphs"), [("mean", (5, 150, 4112, 4113, 9000), 2), ("none", (4113, 9000), 1)]
)
def test_the_token_count_can_change_without_recompiling(device, reduction, counts, graphs):
    options = {"reduction": reduction, "return_entropy": True}
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda *tensors: LOSS.fused(*tensors, **options), fullgraph=True, backend=counter)

    def with_any_count(hidden, weight, labels, bias):
        for tensor in (hidden, labels):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(hidden, weight, labels, bias)

    for tokens in counts:
        inputs = sample(tokens, 8, 70, torch.bfloat16, device)
        grads = grads_for(inputs, **options)
        assert_same_results(run(with_any_count, inputs, grads), run(LOSS.fused, inputs, grads, **options))
    assert counter.frame_count == graphs  # One for a single chunk, and one for several.


@pytest.mark.usefixtures("compiler")
def test_inductor(device):
    """It trusts the schemas about what is written, and the kernels write through flat views of their results."""

    def every_way(hidden, weight, labels):
        kept = fusedops.linear_cross_entropy(hidden[0], weight[0], labels)
        formed, entropy = fusedops.linear_cross_entropy(
            hidden[1], weight[1], labels, chunk_tokens=4, return_entropy=True
        )
        return kept, formed, entropy, fusedops.token_log_probs(hidden[2], weight[2], labels, chunk_tokens=4)

    def flat(h0, h1, h2, w0, w1, w2, labels):
        return every_way((h0, h1, h2), (w0, w1, w2), labels)

    inputs = {f"{name}{i}": torch.randn(shape) for name, shape in (("h", (2, 5, 8)), ("w", (70, 8))) for i in range(3)}
    inputs = {name: tensor.to(device, torch.bfloat16).requires_grad_() for name, tensor in inputs.items()}
    inputs["labels"] = torch.randint(70, (2, 5), device=device)
    grads = [torch.randn((), device=device), torch.randn((), device=device), None, torch.randn(2, 5, device=device)]
    compiled = torch.compile(flat, fullgraph=True, **INDUCTOR)
    assert_same_results(run(compiled, inputs, grads), run(flat, inputs, grads))


@each_mode
@each_dtype
def test_numpy(mode, dtype):
    inputs = sample(12, 16, 70, dtype)
    inputs |= {"hidden": inputs["hidden"].unflatten(0, (3, 4)), "labels": inputs["labels"].unflatten(0, (3, 4))}
    options = mode_options(mode, inputs)
    grads, arrays = grads_for(inputs, **options), [to_numpy(tensor) for tensor in inputs.values()]
    loss = fusedops.linear_cross_entropy(*arrays, softcap=5.0, **options)
    gradients = linear_cross_entropy.backward(to_numpy(grads[0]), *arrays, make_options("loss", softcap=5.0), **options)
    results = dict(zip(("out0", "dhidden", "dweight", "dbias"), map(from_numpy, (loss, *gradients)), strict=True))
    assert_results_accurate(LOSS, results, inputs, grads, softcap=5.0, **options)
    some = linear_cross_entropy.backward(to_numpy(grads[0]), *arrays[:3], needed=(True, False, True), **options)
    assert [each is None for each in some] == [False, True, True]


BAD_ARRAYS = [
    ("hidden", lambda t: t[:, :-1]),
    ("hidden", lambda t: t[0, 0]),
    ("hidden", lambda t: t.double()),
    ("hidden", lambda t: t.tolist()),
    ("weight", lambda t: t[0]),
    ("weight", lambda t: t[:0]),
    ("weight", lambda t: t.half()),
    ("weight", lambda t: t.to("meta")),
    ("weight", lambda t: t.detach().numpy()),
    ("weight", lambda t: None),
    ("labels", lambda t: t[1:]),
    ("labels", lambda t: t[None]),
    ("labels", lambda t: t.float()),
    ("labels", lambda t: t.to("meta")),
    ("labels", lambda t: t.tolist()),
    ("bias", lambda t: t[1:]),
    ("bias", lambda t: t.half()),
    ("bias", lambda t: 1.0),
]


@pytest.mark.parametrize("function", [fusedops.linear_cross_entropy, fusedops.token_log_probs])
def test_bad_input(function):
    inputs = sample(5, 8, 11)
    with recorded_launches() as launches:
        for name, spoil in BAD_ARRAYS:
            message = assert_refused(function, list({**inputs, name: spoil(inputs[name])}.values()), name)
            assert message.startswith(f"{function.__name__}: ")
        for name, value in (("chunk_tokens", 0), ("chunk_tokens", 2.0), ("softcap", 0), ("ignore_index", None)):
            assert_refused(function, list(inputs.values()), name, **{name: value})
    assert not launches


def test_bad_incoming_gradient():
    arrays = [to_numpy(tensor) for tensor in sample(5, 8, 11).values()]
    for dloss, reduction in ((np.ones(5, "f"), "mean"), (np.ones(1, "f"), "none"), (np.ones(()), "sum"), (1.0, "sum")):
        assert_refused(linear_cross_entropy.backward, [dloss, *arrays], "dloss", reduction=reduction)


def _spread(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def test_the_kernel_refuses_arrays_that_break_its_contract():
    inputs = sample(12, 8, 70, torch.bfloat16)
    with (
        mock.patch.multiple(DIRECT, on_gpu=lambda tensor: True, suit_hopper=lambda weights: False),
        recorded_launches() as launches,
    ):
        LOSS.fused(*inputs.values(), chunk_tokens=5)
    good = arguments_of(launches[0])
    contiguous = ("order", "counts", "factors", "row_scales", "sums", "dhidden", "dbias", "packed", "parts")
    spoiled = [(name, _spread(good[name])) for name in (*contiguous, "workspace")]
    spoiled += [(name, good[name].long()) for name in ("order", "counts")]
    spoiled += [(name, good[name][1:]) for name in ("counts", "sums", "parts")]
    spoiled += [
        ("factors", good["factors"][:, :70].contiguous()),
        ("packed", None),
        ("parts", None),
        ("dlosses", torch.ones(2)),
    ]
    spoiled += [("dweight", good["dweight"].bfloat16()), ("dhidden", good["dhidden"].half())]
    for name, value in spoiled:
        assert_refused(DIRECT.kernels.head_loss, list({**good, name: value}.values()), name)
    assert_refused(DIRECT.kernels.head_loss, list({**good, "keep": True}.values()), "keep")
