"""The routing kernels, each against a few lines of PyTorch."""

import math

import pytest
import torch

from fusedops import _C
from fusedops.arrays.torch import DIRECT
from fusedops.ops import routing
from tests.support.accuracy import assert_accurate, assert_same_bits
from tests.support.draws import Draw
from tests.support.memory import guarded_allocations
from tests.support.ops import each_dtype
from tests.support.references import gathered
from tests.support.refusals import assert_refused

REMOTE, BAD = -1, -2


def assert_routed(index, weights, experts):
    with guarded_allocations():
        ours = routing.route(DIRECT, index, weights, experts, needs_slots=True)
    ids = index.flatten().long().cpu()
    local = ids < experts
    order = torch.where(local, ids, experts).sort(stable=True).indices
    used = torch.arange(len(ids)) < local.sum()
    expected = routing.Routing(
        offsets=ids[local].bincount(minlength=experts).cumsum(0),
        token_of_row=torch.where(used, order // max(index.shape[1], 1), -1),
        row_of_slot=torch.where(local, order.argsort(), REMOTE).view(index.shape),
        scales=torch.where(used, weights.flatten().float().cpu()[order], 0),
        slot_of_row=torch.where(used, order, -1),
    )
    for name, actual, wanted in zip(ours._fields, ours, expected, strict=True):
        assert torch.equal(actual.cpu(), wanted.to(actual.dtype)), name


# Around a warp, the most that one block takes, the most blocks, and the experts at which a block loses warps.
@pytest.mark.parametrize(
    ("tokens", "k", "experts"),
    [
        *((0, 2, 3), (5, 0, 3), (1, 1, 1), (1, 8, 128), (33, 1, 16), (67, 3, 33), (512, 8, 128), (4097, 1, 8)),
        *((1031, 16, 512), (700, 6, 600), (24576, 8, 128), (40001, 7, 5), (300, 20, 1500), (9, 2, 4096)),
        (3000, 4, 4096),
    ],
    ids=str,
)
def test_route_is_a_stable_sort(device, tokens, k, experts):
    weights = torch.randn(tokens, k, device=device)
    assert_routed(torch.randint(experts, (tokens, k), device=device), weights, experts)
    strided = torch.randint(experts + 1, (k, 2 * tokens), device=device, dtype=torch.int32)[:, ::2].T
    assert_routed(strided, weights.bfloat16().T.contiguous().T, experts)
    for everyone in (0, experts - 1, experts):
        assert_routed(torch.tensor(everyone, device=device).expand(tokens, k), weights.half(), experts)


def test_one_block_can_route_any_number(device, monkeypatch):
    monkeypatch.setattr(routing, "_ONE_BLOCK_ROWS", math.inf)
    assert_routed(torch.randint(9, (9001, 2), device=device), torch.randn(9001, 2, device=device), 8)


def test_route_refuses_what_it_cannot_hold():
    index, weights = torch.zeros(3, 2, dtype=torch.int64), torch.ones(3, 2)
    for experts in (0, routing.MOST_EXPERTS + 1):
        assert "4096" in assert_refused(routing.route, [DIRECT, index, weights, experts], "experts", ValueError)
    offsets, token_of_row, row_of_slot, scales, _ = routing.route(DIRECT, index, weights, 4)
    short = [index, weights, offsets, token_of_row[1:], None, row_of_slot, scales[1:], None]
    assert_refused(_C.route, short, "token_of_row", ValueError)
    wide = [index, weights, offsets.long(), token_of_row, None, row_of_slot, scales, None]
    assert_refused(_C.route, wide, "offsets", TypeError)


def sizes(draw):
    """(tokens, k, columns)."""
    k, columns = draw.choice((1, 2, 3, 4, 6, 8, 16, 19)), draw.choice((8, 72, 1032) if draw.fast else (9, 41, 264))
    return draw.randint(256 // k + 1, 400 // k + 1), k, columns


def shuffled_rows(tokens, k, device):
    """Each row once, but for some remote slots."""
    row_of_slot = torch.randperm(tokens * k, device=device).int().view(tokens, k)
    return row_of_slot.masked_fill(torch.rand(tokens, k, device=device) < 0.2, REMOTE)


def unused_made_nan(matrix, used_rows):
    unused = torch.ones(len(matrix), dtype=torch.bool, device=matrix.device)
    unused[used_rows] = False
    return matrix.masked_fill(unused.view(-1, *[1] * (matrix.ndim - 1)), math.nan)


@pytest.mark.parametrize("seed", range(18))
def test_gather_rows_gives_eager_s_bits(kernel_device, seed):
    draw = Draw(seed, kernel_device)
    tokens, k, columns = sizes(draw)
    x, dtype = draw.tensor((tokens, columns), trainable=False), draw.other_dtype()
    index = torch.randint(-2, tokens + 2, (tokens * k,), device=kernel_device, dtype=(torch.int32, torch.int64)[k % 2])
    scales = draw.tensor(index.shape, draw.other_dtype(), trainable=False).abs()
    with guarded_allocations():
        assert_same_bits(routing.gather_rows(DIRECT, x, index), gathered(x, index))
        expected = (gathered(x, index).float() * scales[:, None].float()).to(dtype)
        assert_same_bits(routing.gather_rows(DIRECT, x, index, scales, dtype), expected)
        scales = scales[:tokens].to(x.dtype)
        assert_same_bits(routing.gather_rows(DIRECT, x, None, scales), x * scales[:, None])


@pytest.mark.parametrize("seed", range(27))
def test_combine(kernel_device, seed):
    draw = Draw(seed, kernel_device)
    tokens, k, columns = sizes(draw)
    row_of_slot, scattered, dtype = shuffled_rows(tokens, k, kernel_device), draw.chance(0.3), draw.other_dtype()
    slots = torch.arange(tokens * k, device=kernel_device).view(tokens, k)
    source = torch.where(row_of_slot >= 0, slots, REMOTE) if scattered else row_of_slot
    y = draw.tensor((tokens * k, columns), trainable=False)
    y = unused_made_nan(y, source[source >= 0]) if draw.chance(0.5) else y
    scales = unused_made_nan(torch.randn(tokens * k, device=kernel_device), row_of_slot[row_of_slot >= 0])
    scales = scales if draw.chance(0.7) else None
    addend = draw.tensor((tokens, columns), dtype, trainable=False) if draw.chance(0.5) else None
    with guarded_allocations():
        out = DIRECT.empty(y, (tokens, columns), dtype)
        routing.combine(DIRECT, y, row_of_slot, scales, out, addend=addend, scattered=scattered)

    terms = gathered(y, source).double() * (1 if scales is None else gathered(scales, row_of_slot)[..., None])
    exact, eager = terms.sum(1), terms.float().sum(1)
    if addend is not None:
        exact, eager = exact + addend, eager.to(y.dtype).float() + addend
    assert_accurate(out, eager.to(dtype), exact, terms.abs().sum(1))


@pytest.mark.parametrize("seed", range(27))
def test_weight_gradient(kernel_device, seed):
    draw = Draw(seed, kernel_device)
    tokens, k, columns = sizes(draw)
    rows, row_of_slot = tokens * k, shuffled_rows(tokens, k, kernel_device)
    weights = torch.empty(tokens, k, dtype=draw.other_dtype(), device=kernel_device)
    dscales = draw.tensor((rows, draw.choice((1, 2, 6, 23, 112, 200))), torch.float32, trainable=False)
    terms, operands = gathered(dscales, row_of_slot).double(), []
    if draw.chance(0.7):
        offsets = torch.tensor([0, 7, 7, 100, rows, rows], device=kernel_device) if draw.chance(0.5) else None
        x = draw.tensor((tokens, columns), draw.other_dtype(), trainable=False)
        partners = draw.tensor((rows if offsets is None else len(offsets), columns), trainable=False)
        every_row = torch.arange(rows, device=kernel_device)
        by_row = partners if offsets is None else partners[torch.searchsorted(offsets, every_row, right=True)]
        products = x[:, None].double() * gathered(by_row, row_of_slot)
        dscales = dscales if draw.chance(0.5) else None
        terms, operands = products if dscales is None else torch.cat([terms, products], -1), [x, partners, offsets]
    with guarded_allocations():
        ours = routing.weight_gradient(DIRECT, weights, row_of_slot, dscales, *operands)
    assert_accurate(ours, terms.float().sum(-1).to(weights.dtype), terms.sum(-1), terms.abs().sum(-1))


@each_dtype
@pytest.mark.parametrize("columns", [5, 64])
@pytest.mark.parametrize("wild", [BAD, -3, 6, 2**31 - 1, -(2**31)])
def test_a_row_that_does_not_exist_gives_nan(kernel_device, dtype, columns, wild):
    row_of_slot = torch.tensor([[0, 1], [wild, 2], [REMOTE, REMOTE]], dtype=torch.int32, device=kernel_device)
    y, x = (torch.ones(rows, columns, dtype=dtype, device=kernel_device) for rows in (6, 3))
    out = routing.combine(DIRECT, y, row_of_slot, torch.ones(6, device=kernel_device), torch.empty_like(x))
    assert_same_bits(out, x * x.new_tensor([[2], [math.nan], [0]]))
    dweights = routing.weight_gradient(DIRECT, x[:, :2], row_of_slot, None, x, y)
    assert_same_bits(dweights, x.new_tensor([[columns, columns], [math.nan, columns], [0, 0]]))


@pytest.mark.cuda
def test_offsets_past_32_bits():
    """Only the last row of a large array is ever touched."""
    rows, columns = 2**19 + 1, 4096
    y = torch.empty(rows, columns, dtype=torch.bfloat16, device="cuda")
    y[-1] = 3
    last = torch.tensor([rows - 1], dtype=torch.int32, device="cuda")
    assert (routing.gather_rows(DIRECT, y, last) == 3).all()
    row_of_slot = torch.full((1, rows), REMOTE, dtype=torch.int32, device="cuda")
    row_of_slot[0, 0] = rows - 1
    assert (routing.combine(DIRECT, y, row_of_slot, None, torch.empty_like(y[:1])) == 3).all()
    assert routing.weight_gradient(DIRECT, y[:1, :1], last[None], None, y[-1:], y).item() == 9 * columns
