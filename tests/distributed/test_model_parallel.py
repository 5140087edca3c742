"""Patched models under transformers' and torch's parallel plans, against the stock model in one process."""

import copy
import inspect

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from transformers.distributed import DistributedConfig, tensor_parallel
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import fusedops
from tests.hf.models import (
    LAYERS,
    assert_all_fused,
    assert_as_accurate,
    assert_same,
    calls,
    gradients,
    losses,
    tiny,
    tiny_moe,
    tokens,
    train_step,
)
from tests.support.accuracy import run
from tests.support.ops import ROPE, random_grads

from .ranks import everyones, loaded, mesh_of, whole

pytestmark = pytest.mark.ranks(2)


def planned(stock, device, experts=False, rules=None):
    """As `from_pretrained` shards it. That takes one rank for no parallelism, so there the plan is applied by hand."""
    ranks, plan = dist.get_world_size(), rules and stock.tp_plan | rules
    if ranks == 1:
        model = copy.deepcopy(stock)
        model.tp_plan = model._ep_plan if experts else plan or model.tp_plan
        if "tp_plan" in inspect.signature(tensor_parallel.apply_tensor_parallelism).parameters:
            pytest.skip("this transformers has no way to apply a plan to one rank")
        tensor_parallel.apply_tensor_parallelism(model, mesh_of(device)).tie_weights()
        return model
    options = {"tp_plan": plan}
    if experts:
        options = {"ep_size": ranks} if hasattr(DistributedConfig, "ep_size") else {"enable_expert_parallel": True}
    return loaded(stock, tp_size=ranks, **options)


def assert_like_stock(model, stock, device):
    assert any(isinstance(parameter, DTensor) for parameter in model.parameters())
    for _ in range(2):
        assert_same(whole(train_step(model, device)), train_step(stock, device))
    with torch.no_grad():  # Without gradients, transformers calls the projections on local tensors.
        ours, expected = (each.eval()(tokens(device), use_cache=False).logits for each in (model, stock))
    assert_same({"logits": ours}, {"logits": expected})


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma2", "phi3", "olmo2"])
def test_transformers_tensor_parallelism(model_type, device):
    stock = tiny(model_type, device)
    report = fusedops.patch(model := planned(stock, device), strict=True)
    assert_like_stock(model, stock, device)
    assert_all_fused(report, passes=3)
    assert report.counts["mlp"] == report.counts["rope"] == LAYERS
    assert losses(report) == (2, 0, 2)  # The plan gathers the head's logits, and the fused loss reads those.


@pytest.mark.parametrize(
    ("model_type", "experts"),
    [("mixtral", False), ("mixtral", True), ("qwen3_moe", True), ("gpt_oss", True)],
)
def test_transformers_parallel_experts(model_type, experts, device):
    stock = tiny_moe(model_type, device, router_jitter_noise=0.0)
    report = fusedops.patch(model := planned(stock, device, experts), strict=True)
    assert_like_stock(model, stock, device)
    assert_all_fused(report, passes=3)
    assert (report.counts["moe"], losses(report)[:2]) == (LAYERS, (2, 0))


def test_blocks_that_transformers_wraps(device):
    """This rule hands a norm DTensors. The same plan without the patch is the reference."""
    stock = tiny("olmo2", device)
    model = planned(stock, device, rules={"model.layers.*.post_feedforward_layernorm": "sequence_parallel"})
    wrapped = [layer.post_feedforward_layernorm for layer in model.model.layers]
    wrappers = [norm.forward for norm in wrapped]
    expected = whole(train_step(model, device))
    report = fusedops.patch(model, strict=True)
    assert_same(whole(train_step(model, device)), expected)
    assert_all_fused(report)
    assert report.counts["norm"] == 4 * LAYERS + 1
    fusedops.unpatch(model)
    train_step(model, device)
    assert_all_fused(report)
    assert [norm.forward for norm in wrapped] == wrappers


@pytest.mark.parametrize("plan", ["transformers", "torch"])
def test_fp8_projections_multiply_their_shards(plan, device):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 128, "num_key_value_heads": 4}
    exact = tiny("llama", device, attention_bias=True, mlp_bias=True, **sizes)
    if plan == "torch":
        parallelise(model := copy.deepcopy(exact), mesh_of(device), by_sequence=False)
    else:
        model = planned(exact, device)
    alone, recipe = copy.deepcopy(exact), fusedops.fp8.MXFP8BlockScaling()
    _, report = (fusedops.patch(each, fp8=recipe, strict=True) for each in (alone, model))
    assert_as_accurate(*(whole(train_step(each, device)) for each in (model, alone, exact)), torch.float32)
    assert calls(report)["fp8"] == (7, 0)

    # MXFP8's blocks lie within the shards, so one process quantises a given input alike.
    x, dy = torch.randn(2, 5, 64).to(device)
    for name, cut in (("q_proj", "y"), ("o_proj", "dx")):
        results = []
        for each, parts in ((model, dist.get_world_size()), (alone, 1)):
            projection = getattr(each.model.layers[0].self_attn, name)
            projection.zero_grad()
            own_x, own_dy = (given.chunk(parts, -1)[dist.get_rank() % parts] for given in (x, dy))
            y = projection(leaf := (own_x if cut == "dx" else x).clone().requires_grad_())
            y.backward(own_dy if cut == "y" else dy)
            results.append({"y": y.detach().clone(), "dx": leaf.grad.clone(), **whole(gradients(projection))})
        results[0][cut] = torch.cat(everyones(results[0][cut]), -1)
        assert_same(*results)


