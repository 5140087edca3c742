"""The causal convolution: known values, drawn cases, and what one document may do to another."""

import math
import random

import pytest
import torch

import fusedops
from tests.support.accuracy import assert_same_bits, run
from tests.support.convolution import CONVOLUTION, fused, sample, sample_packed
from tests.support.ops import DTYPES, assert_repeatable, check, each_dtype, randn, trainable_mixes, with_trainable

LAYOUTS = {
    "dense": lambda x: x,
    "channels first": lambda x: x.mT.contiguous().mT,
    "some channels": lambda x: torch.cat([x, x], 2)[..., x.shape[2] :],
    "some positions": lambda x: torch.cat([x, x], 1)[:, : x.shape[1]],
    "unaligned": lambda x: torch.cat([x[..., :1], x], 2)[..., 1:],
}


@each_dtype
@pytest.mark.parametrize(
    ("boundaries", "y", "dx", "dweight"),
    [([0, 2, 3], [2, 6, 8], [2, 1, 1], [2, 14]), ([0, 2], [2, 6, 0], [2, 1, 0], [2, 6])],
)
def test_known_values(kernel_device, dtype, boundaries, y, dx, dweight):
    x = torch.tensor([2, 4, 8], dtype=dtype, device=kernel_device)[None, :, None].repeat(1, 1, 8).requires_grad_()
    inputs = {"x": x, "weight": x.new_ones(8, 2).requires_grad_(), "bias": None}
    results = run(fused, inputs | {"cu_seqlens": torch.tensor(boundaries, device=kernel_device)}, [torch.ones_like(x)])
    assert results["out0"][0].T.tolist() == [y] * 8
    assert results["dx"][0].T.tolist() == [dx] * 8
    assert results["dweight"].tolist() == [dweight] * 8


@pytest.mark.parametrize("seed", range(96))
def test_drawn_cases(kernel_device, seed):
    draw = random.Random(seed)
    sequences, positions = draw.randint(1, 3), draw.choice([1, 2, 3, 7, 31, 64, 65, 150])
    taps, dtype = draw.choice([3, 4, seed % 8 + 1]), DTYPES[seed % 3]
    inputs = sample(positions, draw.choice([1, 6, 8, 36, 132]), dtype, kernel_device, sequences=sequences, taps=taps)
    inputs["x"] = draw.choice(list(LAYOUTS.values()))(inputs["x"].detach()).requires_grad_()
    if draw.random() < 0.3:
        inputs["bias"] = None
    if draw.random() < 0.6:
        cuts = sorted(draw.randint(1, sequences * positions) for _ in range(draw.choice([1, 3, 20])))
        cuts += [sequences * positions] * draw.randint(0, 2)
        inputs["cu_seqlens"] = torch.tensor([0, *cuts]).to(kernel_device, draw.choice([torch.int32, torch.int64]))
    check(CONVOLUTION, inputs, activation=draw.choice([None, "silu"]))


def test_any_inputs_may_be_frozen(kernel_device):
    inputs = sample(70, 8, torch.bfloat16, kernel_device)
    for names in trainable_mixes(inputs):
        check(CONVOLUTION, with_trainable(inputs, names), activation="silu")


def test_autocast(kernel_device):
    inputs = sample(9, 8, torch.float32, kernel_device).values()
    with torch.autocast(kernel_device, torch.bfloat16):
        y = fused(*inputs)
    assert_same_bits(y, fused(*(each.bfloat16() for each in inputs)))


@pytest.mark.parametrize("taps", [3, 4, 6])
def test_a_nan_stays_in_its_document(kernel_device, taps):
    inputs = sample(40, 8, torch.bfloat16, kernel_device, taps=taps)
    inputs["cu_seqlens"] = torch.tensor([0, 30, 45, 80], device=kernel_device)
    dy = randn((2, 40, 8), torch.bfloat16, kernel_device).detach()
    clean = run(fused, inputs, [dy], activation="silu")
    for each in (inputs["x"].detach(), dy):
        each.view(80, 8)[30:45] = math.nan
    results, others = run(fused, inputs, [dy], activation="silu"), [*range(30), *range(45, 80)]
    for name in ("out0", "dx"):
        assert_same_bits(results[name].view(80, 8)[others], clean[name].view(80, 8)[others])


@pytest.mark.parametrize("shape", [(0, 5, 8), (2, 0, 8), (2, 5, 0)])
def test_empty_inputs(kernel_device, shape):
    inputs = sample(*shape[1:], torch.bfloat16, kernel_device, sequences=shape[0])
    results = run(fused, inputs, [torch.ones_like(inputs["x"])])
    assert results["out0"].shape == shape and not results["dweight"].any() and not results["dbias"].any()


def test_the_bits_repeat(kernel_device):
    assert_repeatable(CONVOLUTION, sample_packed(300, 16, torch.float32, kernel_device), activation="silu")


@pytest.mark.cuda
def test_a_models_size():
    check(CONVOLUTION, sample_packed(4099, 8192, torch.bfloat16, "cuda"), activation="silu")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": torch.ones(8, 9)}, "weight has 9 taps"),
        ({"weight": torch.ones(7, 4)}, "weight has 7 channels"),
        ({"activation": "relu"}, "activation is 'relu'"),
        ({"cu_seqlens": torch.tensor([0, 11])}, r"cu_seqlens\[1\] is 11"),
        ({"cu_seqlens": torch.tensor([0, 6, 5])}, r"cu_seqlens\[2\] is 5"),
        ({"x": torch.ones(8).expand(2, 2**29 + 1, 8)}, r"at most 2\^30"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(ValueError, match=f"causal_conv1d: .*{message}"):
        fusedops.causal_conv1d(**sample(5, 8) | changes)
