"""DTensors given to the public functions and modules, against the same calls in one process."""

import copy
import itertools
import types
from functools import partial

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.distributed.tensor.placement_types import _StridedShard

import fusedops
from fusedops import nn
from tests.hf.models import assert_same, block_step
from tests.support import ops
from tests.support.accuracy import assert_allclose, assert_results_accurate, assert_same_results, run

from .ranks import mesh_of, whole

pytestmark = pytest.mark.ranks(4)

OPS = {op.name: op for op in ops.OPS}
ROTATIONS = ("rope", "norm_rope")
WHOLE = Replicate()


def spread(tensor, mesh, *placements):
    """A leaf with `tensor`'s values. Each element of a partial one is on one rank, so that its sum is exact."""
    known = [WHOLE if each.is_partial() else each for each in placements]
    result = distribute_tensor(tensor.detach(), mesh, known, src_data_rank=None)
    local = result.to_local()
    for dim, placement in enumerate(placements):
        if placement.is_partial():
            owners = torch.arange(local.numel(), device=local.device).view(local.shape) % mesh.size(dim)
            local = local * (owners == mesh.get_local_rank(dim))
    result = DTensor.from_local(local, mesh, placements, shape=result.shape, stride=result.stride())
    return result.requires_grad_(tensor.requires_grad)


def check(op, inputs, mesh, placements, *, gradient=None, **options):
    """Inputs without `placements` are replicated, and those with None stay plain. Returns the DTensor results."""
    grads, everywhere = ops.random_grads(op, inputs, **options), [WHOLE] * mesh.ndim
    given = {
        name: tensor if (own := placements.get(name, everywhere)) is None else spread(tensor, mesh, *own)
        for name, tensor in inputs.items()
    }
    results = run(op.fused, given, [spread(each, mesh, *gradient or everywhere) for each in grads], **options)
    assert_results_accurate(op, whole(results), inputs, grads, **options)
    return results


def activations(op, inputs):
    return [name for name in inputs if name not in (*op.parameters, "cos", "sin")]


@pytest.mark.parametrize("name", [name for name in OPS if name not in ROTATIONS])
def test_every_placement(name, device):
    """Over 4 ranks, 3 rows leave one shard empty, and 5 two uneven and one empty."""
    op, mesh = OPS[name], mesh_of(device)
    inputs = op.sample(15, 22, device=device)
    rows = activations(op, inputs)
    inputs |= {each: inputs[each].detach().view(3, 5, -1).requires_grad_() for each in rows}
    choices = (WHOLE, Partial(), Shard(0), Shard(1), Shard(2))
    for placements in itertools.product(choices, repeat=len(rows)):
        check(op, inputs, mesh, {each: [placement] for each, placement in zip(rows, placements, strict=True)})
    for gradient in choices:
        check(op, inputs, mesh, {each: [Shard(1)] for each in rows}, gradient=[gradient])
    for placement, own in itertools.product((WHOLE, Shard(1)), (Shard(0), Partial())):
        parameters = {each: [own] for each in op.parameters if inputs[each].ndim}
        check(op, inputs, mesh, {**{each: [placement] for each in rows}, **parameters})


@pytest.mark.parametrize(("name", "unsqueeze_dim"), [("rope", 1), ("rope", 2), ("norm_rope", 2)])
def test_every_placement_of_a_rotation(name, unsqueeze_dim, device):
    op, mesh = OPS[name], mesh_of(device)
    inputs = op.sample(7, 16, device=device)
    if unsqueeze_dim == 2:
        inputs |= {each: inputs[each].detach().transpose(1, 2).requires_grad_() for each in "qk"}
    choices = (WHOLE, Partial(), Shard(0), Shard(1), Shard(2), Shard(3))
    for q, k in itertools.combinations_with_replacement(choices[::-1] if name == "rope" else choices, 2):
        check(op, inputs, mesh, {"q": [q], "k": [k]}, unsqueeze_dim=unsqueeze_dim)
    for shape, q, table in itertools.product(((7, 8), (2, 7, 16)), choices[2:5], (None, [Shard(0)], [Shard(1)])):
        inputs |= {each: torch.randn(shape).to(device) for each in ("cos", "sin")}
        check(op, inputs, mesh, {"q": [q], "k": [q], "cos": table, "sin": table}, unsqueeze_dim=unsqueeze_dim)


