"""Column- and row-parallel linear layers, against the whole layer in one process."""

import contextlib
import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from fusedops import fp8, nn
from fusedops.nn.parallel import TensorParallel
from tests.hf.models import assert_same, pickled
from tests.support import layers
from tests.support.accuracy import assert_accurate, assert_same_results
from tests.support.fp8_reference import RECIPES

from .ranks import everyones

pytestmark = pytest.mark.ranks(2)

INPUTS, OUTPUTS = 64, 128  # A rank's share holds whole blocks of MXFP8.

each_mode = pytest.mark.parametrize("mode", ["column", "row"])


def own(tensor, dim):
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def share(name, tensor, mode, by_sequence=False):
    """This rank's part of one of the whole layer's parameters, inputs or results."""
    if name in ("x", "dx", "out0"):
        if (name == "out0") == (mode == "column"):
            return own(tensor, -1)
        return own(tensor, 0) if by_sequence else tensor
    if mode == "column":
        return own(tensor.unflatten(0, (-1, OUTPUTS)), 1).flatten(0, 1)
    return own(tensor, 1) if "weight" in name else tensor


def shares(results, *arguments):
    return {name: share(name, each, *arguments) for name, each in results.items()}


def pair(kind, mode, dtype, device, by_sequence=False, **options):
    """A whole layer, and this rank's part of it."""
    whole = layers.build(kind, INPUTS, OUTPUTS, dtype, device, **options)
    parallel = {"parallel_mode": mode, "tp_group": dist.group.WORLD, "sequence_parallel": by_sequence}
    part = layers.build(kind, INPUTS, OUTPUTS, dtype, device, **parallel, **options)
    if dist.get_world_size() == 1:  # A lone rank skips the collectives, which are what is to be run.
        part._parallel = TensorParallel(kind, mode, 1, by_sequence)
        part.set_tensor_parallel_group(dist.group.WORLD)
    part.load_state_dict(shares(whole.state_dict(), mode))
    return whole, part


def step(part, x, dy, by_sequence=False, **options):
    x, dy = (share(name, each, part.parallel_mode, by_sequence) for name, each in (("x", x), ("out0", dy)))
    return layers.step(part, x, dy, **options)


@layers.each_kind
@each_mode
@pytest.mark.parametrize("by_sequence", [False, True], ids=["tensor", "sequence"])
def test_results_and_gradients(kind, mode, by_sequence, device):
    autocast = partial(torch.autocast, device, torch.bfloat16)
    for dtype, context in (
        (torch.float32, contextlib.nullcontext),
        (torch.bfloat16, contextlib.nullcontext),
        (torch.float32, autocast),
    ):
        whole, part = pair(kind, mode, dtype, device, by_sequence)
        x, dy = layers.sample(whole, 100, 3)
        dy = dy.bfloat16() if context is autocast else dy
        given = dy.clone()
        ours = step(part, x, dy, by_sequence, context=context)
        references = (
            layers.reference(whole, x, dy, context=context),
            *layers.exact_and_terms(whole, x, dy, layers.SPLITS),
        )
        assert ours.keys() == references[0].keys()
        for name, result in ours.items():
            assert_accurate(result, *(share(name, each[name], mode, by_sequence) for each in references), name=name)
        assert torch.equal(dy, given)


@layers.each_kind
@each_mode
@pytest.mark.parametrize("recipe", [None, "delayed", "mxfp8"])
def test_main_grad_and_fp8_over_microbatches(kind, mode, recipe, device):
    """With its amaxes reduced, each rank quantises its part to the bytes that one process would."""
    whole, part = pair(kind, mode, torch.float32, device, fuse_wgrad_accumulation=True)
    context = partial(fp8.fp8_autocast, recipe is not None, RECIPES.get(recipe))
    x, dy = layers.sample(whole)
    step(part, x, dy, context=context)  # A cold scale would be each rank's own.
    layers.step(whole, x, dy, context=context)
    for index, first in enumerate((True, False, True, None)):
        x, dy = (each * (1 + index) for each in layers.sample(whole))
        options = {"context": context, "is_first_microbatch": first}
        assert_same(step(part, x, dy, **options), shares(layers.step(whole, x, dy, **options), mode))
        ours, expected = (
            {key: w.main_grad for key, w in layers.named(each, "weight").items()} for each in (part, whole)
        )
        assert_same(ours, shares(expected, mode))
        assert_same_results(part.scaling.state_dict(), whole.scaling.state_dict())
    assert bool(part.scaling.state_dict()) == (recipe == "delayed")


def test_a_compiled_layer_shares_its_scales():
    whole, part = pair("linear", "row", torch.float32, "cpu")
    compiled, (x, dy) = torch.compile(part, backend="aot_eager", fullgraph=True), layers.sample(whole)
    for index in range(2):
        ours, expected = (
            step(compiled, x, dy, context=fp8.fp8_autocast),
            layers.step(whole, x, dy, context=fp8.fp8_autocast),
        )
        if index:  # A cold scale is each rank's own.
            assert_same(ours, shares(expected, "row"))
        assert_same_results(part.scaling.state_dict(), whole.scaling.state_dict())


@pytest.mark.parametrize("coded", [False, True], ids=["plain", "fp8 parameters"])
def test_current_scaling_is_each_shards_own(coded, device):
    context = partial(fp8.fp8_autocast, True, RECIPES["current"])
    with fp8.fp8_model_init(coded):
        part = nn.Linear(INPUTS, OUTPUTS, False, parallel_mode="row", tp_group=dist.group.WORLD, device=device)
    alone = nn.Linear(part.in_features, OUTPUTS, False, device=device)
    alone.weight = copy.deepcopy(part.weight)
    x, dy = layers.sample(part)
    x = x * (1 + dist.get_rank())
    expected = layers.step(alone, x, dy, context=context)
    dist.all_reduce(expected["out0"])
    assert_same_results(layers.step(part, x, dy, context=context), expected)


