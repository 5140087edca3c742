"""Patched models under DDP and FSDP, against the stock model on all the ranks' batches in one process."""

import contextlib
import copy

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import fusedops
from fusedops.hf.patcher import LENIENT
from tests.hf.models import (
    LAYERS,
    LOSS_ONLY,
    TRANSFORMERS_4,
    assert_all_fused,
    assert_as_accurate,
    assert_attention_ran,
    assert_same,
    gradients,
    losses,
    tiny,
    tiny_moe,
    tokens,
)
from tests.support.adapters import ON_EXPERTS, adapted, joins, quantised
from tests.support.fp8_training import Model, batch

from .ranks import loaded, mesh_of, whole

pytestmark = pytest.mark.ranks(2)

MODELS = {
    "llama": lambda device: tiny("llama", device),
    "tied": lambda device: tiny("qwen3", device, tie_word_embeddings=True),
    "capped": lambda device: tiny("gemma2", device, tie_word_embeddings=False, final_logit_softcapping=3.0),
    "experts": lambda device: tiny_moe("qwen3_moe", device),
}


def batches(device, step):
    """[microbatches, ranks, sequences, tokens]."""
    return tokens(device, (3, 2, dist.get_world_size(), 2, 12))[step]


def results_of(model, loss):
    named = whole(gradients(model)).items()
    return {"loss": loss, **{name.replace("_checkpoint_wrapped_module.", ""): each.clone() for name, each in named}}


def loss_of(model, ids):
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def alone(model, device, step):
    model.zero_grad()
    loss = loss_of(model, batches(device, step).flatten(0, 2))
    loss.backward()
    return results_of(model, loss.detach())


def together(model, device, step, unsynchronised=contextlib.nullcontext):
    """Two microbatches a rank."""
    model.zero_grad()
    total = 0
    for ids, context in zip(batches(device, step), (unsynchronised, contextlib.nullcontext), strict=True):
        with context():
            loss = loss_of(model, ids[dist.get_rank()]) / 2
            loss.backward()
        total = total + loss.detach() / dist.get_world_size()
    dist.all_reduce(total)
    return results_of(getattr(model, "module", model), total)


def assert_trains_alike(model, stock, device, unsynchronised=contextlib.nullcontext):
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05) for each in (model, stock)]
    for step in range(2):
        assert_same(together(model, device, step, unsynchronised), alone(stock, device, step))
        for optimizer in optimizers:
            optimizer.step()


def assert_fused(report, calls):
    """Recomputation repeats some of the blocks' calls."""
    assert losses(report) == (calls, 0, 0), report
    assert all(block.kind == "unpad" or (block.kind == "attention" and TRANSFORMERS_4) for block in report.left), report
    assert report.counts["rope"] == report.counts["mlp"] + report.counts["moe"] == LAYERS, report
    for kind in report.calls.keys() - LENIENT:
        assert report.calls[kind].fused >= calls * report.counts[kind] and not report.calls[kind].fell_back, report
    assert_attention_ran(report)


def shard(model, device, head="root", **options):
    units = [*model.model.layers]
    if head == "own":
        units += [model.model.embed_tokens, model.lm_head]
    elif head == "with the norm":
        units.append([model.model.norm, model.lm_head])
    elif head == "each block":
        blocks = [block for layer in units for block in (layer.mlp, layer.self_attn, layer.input_layernorm)]
        units = [*blocks, *units, model.model.norm, model.lm_head]
    for unit in (*units, model):
        fully_shard(unit, **{"mesh": mesh_of(device), "reshard_after_forward": True, **options})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"gradient_as_bucket_view": True}),
        ("tied", {}),
        ("capped", {"find_unused_parameters": True}),
        ("experts", {}),
    ],
)
def test_ddp(name, options, device):
    stock = copy.deepcopy(model := MODELS[name](device))
    report = fusedops.patch(model, strict=True)
    wrapped = DistributedDataParallel(model, **options)
    assert_trains_alike(wrapped, stock, device, wrapped.no_sync)
    assert_all_fused(report, passes=4)
    assert losses(report) == (4, 0, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_ddp_with_checkpointing(reentrant, device):
    stock = copy.deepcopy(model := MODELS["experts"](device))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    wrapped = DistributedDataParallel(model)
    report = fusedops.patch(wrapped, strict=True)
    assert_trains_alike(wrapped, stock, device, wrapped.no_sync)
    assert_fused(report, 4)


@pytest.mark.parametrize("patch_first", [True, False], ids=["patch first", "shard first"])
@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("llama", "root"),
        ("llama", "with the norm"),
        ("llama", "each block"),
        ("tied", "root"),
        ("capped", "own"),
        ("experts", "own"),
    ],
)
def test_fsdp2(name, head, patch_first, device):
    stock = copy.deepcopy(model := MODELS[name](device))
    report = fusedops.patch(model, strict=True) if patch_first else None
    shard(model, device, head)
    report = report or fusedops.patch(model, strict=True)
    assert_trains_alike(model, stock, device)
    assert_all_fused(report, passes=4)
    assert losses(report) == (4, 0, 0)
    assert all(hasattr(parameter, "full_tensor") for parameter in model.parameters()), "a weight stayed gathered"