@pytest.mark.parametrize("name", OPS)
def test_two_dimensional_mesh(name, device):
    op, mesh = OPS[name], mesh_of(device, "data", "tensor")
    inputs = op.sample(8, 16, device=device)
    rows = Shard(2 if name in ROTATIONS else 0)
    strided = _StridedShard(rows.dim, split_factor=mesh.size(1))  # as FSDP2 cuts what is cut already
    for placements in ((Shard(0), Shard(1)), (rows, rows), (strided, rows), (Partial(), rows), (Shard(1), WHOLE)):
        check(op, inputs, mesh, dict.fromkeys(activations(op, inputs), placements))


@pytest.mark.parametrize("name", OPS)
def test_sharded_rows_stay_where_they_are(name, device):
    op, mesh = OPS[name], mesh_of(device)
    inputs, rows = op.sample(64, 256, torch.bfloat16, device), Shard(2 if name in ROTATIONS else 0)
    grads = ops.random_grads(op, inputs)
    given = {key: spread(each, mesh, rows if key in activations(op, inputs) else WHOLE) for key, each in inputs.items()}
    incoming = [spread(each, mesh, rows) for each in grads]
    with CommDebugMode() as collectives:
        results = run(op.fused, given, incoming)
    assert collectives.get_total_counts() == 0
    sums = {f"d{parameter}" for parameter in op.parameters}
    assert {key: each.placements for key, each in results.items()} == {
        key: (Partial() if key in sums else rows,) for key in results
    }
    expected = run(op.fused, inputs, grads)
    assert_same_results(*[{key: each[key] for key in results.keys() - sums} for each in (whole(results), expected)])


def test_the_shards_of_a_packed_projection(device):
    mesh, inputs = mesh_of(device), ops.PACKED.sample(5, 16, device=device)
    results = check(ops.PACKED, inputs, mesh, {"gate_up": [_StridedShard(1, split_factor=2)]})
    assert results["out0"].placements == (Shard(1),)


def test_results_keep_the_layout_of_their_shards(device):
    """DTensor chooses between a view and a copy by the global strides."""
    mesh = mesh_of(device)
    x, (cos, sin) = torch.randn(2, 5, 8, 16).to(device), torch.randn(2, 5, 16).to(device)
    q = spread(x, mesh, Shard(2)).transpose(1, 2)
    ours, expected = (fusedops.rope(each, each, cos, sin)[0] for each in (q, x.transpose(1, 2)))
    assert ours.stride() == expected.stride()
    assert torch.equal(ours.transpose(1, 2).view(2, 5, -1).full_tensor(), expected.transpose(1, 2).view(2, 5, -1))


def test_layer_norm_s_result_is_contiguous(device):
    x = torch.randn(2, 8, 5, 16).to(device)
    transposed = spread(x, mesh_of(device), Shard(1)).transpose(1, 2)
    y = fusedops.layer_norm(transposed, None, None)
    assert y.is_contiguous()
    assert y.to_local().is_contiguous()
    torch.testing.assert_close(y.full_tensor(), fusedops.layer_norm(x.transpose(1, 2), None, None))


def test_optional_arguments_and_unused_results(device):
    mesh, x = mesh_of(device), ops.randn((2, 3, 5, 16), device=device)
    table = torch.randn(5, 16).to(device)
    for function in (
        lambda x: fusedops.gated_activation(x, None, "relu2"),
        lambda x: fusedops.rms_norm(x, None),
        lambda x: fusedops.layer_norm(x, None, None),
        lambda x: fusedops.add_rms_norm(x, x, None)[1],
        lambda x: fusedops.norm_rope(x, x, None, None, table, table)[1],
        lambda x: fusedops.autograd.RoPEFunction.apply(x, x, table, table)[0],
    ):
        dy = torch.randn(x.shape).to(device)
        ours = run(function, {"x": spread(x, mesh, Shard(2))}, [spread(dy, mesh, WHOLE)])
        assert_same(whole(ours), run(function, {"x": x}, [dy]))