def _mlp(by_sequence, device):
    """The whole, and this rank's part."""
    (first, column), (_, row) = (pair("linear", mode, torch.float32, device, by_sequence) for mode in ("column", "row"))
    second = layers.build("linear", OUTPUTS, OUTPUTS, torch.float32, device)
    row.weight, row.bias = (torch.nn.Parameter(each.detach().clone()) for each in (own(second.weight, 1), second.bias))
    return (torch.nn.Sequential(up, torch.nn.GELU(), down) for up, down in ((first, second), (column, row)))


@pytest.mark.parametrize("by_sequence", [False, True], ids=["tensor", "sequence"])
@pytest.mark.parametrize("wrap", ["checkpoint", "compile"])
def test_an_mlp_under_checkpointing_and_the_compiler(wrap, by_sequence, device):
    whole, part = _mlp(by_sequence, device)
    if wrap == "compile":
        run = torch.compile(part, backend="aot_eager", fullgraph=True)
    else:
        run = partial(checkpoint, part, use_reentrant=False)
    x, dy = torch.randn(6, 2, INPUTS).to(device), torch.randn(6, 2, OUTPUTS).to(device)
    cut = partial(own, dim=0) if by_sequence else torch.clone
    leaves = x.clone().requires_grad_(), cut(x).clone().requires_grad_()
    expected, y = whole(leaves[0]), run(leaves[1])
    torch.autograd.backward((expected, y), (dy, cut(dy)))
    assert_same({"y": y, "dx": leaves[1].grad}, {"y": cut(expected), "dx": cut(leaves[0].grad)})
    for index, mode in ((0, "column"), (2, "row")):
        ours, stock = ({key: p.grad for key, p in each[index].named_parameters()} for each in (part, whole))
        assert_same(ours, shares(stock, mode))


@layers.each_kind
@each_mode
def test_one_seed_gives_the_parts_of_the_whole_layer(kind, mode):
    made = []
    for options in ({}, {"parallel_mode": mode, "tp_group": dist.group.WORLD}):
        torch.manual_seed(1)
        made.append(layers.build(kind, INPUTS, OUTPUTS, bias=False, **options))
    whole, part = made
    assert_same_results(part.state_dict(), shares(whole.state_dict(), mode))
    torch.manual_seed(1)
    part.reset_parameters()
    assert_same_results(part.state_dict(), shares(whole.state_dict(), mode))


@layers.each_kind
@each_mode
def test_megatrons_attributes_say_how_to_join_the_shards(kind, mode):
    whole, part = pair(kind, mode, torch.float32, "cpu")
    late, assigned = (
        layers.build(kind, INPUTS, OUTPUTS, torch.float32, "meta", parallel_mode=mode, tp_size=2) for _ in range(2)
    )
    late.to_empty(device="cpu").load_state_dict(part.state_dict())
    assigned.load_state_dict(part.state_dict(), assign=True)
    for layer in (part, copy.deepcopy(part), pickled(part), late, assigned):
        for name, shard in layer.named_parameters():
            joined = shard
            if getattr(shard, "tensor_model_parallel", False):
                pieces = [each.chunk(shard.partition_stride, shard.partition_dim) for each in everyones(shard)]
                joined = torch.cat([piece for turn in zip(*pieces, strict=True) for piece in turn], shard.partition_dim)
            assert torch.equal(joined, whole.get_parameter(name))


def test_the_group_may_come_later_and_is_never_saved():
    whole, part = pair("linear", "row", torch.float32, "cpu")
    x, dy = layers.sample(whole)
    expected = step(part, x, dy)
    assert_same_results(step(copy.deepcopy(part), x, dy), expected)
    late = nn.Linear(INPUTS, OUTPUTS, parallel_mode="row", tp_size=2)
    late.load_state_dict(part.state_dict())
    for layer in (late, pickled(part)):
        with pytest.raises(RuntimeError, match="call set_tensor_parallel_group first"):
            step(layer, x, dy)
        layer.set_tensor_parallel_group(dist.group.WORLD)
        assert_same_results(step(layer, x, dy), expected)
    assert "parallel_mode='row', tp_size=2" in repr(late)


@each_mode
@pytest.mark.parametrize("in_fp8", [False, True])
def test_a_layer_whose_group_comes_later_starts_with_its_own_part(mode, in_fp8):
    def built(**options):
        torch.manual_seed(0)
        with fp8.fp8_model_init(in_fp8):
            return nn.GroupedLinear(2, INPUTS, OUTPUTS, parallel_mode=mode, **options)

    late, expected = built(tp_size=2), built(tp_group=dist.group.WORLD)
    late.set_tensor_parallel_group(dist.group.WORLD)
    for ours, theirs in zip(late.parameters(), expected.parameters(), strict=True):
        assert torch.equal(ours, theirs)


def test_bad_input():
    for size in (1, 4):
        with pytest.raises(ValueError, match=f"tp_group has 2 ranks, but the weights were cut for {size}"):
            nn.Linear(8, 8, parallel_mode="row", tp_size=size).set_tensor_parallel_group(dist.group.WORLD)
    layer = nn.Linear(8, 8, parallel_mode="row", tp_group=dist.group.WORLD, sequence_parallel=True)
    with pytest.raises(ValueError, match=r"must be \[..., 4\]"):
        layer(torch.ones(2, 8))
    with pytest.raises(ValueError, match="tokens that 2 ranks share evenly"):
        layer(torch.ones(3, 4))
    x = torch.ones(2, 4, requires_grad=True)
    (dx,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        dx.sum().backward()
