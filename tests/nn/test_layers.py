"""Linear, GroupedLinear and BatchedLinear without FP8."""

import copy
import itertools
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from fusedops import nn
from fusedops.fp8 import fp8_model_init
from tests.support.accuracy import assert_same_bits, assert_same_results
from tests.support.layers import SPLITS, build, check, each_kind, forward, named, sample, step
from tests.support.memory import guarded_allocations, recorded_allocations, recorded_launches
from tests.support.ops import each_dtype


@each_kind
@each_dtype
@pytest.mark.parametrize(("inputs", "outputs", "bias"), [(17, 5, True), (136, 264, True), (64, 72, False)])
def test_accuracy(kernel_device, kind, dtype, inputs, outputs, bias):
    layer = build(kind, inputs, outputs, dtype, kernel_device, bias=bias)
    with guarded_allocations():
        check(layer, *sample(layer))


@pytest.mark.parametrize(("gemms", "kind"), [(1, "grouped"), (2, "batched"), (256, "batched")])
def test_the_fewest_and_the_most_gemms(device, gemms, kind):
    layer, splits = build(kind, 16, 24, device=device, gemms=gemms), [5, *torch.randint(4, (gemms - 1,)).tolist()]
    x, dy = sample(layer, sum(splits))
    assert_same_results(step(layer, x, dy, torch.tensor(splits, device=device)), check(layer, x, dy, splits))


def test_parameters():
    batched = nn.BatchedLinear(4, 300, 50, params_dtype=torch.float16)
    shapes = {name: tuple(each.shape) for name, each in batched.state_dict().items()}
    assert shapes == {"weight0": (100, 300), "bias0": (100,), "weight1": (100, 300), "bias1": (100,)}
    assert list(nn.GroupedLinear(3, 4, 5, bias=False).state_dict()) == ["weight0", "weight1", "weight2"]
    late = nn.BatchedLinear(4, 300, 50, params_dtype=torch.float16, device="meta").to_empty(device="cpu")
    late.reset_parameters()
    for layer in (batched, late):
        assert layer.weight1.dtype == torch.float16 and not layer.bias1.any()
        assert layer.weight1.std().item() == pytest.approx(0.023, rel=0.02)


def test_batch_count_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("NVTE_MOE_BATCHCOUNT", "4")
    assert nn.BatchedLinear(8, 3, 5).weight1.shape == (20, 3)
    assert nn.BatchedLinear(8, 3, 5, batch_count=8).weight0.shape == (40, 3)
    monkeypatch.setenv("NVTE_MOE_BATCHCOUNT", "many")
    with pytest.raises(ValueError, match="NVTE_MOE_BATCHCOUNT is 'many'"):
        nn.BatchedLinear(8, 3, 5)


@pytest.mark.parametrize("bias", [False, True])
def test_checkpoints_of_torch_s_linear_load_both_ways(bias):
    ours, theirs, x = nn.Linear(8, 4, bias), torch.nn.Linear(8, 4, bias), torch.randn(3, 8)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(copy.deepcopy(ours)(x), theirs(x))
    theirs.load_state_dict(ours.state_dict())


@each_kind
def test_leading_dimensions_and_strides(device, kind):
    layer = build(kind, device=device)
    x, dy = sample(layer, 3, 2, 50)
    check(layer, x, dy)
    check(layer, x.transpose(0, 2), dy[0, 0, 0].expand(50, 2, 3, -1))
    check(layer, x[0, 0, 0], dy[0, 0, 0], [0, 0, 0, 1, 0, 0])


@each_kind
@pytest.mark.parametrize("count", [1, 6])
def test_transposed_weights(kernel_device, kind, count):
    layer = build(kind, device=kernel_device)
    for weight in list(named(layer, "weight").values())[:count]:
        weight.data = weight.data.T.contiguous().T
    check(layer, *sample(layer))