@pytest.mark.parametrize("name", ["llama", "tied"])
def test_transformers_own_fsdp2_plan(name):
    stock = MODELS[name]("cpu")
    report = fusedops.patch(model := loaded(stock, fsdp_size=dist.get_world_size()), strict=True)
    assert_trains_alike(model, stock, "cpu")
    assert_fused(report, 4)


@pytest.mark.parametrize("four_bit", [False, True])
def test_fsdp2_with_lora(four_bit, device):
    config, base = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False), MODELS["llama"](device)
    base = quantised(base, bnb_4bit_quant_storage=torch.float32) if four_bit else base
    stock = copy.deepcopy(model := peft.get_peft_model(base, config).get_base_model())
    report = fusedops.patch(model, strict=True)
    shard(model, device, "own")
    assert_trains_alike(model, stock, device)
    assert_fused(report, 4)
    assert joins(report) == (4 * 7 * LAYERS, 0) and joins(report, "four_bit") == (4 * 7 * LAYERS * four_bit, 0)


@pytest.mark.skipif(TRANSFORMERS_4, reason="its experts are not stacked")
def test_fsdp2_with_lora_on_experts(device):
    stock = copy.deepcopy(model := adapted(MODELS["experts"](device), **ON_EXPERTS).get_base_model())
    report = fusedops.patch(model, strict=True)
    shard(model, device, "own")
    assert_trains_alike(model, stock, device)
    assert_fused(report, 4)
    assert joins(report, "expert_lora") == (4 * LAYERS, 0)


@pytest.mark.parametrize("head", ["root", "own", "with the norm"])
@pytest.mark.parametrize("checkpointing", ["layers", "reentrant", "blocks"])
def test_fsdp2_with_mixed_precision_and_checkpointing(checkpointing, head, device):
    exact = MODELS["capped"](device)
    stock, model = copy.deepcopy(exact), copy.deepcopy(exact)
    report = fusedops.patch(model, strict=True)
    for each in (stock, model):
        if checkpointing == "blocks":
            blocks = {block for layer in each.model.layers for block in layer.children()}
            apply_activation_checkpointing(each, check_fn=blocks.__contains__)
        else:
            each.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
        shard(each, device, head, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    ours, expected = (together(each, device, 0) for each in (model, stock))
    assert_as_accurate(ours, expected, alone(exact, device, 0), torch.bfloat16)
    assert_fused(report, 2)


@pytest.mark.parametrize("head", ["root", "own"])
def test_fsdp2_casts_outputs_without_building_logits(head, device):
    exact = MODELS["llama"](device)
    stock, model = copy.deepcopy(exact), copy.deepcopy(exact)
    report = fusedops.patch(model, strict=True)
    for each in (stock, model):
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.float32)
        for layer in each.model.layers:
            fully_shard(layer, mesh=mesh_of(device), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        for unit in (*[each.lm_head] * (head == "own"), each):
            fully_shard(unit, mesh=mesh_of(device), mp_policy=policy)
    ours, expected = (together(each, device, 0) for each in (model, stock))
    assert_as_accurate(ours, expected, alone(exact, device, 0), torch.bfloat16)
    assert_fused(report, 2)


@pytest.mark.parametrize("head", ["root", "own", "with the norm"])
def test_fsdp2_evaluation_and_late_logits(head, device):
    stock = copy.deepcopy(model := MODELS["capped"](device))
    report = fusedops.patch(model, strict=True)
    shard(model, device, head)
    ids = batches(device, 2)[0, dist.get_rank()]
    with torch.no_grad():
        ours, expected = (each(ids, labels=ids, use_cache=False) for each in (model, stock))
    assert losses(report) == (1, 0, 0)
    assert all(hasattr(parameter, "full_tensor") for parameter in model.parameters()), "a weight stayed gathered"
    assert_same(dict(ours), dict(expected))
    assert_trains_alike(model, stock, device)
    assert losses(report) == (5, 0, 1)


def late_logits(model, device):
    """Of a training call, a call with a hook and an evaluation, which one rank reads after the optimizer's step."""
    ids = batches(device, 0)[0, dist.get_rank()]
    optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.5), []
    for hooked in (False, True):
        outputs.append(output := model(ids, labels=ids, use_cache=False))
        if hooked:
            output.logits.register_hook(lambda gradient: 0.1 * gradient)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        outputs.append(model.eval()(ids, labels=ids, use_cache=False))
        for parameter in model.parameters():
            parameter.zero_()
    return {step: (each.loss if dist.get_rank() else each.logits).detach() for step, each in enumerate(outputs)}


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    ("version", "name", "head"),
    [
        *[(1, "llama", "root"), (1, "tied", "original parameters"), (1, "capped", "own")],
        *[(2, "tied", "root"), (2, "capped", "own"), (2, "llama", "with the norm")],
    ],
)
def test_fsdp_logits_read_late_and_hooked(version, name, head, mixed, device):
    def sharded(model, dtype):
        if version == 2:
            shard(model, device, head, mp_policy=MixedPrecisionPolicy(dtype))
            return model
        units = [type(model.model.layers[0]), *[torch.nn.Linear] * (head == "own")]
        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy(units),
            mixed_precision=MixedPrecision(dtype),
            device_id=model.device,
            use_orig_params=head == "original parameters",
        )

    exact = MODELS[name](device)
    stock, model = copy.deepcopy(exact), copy.deepcopy(exact)
    report = fusedops.patch(model, **LOSS_ONLY, strict=True)
    ours, expected = (late_logits(sharded(each, torch.bfloat16 if mixed else None), device) for each in (model, stock))
    if mixed:
        assert_as_accurate(ours, expected, late_logits(sharded(exact, None), device), torch.bfloat16)
    else:
        assert_same(ours, expected)
    assert losses(report)[:2] == (3, 0)