@pytest.mark.parametrize("name", OPS)
def test_tensors_that_are_still_on_their_way(name, device):
    """torch's parallel styles hand on such activations and gradients."""
    op, mesh = OPS[name], mesh_of(device)
    inputs = op.sample(7, 16, device=device)
    grads = ops.random_grads(op, inputs)

    def late(tensor):
        result = all_reduce(tensor.detach() * (mesh.get_local_rank() == 0), "sum", mesh)
        assert type(result) is AsyncCollectiveTensor
        return result.requires_grad_(tensor.requires_grad)

    for key in inputs:
        given = inputs | {key: late(inputs[key])}
        results = ops.flat_results(op.fused(*given.values()), given, [*map(late, grads)])
        assert_results_accurate(op, {name: each.clone() for name, each in results.items()}, inputs, grads)


@pytest.mark.parametrize("norm", [partial(nn.RMSNorm, 16), partial(nn.LayerNorm, 16)], ids=["rms", "layer"])
@pytest.mark.parametrize("local", [True, False])
def test_modules_in_torchs_parallel_styles(norm, local, device):
    mesh, config = mesh_of(device), types.SimpleNamespace(hidden_size=16, intermediate_size=24)
    block = torch.nn.Sequential(norm(), nn.SwiGLUMLP(config), norm()).to(device)
    x = torch.randn(2, 8, 16).to(device)
    expected = block_step(copy.deepcopy(block), x)
    plan = {
        "0": SequenceParallel(),
        "1": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=WHOLE),
        "1.gate_proj": ColwiseParallel(use_local_output=local),
        "1.up_proj": ColwiseParallel(use_local_output=local),
        "1.down_proj": RowwiseParallel(output_layouts=Shard(1), use_local_output=local),
        "2": SequenceParallel(),
    }
    parallelize_module(block, mesh, plan)
    block.register_forward_hook(lambda module, inputs, y: y.full_tensor())
    assert_same(whole(block_step(block, spread(x, mesh, Shard(1)))), expected)


def test_bad_input_raises_on_every_rank(device):
    mesh = mesh_of(device)

    def ones(*shape, placement=None):
        return spread(torch.ones(shape, device=device), mesh, placement or Shard(0))

    x, q, plain = ones(8, 4), ones(8, 2, 8, 4), partial(torch.ones, device=device)
    elsewhere = spread(plain(4), mesh_of(device, "data", "tensor"), WHOLE, WHOLE)
    for error, message, call in (
        (TypeError, "swiglu: gate is a DTensor but up is a plain", lambda: fusedops.swiglu(x, plain(8, 4))),
        (TypeError, "swiglu: up is a DTensor but gate is a plain", lambda: fusedops.swiglu(plain(8, 4), x)),
        (TypeError, "swiglu: up must be an array", lambda: fusedops.swiglu(x, None)),
        (TypeError, "x is a DTensor but weight is a plain", lambda: fusedops.rms_norm(x, plain(4))),
        (TypeError, "weight is a DTensor but x is a plain", lambda: fusedops.rms_norm(plain(8, 4), ones(4))),
        (TypeError, "rope: k must be a DTensor", lambda: fusedops.rope(q, None, plain(8, 4), plain(8, 4))),
        (ValueError, "rms_norm: weight is on DeviceMesh", lambda: fusedops.rms_norm(x, elsewhere)),
        (ValueError, "weight has 5 columns but x has 4", lambda: fusedops.rms_norm(x, ones(5))),
        (ValueError, r"up has shape \[7, 4\] but gate has \[8, 4\]", lambda: fusedops.swiglu(x, ones(7, 4))),
        (ValueError, "differ only in their heads", lambda: fusedops.rope(q, ones(7, 2, 8, 4), x, x)),
        (ValueError, "must be whole tables", lambda: fusedops.rope(q, q, plain(4, 8, 4), plain(4, 8, 4))),
        (ValueError, "unsqueeze_dim is 3", lambda: fusedops.rope(q, q, x, x, unsqueeze_dim=3)),
        (ValueError, "cos requires grad", lambda: fusedops.rope(q, q, plain(8, 4).requires_grad_(), x)),
    ):
        with pytest.raises(error, match=message):
            call()


