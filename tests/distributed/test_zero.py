"""Patched models under DeepSpeed's ZeRO, against the stock model under the same configuration."""

import copy
import functools
import time
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from transformers.initialization import no_init_weights

import fusedops
from fusedops.autograd import gated_mlp
from fusedops.hf.loss.logit_sources import HeadSource
from fusedops.hf.moe import speed
from fusedops.nn import zero
from tests.hf.models import assert_as_accurate, assert_same, losses, small, tiny, tiny_moe

from .zero import (
    CALLS,
    MIXED,
    assert_fused,
    batch_at,
    config_of,
    engine_of,
    full_gradients,
    recorded_warnings,
    run,
    shared_folder,
    train,
    weights_of,
)

pytestmark = pytest.mark.ranks(2)


def small_moe(name, **changes):
    """The stock loop over experts would call a hooked activation once for each that a rank's batch reaches."""
    return tiny_moe(name, num_hidden_layers=1, experts_implementation="grouped_mm", **changes)


def with_lora(model, **options):
    config = peft.LoraConfig("CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def checkpointed(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    return model


MODELS = {
    "llama": small,
    "tied": lambda: small("qwen3", tie_word_embeddings=True),
    "capped": lambda: small("gemma2", final_logit_softcapping=3.0),
    "biases": lambda: small("phi"),
    "packed projections": lambda: small("phi3"),
    "leaf experts": lambda: small(
        "qwen2_moe", num_experts=4, moe_intermediate_size=24, shared_expert_intermediate_size=32
    ),
    "hooked experts": lambda: small_moe("deepseek_v3"),
    "llama 4": lambda: tiny_moe("llama4_text", num_hidden_layers=1),
    "sinks": lambda: small_moe("gpt_oss"),
    "lora": lambda: with_lora(small()),
    "lora, trained head": lambda: with_lora(small(), modules_to_save=["lm_head"]),
    "checkpoints": lambda: checkpointed(tiny(), False),
    "reentrant checkpoints": lambda: checkpointed(small(), True),
    "lora, checkpoints": lambda: with_lora(checkpointed(small(), False)),
    "lora, reentrant checkpoints": lambda: with_lora(checkpointed(small(), True)),
    "experts, checkpoints": lambda: checkpointed(small_moe("deepseek_v3"), False),
}


def compare(make, config, work=train, patch="before", **options):
    """Returns the report."""
    with recorded_warnings() as expected_warnings:
        expected, _ = run(make, config, work, **options)
    with recorded_warnings() as our_warnings:
        ours, report = run(make, config, work, patch, **options)
    assert_same(ours, expected)
    assert our_warnings <= expected_warnings
    return report


@pytest.mark.parametrize(
    ("stage", "name", "patch"),
    [
        *[(1, "tied", "before"), (1, "lora", "after"), (2, "capped", "after"), (2, "hooked experts", "before")],
        *[(2, "checkpoints", "before"), (2, "reentrant checkpoints", "after")],
        *[(3, "tied", "after"), (3, "capped", "before"), (3, "packed projections", "before")],
        *[(3, "leaf experts", "after"), (3, "llama 4", "before"), (3, "lora, trained head", "after")],
        *[(3, "checkpoints", "after"), (3, "reentrant checkpoints", "before"), (3, "experts, checkpoints", "after")],
        *[(3, "lora, checkpoints", "before"), (3, "lora, reentrant checkpoints", "after")],
    ],
)
def test_training_with_one_rank_padded(stage, name, patch):
    with mock.patch.object(HeadSource, "gradients", side_effect=AssertionError("the logits got a gradient")):
        report = compare(MODELS[name], config_of(stage), functools.partial(train, layouts=MIXED), patch)
    assert_fused(report, unpadded=name != "llama 4")
    assert "lora" not in name or (report.joins.joined["lora"] >= 7 * CALLS and not report.joins.apart["lora"]), report


@pytest.mark.parametrize(("stage", "name"), [(1, "llama"), (2, "llama"), (3, "tied")])
def test_deepspeeds_defaults(stage, name):
    assert_fused(compare(MODELS[name], config_of(stage, defaults=True)))


@pytest.mark.parametrize(("stage", "name"), [(1, "llama"), (2, "tied"), (3, "llama")])
def test_bf16(stage, name):
    exact, _ = run(lambda: MODELS[name]().bfloat16().float(), config_of(stage))
    expected, _ = run(MODELS[name], config_of(stage, torch.bfloat16))
    ours, report = run(MODELS[name], config_of(stage, torch.bfloat16), patch="before")
    assert_as_accurate(ours, expected, exact, torch.bfloat16)
    assert_fused(report)


@pytest.mark.parametrize(("name", "patch"), [("tied", "before"), ("hooked experts", "before"), ("llama 4", "after")])
def test_a_model_built_under_zero_init(name, patch):
    whole = MODELS[name]()

    def make():
        import deepspeed

        with deepspeed.zero.Init(config_dict_or_path=config_of(3)), no_init_weights():
            model = type(whole)(copy.deepcopy(whole.config))
        model.tie_weights()
        with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
            model.load_state_dict(whole.state_dict())
        assert functional.linear.__module__.startswith("deepspeed") and not model.lm_head.weight.numel()
        return model

    report = compare(make, config_of(3), functools.partial(train, layouts=MIXED), patch)
    assert_fused(report, unpadded=name != "llama 4")


@pytest.mark.parametrize("adapted", [False, True])
def test_a_block_gathers_only_its_own_weights_and_the_graph_keeps_none(adapted):
    def make():
        model = small()
        model.enable_input_require_grads()
        return with_lora(model) if adapted else model

    def work(engine):
        def noting(modules):
            whole = [each for each in engine.parameters() if each.numel()]
            counts.append(len(whole))
            memory.extend(StorageWeakRef(each.untyped_storage()) for each in whole)
            return hooks_hidden(modules)

        counts, memory, hooks_hidden = [], [], zero.hooks_hidden
        with mock.patch.object(zero, "hooks_hidden", noting):
            loss = engine(**batch_at(0)).loss
        assert max(counts) == (12 if adapted else 4)
        deadline = time.monotonic() + 10  # A thread of gloo's may not yet have let go of the last.
        while not all(each.expired() for each in memory):
            assert time.monotonic() < deadline, "a gathered weight is still in memory"
            time.sleep(0.01)
        engine.backward(loss)
        assert not any(each.numel() for each in engine.parameters())

    run(make, config_of(3), work, "before")


def test_an_mlp_is_one_op():
    with mock.patch.object(gated_mlp, "apply_checked", wraps=gated_mlp.apply_checked) as op:
        run(small, config_of(3), lambda engine: engine(**batch_at(0)), "before")
    op.assert_called_once()


@pytest.mark.parametrize("stage", [2, 3])
def test_backward_without_the_engine(stage):
    """The engine then divides by the number of accumulated calls, in a hook on each output."""
    assert_fused(compare(small, config_of(stage), functools.partial(train, backward=torch.Tensor.backward)))


@pytest.mark.parametrize(("stage", "name"), [(1, "llama"), (2, "tied"), (3, "capped")])
def test_evaluation_generation_and_late_logits(stage, name):
    def work(engine):
        outputs, results = [], {}
        for step in range(2):
            engine.train()
            outputs.append(engine(**batch_at(step)))
            engine.backward(outputs[-1].loss)
            engine.step()
            engine.eval()
            with torch.no_grad():
                outputs.append(engine(**batch_at(step, MIXED)))
            prompt = batch_at(step)["input_ids"][:, :5]
            options = {"min_new_tokens": 2, "max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
            results[step, "generated"] = torch.stack(engine.module.generate(prompt, **options).logits)
        # Only one rank reads them, so that must need no collective.
        return results | {
            at: (each.loss if dist.get_rank() else each.logits).detach() for at, each in enumerate(outputs)
        }

    report = compare(MODELS[name], config_of(stage, accumulated=1), work)
    assert_fused(report, calls=4, built=0 if dist.get_rank() else 4)


@pytest.mark.parametrize("stage", [2, 3])
def test_two_calls_and_a_loss_on_the_logits(stage):
    def work(engine):
        first, second = engine(**batch_at(0)), engine(**batch_at(1))
        engine.backward(first.loss - 0.5 * second.loss + first.logits.square().mean())
        return full_gradients(engine)

    report = compare(small, config_of(stage, accumulated=1), work)
    assert_fused(report, calls=2, built=1)


@pytest.mark.parametrize("stage", [2, 3])
def test_checkpoints_load_both_ways(stage):
    def save(folder, engine):
        train(engine, calls=1)
        engine.save_checkpoint(folder)
        return train(engine, calls=1) | weights_of(engine)

    def load(folder, engine):
        assert engine.load_checkpoint(folder)[0]
        return train(engine, calls=1) | weights_of(engine)

    config = config_of(stage, accumulated=1)
    for saver, loader in ((None, "before"), ("after", None)):
        with shared_folder() as folder:
            saved, first = run(small, config, functools.partial(save, folder), saver, momentum=0.9)
            loaded, second = run(small, config, functools.partial(load, folder), loader, momentum=0.9)
        assert_same(loaded, saved)
        assert_fused(first or second, calls=2 if first else 1)


def test_patching_and_unpatching_between_steps():
    """ZeRO-3 has recorded an order of calls by then, and prefetches by it."""

    def work(patch, engine):
        results = [train(engine, calls=2)]
        reports.append(patch and fusedops.patch(engine, strict=True))
        results.append(train(engine, calls=2))
        fusedops.unpatch(engine)
        results.append(train(engine, calls=1))
        return {(part, name): each for part, found in enumerate(results) for name, each in found.items()}

    reports = []
    assert_same(*(run(small, config_of(3), functools.partial(work, patch))[0] for patch in (True, False)))
    assert_fused(reports[0], calls=2)


def test_other_hooks_within_a_block_still_run():
    def make():
        mlp = (model := small()).model.layers[0].mlp
        mlp.up_proj.register_forward_hook(lambda module, args, y: y * module.weight.std())
        return model

    def work(engine):
        mlp = engine.module.model.layers[0].mlp
        mlp.down_proj.register_forward_pre_hook(lambda module, args: 2 * args[0])
        order = list(mlp.down_proj._forward_pre_hooks), list(mlp.up_proj._forward_hooks)
        results = train(engine, calls=2)
        assert order == (list(mlp.down_proj._forward_pre_hooks), list(mlp.up_proj._forward_hooks))
        return results

    assert_fused(compare(make, config_of(3), work), calls=2)


def test_a_head_with_a_bias_is_not_gathered_by_the_padded_rank_alone():
    report = compare(MODELS["biases"], config_of(3), functools.partial(train, layouts=MIXED), strict=False)
    assert losses(report) == (CALLS, 0, 0)
    assert report.calls["unpad"].reasons == {"its head would not give zeros for dropped tokens": 1 + dist.get_rank()}


def test_attention_that_is_fused_on_one_rank_only():
    """ZeRO-2 would add one rank's gradient of the sinks to the other's of the output layer."""

    def work(engine):
        batch = batch_at(0)
        if dist.get_rank():
            batch["attention_mask"] = torch.full((3, 1, 12, 12), -1e9).triu(1)
        engine.backward(engine(**batch).loss)
        return full_gradients(engine)

    report = compare(MODELS["sinks"], config_of(2, accumulated=1), work)
    assert report.calls["attention"].fused == 1 - dist.get_rank(), report


@pytest.mark.parametrize("name", ["sinks", "llama 4"])
def test_experts_that_are_fused_on_one_rank_only(name):
    """On some GPUs the number of tokens decides."""
    with mock.patch.object(speed, "slower_reason", lambda rows, *_, **__: "few rows" if rows < 30 else None):

        def work(engine):
            ids = batch_at(0)["input_ids"][: 1 if dist.get_rank() else 3]
            engine.backward(engine(input_ids=ids, labels=ids).loss)
            return full_gradients(engine)

        report = compare(MODELS[name], config_of(2, accumulated=1), work, strict=False)
    assert (report.calls["moe"].fused, report.calls["moe"].fell_back) == (1 - dist.get_rank(), dist.get_rank()), report


@pytest.mark.parametrize(
    ("stage", "name", "hooked"),
    [
        *[(2, "llama", "mlp.up_proj"), (3, "llama", "mlp.act_fn"), (3, "llama 4", "experts")],
        *[(3, "lora", "q_proj.base_layer"), (2, "biases", "lm_head")],
        *[(2, "llama", "k_proj"), (3, "tied", "q_norm")],
    ],
)
def test_a_hook_on_one_rank_only(stage, name, hooked):
    """That rank runs the block's own code, which computes the gradients in another order."""

    def work(engine):
        (module,) = [each for path, each in engine.named_modules() if path.endswith(hooked)]
        if dist.get_rank():
            module.register_forward_hook(lambda *_: None)
        engine.backward(engine(**batch_at(0)).loss)
        return full_gradients(engine)

    report = compare(MODELS[name], config_of(stage, accumulated=1), work, strict=False)
    assert dist.get_rank() or not any(counter.fell_back for counter in report.calls.values()), report
    assert report.calls["loss"].fused, report


@pytest.mark.parametrize("stage", [2, 3])
def test_a_parameter_that_a_block_does_not_use(stage):
    def make():
        (model := small()).model.layers[0].mlp.spare = torch.nn.Linear(4, 4)
        return model

    def work(engine):
        found = {}
        for step in range(CALLS):
            found[step] = (loss := engine(**batch_at(step)).loss).detach()
            loss.backward() if step % 2 else engine.backward(loss)
            engine.step()
        return found

    assert_fused(compare(make, config_of(stage, accumulated=1), work))


def test_another_replacement_of_linear_is_still_noticed():
    model = small_moe("deepseek_v3")
    report = fusedops.patch(model)
    with engine_of(model, config_of(3)) as engine:
        zeros = functional.linear
        with mock.patch.object(functional, "linear", functools.wraps(zeros)(lambda *args: 0.5 * zeros(*args))):
            engine(**batch_at(0))
    assert report.calls["moe"].reasons == {"`linear` changed after patching": 1}
    assert report.calls["loss"].built == {"`F.linear` has been replaced": 1}