def parallelise(model, mesh, by_sequence):
    """torch's own styles, which pass results on before they have arrived. The MLP's activation gets DTensors."""
    between = Shard(1) if by_sequence else Replicate()
    plan = {
        **{f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
        **{f"mlp.{name}_proj": ColwiseParallel(use_local_output=False) for name in ("gate", "up")},
        "self_attn.o_proj": RowwiseParallel(output_layouts=between, use_local_output=not by_sequence),
        "mlp.down_proj": RowwiseParallel(output_layouts=between, use_local_output=not by_sequence),
    }
    outer = {"lm_head": ColwiseParallel(input_layouts=between, output_layouts=Replicate())}
    if by_sequence:
        plan |= {name: SequenceParallel() for name, _ in model.model.layers[0].named_children() if "norm" in name}
        plan["mlp"] = PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate())
        plan["self_attn"] = PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": between}, desired_input_kwarg_layouts={"hidden_states": Replicate()}
        )
        outer["model.norm"] = SequenceParallel()
        model.model.layers[0].register_forward_pre_hook(
            lambda _, args: (DTensor.from_local(args[0], mesh, [Replicate()]).redistribute(mesh, [between]), *args[1:])
        )
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    parallelize_module(model, mesh, outer)


@pytest.mark.parametrize("by_sequence", [False, True], ids=["tensor", "sequence"])
@pytest.mark.parametrize(("model_type", "patch_first"), [("llama", True), ("gemma2", False)])
def test_torchs_parallel_styles(model_type, patch_first, by_sequence, device):
    stock = copy.deepcopy(model := tiny(model_type, device, tie_word_embeddings=False))
    report = fusedops.patch(model, strict=True) if patch_first else None
    parallelise(model, mesh_of(device), by_sequence)
    report = report or fusedops.patch(model, strict=True)
    assert_like_stock(model, stock, device)
    assert_all_fused(report, passes=3)
    assert losses(report) == (2, 0, 2)


class Rotation(torch.nn.Module):
    def forward(self, q, k, cos, sin):
        return apply_rotary_pos_emb(q, k, cos, sin)


def test_a_patched_rotation_of_dtensors(device):
    mesh, block = mesh_of(device), Rotation()
    report = fusedops.patch(block, strict=True)
    inputs = ROPE.sample(5, 16, device=device)
    grads = random_grads(ROPE, inputs)
    for dim in range(3):
        placed = {name: Shard(dim) if name in "qk" else Replicate() for name in inputs}
        given = {name: distribute_tensor(each, mesh, [placed[name]]) for name, each in inputs.items()}
        ours = run(block, given, [distribute_tensor(each, mesh, [Shard(dim)]) for each in grads])
        assert all(each.placements == (Shard(dim),) for each in ours.values())
        assert_same(whole(ours), run(Rotation(), inputs, grads))
    assert calls(report) == {"rope": (3, 0)}


@pytest.mark.parametrize("placement", [Shard(2), Partial()], ids=str)
def test_a_patched_block_leaves_redistribution_to_its_own_code(placement, device):
    mesh, norm = mesh_of(device), tiny("llama", device).model.norm
    stock, norm = (distribute_module(each, mesh) for each in (copy.deepcopy(norm), norm))
    report = fusedops.patch(norm)
    width = 64 if placement.is_partial() else 64 // mesh.size()
    x = DTensor.from_local(torch.randn(2, 3, width).to(device), mesh, [placement])
    ours, expected = norm(x), stock(x)
    assert ours.placements == expected.placements and torch.equal(ours.to_local(), expected.to_local())
    assert report.calls["norm"].reasons == {"its DTensors would have to be redistributed": 1}


@pytest.mark.ranks(4)
def test_fsdp2_over_sequence_parallelism(device):
    mesh = mesh_of(device, "data", "tensor")
    stock = copy.deepcopy(model := tiny("llama", device))
    report = fusedops.patch(model, strict=True)
    parallelise(model, mesh["tensor"], by_sequence=True)
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh["data"])
    ids = tokens(device, (mesh.size(0), 2, 12))
    for each, own in ((model, ids[mesh.get_local_rank(0)]), (stock, ids.flatten(0, 1))):
        each(own, labels=own, use_cache=False).loss.backward()
    assert_same(whole(gradients(model)), gradients(stock))
    assert_all_fused(report)