def _refusing_calls(device):
    x, w, stack = (ops.randn(shape, device=device) for shape in ((8, 8), (8, 8), (2, 8, 8)))
    labels, offsets = torch.arange(8, device=device), torch.tensor([4, 8], device=device)
    routing = torch.zeros(8, 1, dtype=torch.int64, device=device), torch.ones(8, 1, device=device)
    bias, packed = ops.randn(8, device=device), ops.randn((2, 16, 8), device=device)

    def through(layer, recipe, x, weight, *splits):
        with fusedops.fp8.fp8_autocast(recipe is not None, recipe):
            return torch.func.functional_call(layer, {next(iter(layer._parameters)): weight}, (x, *splits))

    yield fusedops.gated_mlp, (x, w, w, w)
    yield fusedops.packed_gated_mlp, (x, packed[0], w)
    yield fusedops.grouped_linear, (x, stack, offsets, stack[:, 0])
    yield fusedops.moe_experts, (x, packed, stack, *routing)
    yield fusedops.cross_entropy, (x, labels)
    yield fusedops.linear_cross_entropy, (x, w, labels, bias)
    yield fusedops.linear_divergence, (x, w, x, w, labels)
    yield fusedops.token_log_probs, (x, w, labels, bias)
    yield fusedops.ops.rms_norm.forward, (x, bias)
    for recipe in (None, fusedops.fp8.DelayedScaling(), fusedops.fp8.MXFP8BlockScaling()):
        yield partial(through, nn.Linear(8, 8, device=device), recipe), (x, w)
        yield partial(through, nn.GroupedLinear(2, 8, 8, device=device), recipe), (x, w, offsets.new_tensor([4, 4]))


@pytest.mark.parametrize("grad", [True, False])
def test_other_ops_refuse(grad, device):
    mesh = mesh_of(device)
    for function, arguments in _refusing_calls(device):
        places = range(len(arguments))
        for chosen in (*[[place] for place in places], places):
            given = [spread(each, mesh, Shard(0)) if at in chosen else each for at, each in enumerate(arguments)]
            with torch.set_grad_enabled(grad), pytest.raises(TypeError, match="is a DTensor; only the elementwise"):
                function(*given)


@pytest.mark.parametrize(
    "shape", [pytest.param((2, 2, 8), id="4 ranks"), pytest.param((9, 7, 64), id="8 ranks", marks=pytest.mark.ranks(8))]
)
def test_swiglu_sharded_on_the_last_dimension(shape, device):
    mesh, op = mesh_of(device), ops.SWIGLU
    for dtype, tolerances in ((torch.float32, (1e-4, 1e-6)), (torch.bfloat16, (2e-1, 2e-2))):
        inputs = {name: ops.randn(shape, dtype, device) for name in ("gate", "up")}
        (dy,) = ops.random_grads(op, inputs)
        given = {name: spread(each, mesh, Shard(2)) for name, each in inputs.items()}
        for function in (fusedops.swiglu, fusedops.autograd.SwiGLUFunction.apply):
            results = run(function, given, [spread(dy, mesh, Shard(2))])
            assert all(each.placements == (Shard(2),) for each in results.values())
            assert_same_results(whole(results), run(op.fused, inputs, [dy]))
            assert_allclose(whole(results), run(op.reference, inputs, [dy]), *tolerances)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["swiglu", "add_rms_norm", "norm_rope"])
def test_compiled(name):
    op, mesh = OPS[name], mesh_of("cpu")
    inputs, placement = op.sample(8, 16), Shard(2 if name in ROTATIONS else 1)
    compiled = ops.Op(name, torch.compile(op.fused, backend="aot_eager", fullgraph=True), op.reference, op.terms)
    check(compiled, inputs, mesh, {each: [placement] for each in activations(op, inputs)})
