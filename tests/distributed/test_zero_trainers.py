"""Trainers that are given a DeepSpeed configuration, and so load their model under `zero.Init` at stage 3."""

import importlib.util
import os
from unittest import mock

import accelerate
import pytest
import torch
import transformers
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import fusedops
from tests.hf.models import assert_same, losses, small
from tests.hf.trainers import Recorder, arguments, assert_ran_fused, examples, isolated, tokenizer

from .zero import config_of, deepspeed_session, shared_folder

pytestmark = pytest.mark.ranks(2)

CALLS = 4 + 1  # on each rank, in training and in evaluation


def trained(stock, stage, make_trainer, settings_type, patch):
    """The logged values and the changes of the weights, and the report."""
    config = config_of(stage) | {"train_micro_batch_size_per_gpu": "auto"}
    # accelerate takes CPUs for one process, unless it is told to use them, and then it leaves DeepSpeed out.
    backend = "gloo", accelerate.DistributedType.MULTI_CPU
    on_cpus = mock.patch.object(accelerate.PartialState, "_prepare_backend", return_value=backend)
    with isolated(), on_cpus, deepspeed_session() as deepspeed, shared_folder() as folder:
        os.environ["LOCAL_WORLD_SIZE"] = os.environ["WORLD_SIZE"]
        stock.save_pretrained(folder)
        torch.distributed.barrier()
        try:
            settings = settings_type(**arguments(folder, "cpu", deepspeed=config, use_cpu=False))
            model = transformers.AutoModelForCausalLM.from_pretrained(folder)
            assert bool(model.lm_head.weight.numel()) == (stage < 3)
            report = fusedops.patch(model, strict=True) if patch else None
            trainer = make_trainer(model, settings, examples(stock))
            trainer.add_callback(recorder := Recorder())
            trainer.train()
            trainer.evaluate()
        finally:
            unset_hf_deepspeed_config()
        assert trainer.model_wrapped.zero_optimization_stage() == stage
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            steps = {
                name: each.detach() - stock.get_parameter(name).detach() for name, each in model.named_parameters()
            }
        trainer.model_wrapped.destroy()
    assert all(each.any() for each in steps.values())
    return recorder.results | steps, report


@pytest.mark.parametrize("stage", [2, 3])
def test_trainer(stage):
    def make_trainer(model, settings, rows):
        return transformers.Trainer(model, settings, train_dataset=rows, eval_dataset=rows)

    stock = small()
    expected, _ = trained(stock, stage, make_trainer, transformers.TrainingArguments, patch=False)
    ours, report = trained(stock, stage, make_trainer, transformers.TrainingArguments, patch=True)
    assert_same(ours, expected)
    assert losses(report) == (CALLS, 0, 0)
    assert_ran_fused(report)


@pytest.mark.skipif(importlib.util.find_spec("trl") is None, reason="TRL is not installed")
@pytest.mark.parametrize("tied", [False, True])
def test_trls_sft_head_under_zero_3(tied):
    """TRL's own kernel gathers the head's weight again in backward."""
    import datasets
    import trl

    def make_trainer(model, settings, rows):
        data = datasets.Dataset.from_list(rows)
        return trl.SFTTrainer(model, settings, train_dataset=data, eval_dataset=data, processing_class=tokenizer())

    stock = small(tie_word_embeddings=tied)
    with mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True):  # TRL sends some.
        expected, _ = trained(stock, 3, make_trainer, trl.SFTConfig, patch=False)
        ours, report = trained(stock, 3, make_trainer, trl.SFTConfig, patch=True)
    assert_same(ours, expected)
    assert losses(report) == (CALLS, 0, 0)
    assert_ran_fused(report)
