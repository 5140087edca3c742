"""The dropout kernel, whose mask is a function of the seed and an element's place."""

import math

import numpy as np
import pytest
import torch

from fusedops import _C
from tests.support.accuracy import assert_same_bits
from tests.support.gemm_checks import ALL, assert_only_written, launch, memories_of
from tests.support.gemm_draws import GemmDraw
from tests.support.ops import each_dtype

_WORD = 2**32


def philox(counter, key):
    """Philox4x32-10, of words that may be arrays."""
    a, b, c, d = (np.asarray(word, np.uint64) for word in counter)
    size = np.uint64(_WORD)
    for step in range(10):
        keys = [
            np.uint64((word + step * bump) % _WORD) for word, bump in zip(key, (0x9E3779B9, 0xBB67AE85), strict=True)
        ]
        left, right = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = right // size ^ b ^ keys[0], right % size, left // size ^ d ^ keys[1], left % size
    return np.stack([a, b, c, d], -1).astype("<u4")


def expected_mask(rows, columns, seed, probability):
    row, run = np.indices((rows, -(-columns // 8)))
    words = philox((run, row, 0, 0), (seed % _WORD, seed // _WORD % _WORD))
    draws = words.view("<u2").reshape(rows, -1)[:, :columns].astype(np.int64)
    return torch.from_numpy(draws >= round(probability * 2**16))


def dropped(x, probability, seed=1):
    y = torch.full_like(x, math.nan)
    _C.dropout(x, torch.tensor([seed], device=x.device), y, probability, False)
    return y


def assert_rate(events, probability):
    """To within five standard deviations."""
    deviation = math.sqrt(probability * (1 - probability) / events.numel())
    assert abs(events.double().mean().item() - probability) < 5 * deviation


@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [
        ((0,) * 4, (0,) * 2, (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((_WORD - 1,) * 4, (_WORD - 1,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
    ids=["zeros", "ones", "pi"],
)
def test_the_reference_gives_random123_s_known_answers(counter, key, answer):
    assert tuple(philox(counter, key).tolist()) == answer


@each_dtype
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("fast", [False, True], ids=["any strides", "packets"])
def test_the_mask_is_philox_s(kernel_device, dtype, accumulate, fast):
    shapes = [(1, 8), (67, 264), (300, 8)] if fast else [(1, 1), (67, 259), (33, 64), (300, 7), (1, 4100), (70, 1)]
    for number, shape in enumerate(shapes):
        draw = GemmDraw(number, kernel_device, fast=fast, dtype=dtype)
        seed = draw.randrange(-(2**63), 2**63)
        x, y = draw.place(torch.randn(shape)), draw.place(torch.randn(shape))
        kept = torch.where(expected_mask(*shape, seed, 0.3).to(kernel_device), x, 0)
        expected = y + kept if accumulate else kept
        call = {"x": x, "seed": torch.tensor([seed], device=kernel_device), "y": y}
        memories = memories_of(call)
        launch("dropout", call | {"probability": 0.3, "accumulate": accumulate})
        assert_same_bits(y, expected)
        assert_only_written(call, memories, {"y": ALL})


@pytest.mark.sanitize
@pytest.mark.parametrize("columns", [24, 27])
def test_in_place_and_from_a_broadcast_row(kernel_device, columns):
    row, seed = torch.randn(columns).to(kernel_device, torch.bfloat16), torch.tensor([9], device=kernel_device)
    expected = torch.where(expected_mask(5, columns, 9, 0.5).to(kernel_device), row, 0)
    x = row.repeat(5, 1)
    _C.dropout(x, seed, x, 0.5, False)
    assert_same_bits(x, expected)
    assert_same_bits(dropped(row.expand(5, -1), 0.5, 9), expected)


@pytest.mark.parametrize("probability", [0.001, 0.05, 0.5, 0.9])
def test_the_rate(device, probability):
    is_dropped = dropped(torch.ones(512, 1024, device=device), probability) == 0
    assert_rate(is_dropped, probability)
    for place in range(8):
        assert_rate(is_dropped[:, place::8], probability)


def test_masks_are_independent(device):
    """Two fair masks then agree half the time."""
    ones = torch.ones(512, 512, device=device)
    mask = dropped(ones, 0.5)
    for distance in (1, 2, 8, 256):
        assert_rate(mask[distance:] == mask[:-distance], 0.5)
        assert_rate(mask[:, distance:] == mask[:, :-distance], 0.5)
    for seed in (0, 2, 1 + _WORD):
        assert_rate(mask == dropped(ones, 0.5, seed), 0.5)


@each_dtype
def test_all_or_nothing_is_kept(kernel_device, dtype):
    """There are enough elements for the least and the greatest draw to come up."""
    x = torch.randn(1024, 512).to(kernel_device, dtype)
    x[0, :4] = torch.tensor([math.nan, math.inf, -math.inf, -0.0])
    assert_same_bits(dropped(x, 0.0), x)
    assert_same_bits(dropped(x, 1.0), torch.zeros_like(x))


@pytest.mark.parametrize("shape", [(0, 8), (8, 0)], ids=str)
def test_no_elements(kernel_device, shape):
    room = torch.ones(8, 8, device=kernel_device)
    y = room[: shape[0], : shape[1]]
    _C.dropout(torch.zeros_like(y), torch.tensor([1], device=kernel_device), y, 0.5, False)
    assert (room == 1).all()


@pytest.mark.cuda
def test_a_captured_graph_reads_the_seed_at_each_replay():
    x, y, seed = torch.ones(9, 64, device="cuda"), torch.empty(9, 64, device="cuda"), torch.tensor([1], device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _C.dropout(x, seed, y, 0.5, False)
    seed.fill_(2)
    graph.replay()
    assert_same_bits(y.cpu(), expected_mask(9, 64, 2, 0.5).float())


@pytest.mark.parametrize(
    ("seed", "probability", "error", "message"),
    [
        (torch.tensor([1]), -0.5, ValueError, "probability is -0.5 but must be from 0 to 1"),
        (torch.tensor([1]), 1.5, ValueError, "probability is 1.5 but"),
        (torch.tensor([1]), math.nan, ValueError, "probability is nan but"),
        (torch.tensor([1, 2]), 0.5, ValueError, r"seed has shape \[2\] but must be \[1\]"),
        (torch.tensor([1]).int(), 0.5, TypeError, "seed has dtype int32 but must be int64"),
    ],
)
def test_refusals(seed, probability, error, message):
    with pytest.raises(error, match=message):
        _C.dropout(torch.ones(2, 8), seed, torch.empty(2, 8), probability, False)