@each_kind
def test_no_tokens(kernel_device, kind):
    layer = build(kind, device=kernel_device)
    with guarded_allocations():
        results = check(layer, *sample(layer, 0), [0] * 6)
    assert not any(each.any() for each in results.values())


def test_every_form_of_splits(device):
    layer = build("batched", device=device)
    x, dy = sample(layer)
    expected, on_device = step(layer, x, dy, list(SPLITS)), torch.tensor(SPLITS, device=device)
    for splits in (
        np.array(SPLITS),
        list(np.array(SPLITS)),
        on_device.cpu(),
        on_device.int(),
        on_device.repeat_interleave(2)[::2],
    ):
        assert_same_results(step(layer, x, dy, splits), expected)


def test_splits_may_change_before_backward(device):
    layer = build("batched", device=device)
    x, dy = sample(layer)
    expected, splits = step(layer, x, dy)["dx"], torch.tensor(SPLITS, device=device)
    y = layer(x, splits)
    layer(x, splits.copy_(splits.flip(0)))
    assert_same_bits(torch.autograd.grad(y, x, dy)[0], expected)


@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
def test_autocast(device, kind, dtype):
    layer = build(kind, dtype=dtype, device=device)
    x, dy = sample(layer)
    ours = step(layer, x, dy.bfloat16(), context=partial(torch.autocast, device, torch.bfloat16))
    expected = check(copy.deepcopy(layer).bfloat16(), x.bfloat16(), dy.bfloat16())
    assert_same_bits(ours.pop("out0"), expected["out0"])
    for name, gradient in ours.items():
        assert gradient.dtype == dtype
        assert (gradient - expected[name]).norm() <= torch.finfo(torch.bfloat16).eps * gradient.norm()


@each_kind
def test_frozen_inputs(device, kind):
    layer = build(kind, device=device)
    x, dy = sample(layer)
    expected = step(layer, x, dy)
    for trained in list(itertools.product((False, True), repeat=3))[1:]:
        for flag, tensors in zip(trained, ({"x": x}, named(layer, "weight"), named(layer, "bias")), strict=True):
            for each in tensors.values():
                each.requires_grad_(flag)
        with recorded_launches() as launches:
            results = step(layer, x, dy)
        assert len(launches) == 1 + sum(trained) + (kind != "linear")
        wanted = ("out", *itertools.compress(("dx", "dweight", "dbias"), trained))
        assert_same_results(results, {name: each for name, each in expected.items() if name.startswith(wanted)})


def test_some_frozen_weights(device):
    layer = build("grouped", device=device)
    layer.weight0.requires_grad = layer.weight3.requires_grad = layer.bias2.requires_grad = False
    check(layer, *sample(layer))


@each_kind
def test_a_frozen_layer_does_not_keep_its_input(kind):
    layer = build(kind).requires_grad_(False)
    x = 2 * sample(layer)[0]
    y, kept = forward(layer, x), weakref.ref(x)
    del x
    assert y.requires_grad and kept() is None


@pytest.mark.parametrize("kind", ["grouped", "batched"])
def test_parameters_and_gradients_are_not_copied(device, kind):
    layer = build(kind, device=device)
    with recorded_launches() as launches, recorded_allocations() as allocated:
        results = step(layer, *sample(layer))
    _, (weights, *_), _, (biases, *_), *_ = launches[1][1]
    assert list(map(id, (*weights, *biases))) == list(map(id, (named(layer, "weight") | named(layer, "bias")).values()))
    assert len(allocated) == 5
    storages = {each.untyped_storage().data_ptr() for each in allocated}
    assert all(each.untyped_storage().data_ptr() in storages for name, each in results.items() if name != "dx")


@each_kind
def test_training_follows_the_weights(device, kind):
    layer = build(kind, dtype=torch.float32, device=device)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.1, fused=True)
    for first in (True, False):
        step(layer, *sample(layer), is_first_microbatch=first)
        optimizer.step()
        check(layer, *sample(layer))