@pytest.mark.parametrize("head", ["own", "with the norm"])
def test_fsdp2_with_a_frozen_head(head, device):
    model = MODELS["llama"](device)
    model.lm_head.requires_grad_(False)
    stock, report = copy.deepcopy(model), fusedops.patch(model, strict=True)
    shard(model, device, head)
    assert_trains_alike(model, stock, device)
    assert_fused(report, 4)


@pytest.mark.parametrize("head", ["root", "own", "with the norm"])
def test_fsdp2_with_two_calls_and_a_loss_on_the_logits(head, device):
    """As preference trainers have it: one backward pass for two forward ones."""
    stock = copy.deepcopy(model := MODELS["llama"](device))
    report = fusedops.patch(model, strict=True)
    shard(model, device, head)
    results = []
    for each, ids in ((model, batches(device, 0)[:, dist.get_rank()]), (stock, batches(device, 0).flatten(1, 2))):
        first, second = (each(part, labels=part, use_cache=False) for part in ids)
        (first.loss - 0.5 * second.loss + first.logits.square().mean()).backward()
        results.append(whole(gradients(each)))
    assert_same(*results)
    assert losses(report) == (2, 0, 1)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_fp8_layers(wrapper, device):
    """Current scaling remembers nothing, so one process can take the ranks' batches in turn."""
    stock = copy.deepcopy(model := Model(device))
    if wrapper == "ddp":
        wrapped = DistributedDataParallel(model)
    else:
        for unit in (model.first, model.second, wrapped := model):
            fully_shard(unit, mesh=mesh_of(device))
    ranks = dist.get_world_size()
    with fusedops.fp8.fp8_autocast(fp8_recipe=fusedops.fp8.Float8CurrentScaling()):
        wrapped(batch(dist.get_rank(), device)).sum().backward()
        for rank in range(ranks):
            stock(batch(rank, device)).sum().backward()
    assert_same(whole(gradients(model)), {name: each / ranks for name, each in gradients(stock).items()})


def test_an_fp8_backward_casts_the_weights_that_were_gathered_again(device):
    model = tiny(device=device, num_hidden_layers=1, attn_implementation="eager")
    report = fusedops.patch(model, fp8=fusedops.fp8.Float8CurrentScaling())
    unsharded, ids = copy.deepcopy(model), tokens(device)
    shard(model, device)
    for each in (model, unsharded):
        loss_of(each, ids).backward()
    assert_same(whole(gradients(model)), gradients(unsharded))
    assert report.joins.joined["qkv"] == report.joins.joined["fp8_mlp"] == 1
