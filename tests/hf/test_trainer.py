"""transformers' Trainer takes the same steps with a patched model as with a stock one."""

import copy
import inspect
import re

import pytest
import torch
import transformers

import fusedops

from .models import assert_all_fused, assert_as_accurate, assert_same, losses, small, twins
from .trainers import arguments, assert_ran_fused, examples, isolated, recorded, recorded_graphs

CALLS = 4 + 2  # in training and in evaluation


@pytest.fixture
def model(device):
    with isolated():
        yield small(device=device)


def trainer(model, rows, folder, **changes):
    settings = transformers.TrainingArguments(**arguments(folder, model.device.type, **changes))
    rows = [{**row, "dropped for not being in the signature": 0} for row in rows]
    return transformers.Trainer(model, settings, train_dataset=rows, eval_dataset=rows)


def test_accumulation_evaluation_and_prediction(model, tmp_path):
    rows = examples(model)
    stock, model, report = twins(model, strict=True)
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    trainers = [trainer(each, rows, tmp_path) for each in (model, stock)]
    assert trainers[0].model_accepts_loss_kwargs
    assert_same(*map(recorded, trainers))
    assert losses(report) == (CALLS, 0, 0)
    assert_same(*({"logits": torch.from_numpy(each.predict(rows).predictions)} for each in trainers))
    assert losses(report) == (CALLS + 2, 0, 2)
    assert_all_fused(report, passes=CALLS + 2)


def test_bf16_and_checkpointing(model, tmp_path):
    rows = examples(model)
    with isolated():
        exact = recorded(trainer(copy.deepcopy(model), rows, tmp_path))
    stock, model, report = twins(model, strict=True)
    runs = (recorded(trainer(each, rows, tmp_path, bf16=True, gradient_checkpointing=True)) for each in (model, stock))
    assert_as_accurate(*runs, exact, torch.bfloat16)
    assert losses(report) == (CALLS, 0, 0)
    assert_ran_fused(report)


def test_resuming(model, tmp_path):
    rows, options = examples(model), {"max_steps": 3, "save_strategy": "steps", "save_steps": 1}
    stock, model, _ = twins(model)
    expected = recorded(trainer(stock, rows, tmp_path / "stock", **options))
    trainer(model, rows, tmp_path / "ours", **options).train()
    fresh = small(device=model.device)
    report = fusedops.patch(fresh, strict=True)
    checkpoint = str(tmp_path / "ours" / "checkpoint-1")
    resumed = recorded(trainer(fresh, rows, tmp_path / "resumed", **options), resume_from_checkpoint=checkpoint)
    assert_same(resumed, {key: value for key, value in expected.items() if key[0] > 1})
    assert losses(report) == (CALLS, 0, 0)
    assert_all_fused(report, passes=CALLS)


def test_torch_compile(model, tmp_path):
    rows = examples(model)
    stock, model, report = twins(model, strict=True)
    with isolated():
        expected = recorded(trainer(stock, rows, tmp_path))
    with recorded_graphs() as graphs:
        assert_same(recorded(trainer(model, rows, tmp_path, torch_compile=True)), expected)
    assert losses(report) == (CALLS, 0, 0)
    assert 1 <= len(graphs) <= 2  # Some versions compile evaluation too.
    for graph in graphs:  # The report does not count within a graph.
        assert all(re.search(rf"ops\.fusedops\.\w*{op}", graph) for op in ("rms_norm", "rope", "activation"))