@each_kind
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, kind, reentrant):
    layer = build(kind, device=device)
    x, dy = sample(layer)
    expected = step(layer, x, dy)
    layer.zero_grad()
    checkpoint(forward, layer, x, use_reentrant=reentrant).backward(dy)
    for name, each in (("x", x), *layer.named_parameters()):
        assert_same_bits(each.grad, expected[f"d{name}"])


def test_a_pruned_weight():
    layer = build("grouped", bias=False)
    prune.random_unstructured(layer, "weight0", amount=1.0)
    assert not forward(layer, sample(layer)[0])[: SPLITS[0]].any()


@each_kind
def test_fp8_parameters_outside_fp8_autocast(device, kind):
    with fp8_model_init():
        layer = build(kind, device=device)
    plain = build(kind, device=device)
    for name, each in layer.named_parameters():
        getattr(plain, name).data = (each.dequantize() if "weight" in name else each).detach()
    x, dy = sample(plain)
    assert_same_results(step(layer, x, dy), step(plain, x, dy))


@each_kind
def test_a_second_derivative_raises(kind):
    layer = build(kind, dtype=torch.float32)
    x, dy = sample(layer)
    with torch.autocast("cpu", torch.bfloat16):
        y = forward(layer, x)
    (dx,) = torch.autograd.grad(y, x, dy.bfloat16(), create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(dx.sum() + y.sum(), next(layer.parameters()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_gemms": 0}, "num_gemms is 0"),
        ({"num_gemms": 258}, "at most 256"),
        ({"num_gemms": 3}, "multiple of batch_count, 2"),
        ({"batch_count": 0}, "batch_count is 0"),
        ({"in_features": 4.0}, "in_features must be an integer"),
        ({"out_features": -1}, "out_features is -1"),
        ({"params_dtype": torch.float64}, "params_dtype is torch.float64"),
        ({"parallel_mode": "diagonal"}, "parallel_mode is 'diagonal'"),
        ({"parallel_mode": "row", "tp_size": 0}, "tp_size is 0"),
        ({"parallel_mode": "row", "tp_size": 3}, "in_features is 4 but must be a multiple of tp_size, 3"),
        ({"parallel_mode": "column", "tp_size": 8}, "out_features is 4 but must be a multiple of tp_size, 8"),
        ({"parallel_mode": "column", "tp_group": [0, 1]}, "tp_group must be a ProcessGroup"),
    ],
)
def test_bad_construction(options, message):
    with pytest.raises((ValueError, TypeError), match=f"BatchedLinear: .*{message}"):
        nn.BatchedLinear(**{"num_gemms": 4, "in_features": 4, "out_features": 4} | options)


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ([100, 100, 50, 0, 0, 0], "adds up to 250 but x has 300 rows"),
        (torch.tensor([300, 1, 0, 0, 0, 0]), "adds up to 301"),
        ([301, -1, 0, 0, 0, 0], r"\[1\] is -1"),
        ([300], "has 1 groups but the layer has 6 GEMMs"),
        ([0] * 300, "has 300 groups but"),
        ([50.0] * 6, "integers, not float"),
        ([2**70] * 6, "too large"),
        (torch.tensor(300), "list of integers"),
        (None, "not NoneType"),
    ],
)
def test_bad_splits(device, splits, message):
    layer = build("grouped", device=device)
    with pytest.raises((ValueError, TypeError), match=f"m_splits.*{message}"):
        layer(sample(layer)[0], splits)


@each_kind
def test_bad_input(device, kind):
    layer = build(kind, device=device)
    x = sample(layer)[0]
    for bad, message in (
        (x[:, 1:], r"\[300, 63\] but must be \[..., 64\]"),
        (x[0, 0], "shape"),
        (x.float(), "x has float32"),
        (None, "x must be a tensor"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            forward(layer, bad)
