"""`patch(trainer)` with transformers' own Trainer."""

import copy
import dataclasses
import gc
import inspect
import logging
import weakref

import pytest
import torch
import transformers
from transformers.trainer_pt_utils import LabelSmoother

import fusedops
from fusedops.hf import PatchError
from tests.support.accuracy import assert_same_results
from tests.support.fp8_reference import RECIPES

from .models import assert_as_accurate, assert_same, fp8_model, losses, small, tiny_moe
from .trainers import arguments, assert_ran_fused, examples, isolated, recorded, recorded_graphs

CALLS = 4 + 2  # in training and in evaluation
SMOOTHED = {"label_smoothing_factor": 0.2}


@pytest.fixture(autouse=True)
def _isolated():
    with isolated():
        yield


def trainer(model, rows, folder, kind=transformers.Trainer, **changes):
    settings = transformers.TrainingArguments(**arguments(folder, model.device.type, **changes))
    return kind(model, settings, train_dataset=rows, eval_dataset=rows)


def compared(model, folder, rows=None, **options):
    """The report of a run that has been found equal to the stock one."""
    rows = rows or examples(model)
    expected = recorded(trainer(copy.deepcopy(model), rows, folder, **options))
    report = fusedops.patch(ours := trainer(model, rows, folder, **options))
    assert_same(recorded(ours), expected)
    return report


def test_it_trains_as_stock_and_logs_the_report_once(device, tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "fusedops"):
        report = compared(small(device=device), tmp_path)
    assert_ran_fused(report)
    assert losses(report) == (CALLS, 0, 0)
    (logged,) = [record.getMessage() for record in caplog.records if record.name == "fusedops"]
    assert "loss: 2 fused, 0 fell back" in logged


MODELS = {
    "plain": small,
    "soft cap": lambda **on: small("gemma2", final_logit_softcapping=1.5, **on),
    "a router loss, which smoothing drops": lambda **on: tiny_moe(
        "qwen3_moe", num_hidden_layers=1, output_router_logits=True, router_aux_loss_coef=1.0, **on
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_label_smoothing_builds_no_logits(name, device, tmp_path):
    model = MODELS[name](device=device)
    rows = examples(model)
    rows[0]["labels"][3] = -1  # which transformers' smoother takes for class 0
    assert losses(compared(model, tmp_path, rows, **SMOOTHED)) == (CALLS, 0, 0)


def test_label_smoothing_in_mixed_precision(device, tmp_path):
    model = small(device=device)
    rows = examples(model)
    with isolated():
        exact = recorded(trainer(copy.deepcopy(model), rows, tmp_path, **SMOOTHED))
    stock, ours = (trainer(each, rows, tmp_path, bf16=True, **SMOOTHED) for each in (copy.deepcopy(model), model))
    report = fusedops.patch(ours, strict=True)
    assert_as_accurate(recorded(ours), recorded(stock), exact, torch.bfloat16)
    assert losses(report) == (CALLS, 0, 0)


def test_label_smoothing_when_compiled(tmp_path):
    with recorded_graphs() as graphs:
        report = compared(small(), tmp_path, torch_compile=True, **SMOOTHED)
    assert any("ops.fusedops.rope" in graph for graph in graphs)
    assert losses(report) == (CALLS, 0, 0)


def test_label_smoothing_with_a_hooked_head_and_with_predictions(device, tmp_path):
    model = small(device=device)
    rows = examples(model)
    stock, ours = (trainer(each, rows, tmp_path, **SMOOTHED) for each in (copy.deepcopy(model), model))
    report = fusedops.patch(ours)
    assert_same(*({"logits": torch.from_numpy(each.predict(rows).predictions)} for each in (ours, stock)))
    assert losses(report) == (2, 0, 2)
    for each in (ours, stock):
        each.model.lm_head.register_forward_hook(lambda module, inputs, logits: 2 * logits)
    assert_same(recorded(ours), recorded(stock))
    assert losses(report) == (2 + CALLS, 0, 2 + CALLS)


class Annealing(transformers.Trainer):
    def compute_loss(self, *args, **kwargs):
        self.label_smoother.epsilon *= 0.8
        return super().compute_loss(*args, **kwargs)


class Distilling(transformers.Trainer):
    """It calls another model first, and smooths with a copy of the smoother."""

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        labels = inputs.pop("labels")
        with torch.no_grad():
            assert type(self.teacher(**inputs).logits) is torch.Tensor
        smoother = dataclasses.replace(copy.copy(self.label_smoother), epsilon=0.5)
        loss = smoother(outputs := model(**inputs), labels) * self.label_smoother.epsilon
        return (loss, outputs) if return_outputs else loss

    def __init__(self, model, *args, **kwargs):
        super().__init__(model, *args, **kwargs)
        self.teacher = copy.deepcopy(model)


class ReadsLogits(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = self.label_smoother(outputs, labels) + outputs[0].square().mean()
        return (loss, outputs) if return_outputs else loss


@pytest.mark.parametrize(("kind", "built"), [(Annealing, 0), (Distilling, 0), (ReadsLogits, CALLS)])
def test_label_smoothing_in_a_subclass(kind, built, device, tmp_path):
    assert losses(compared(small(device=device), tmp_path, kind=kind, **SMOOTHED)) == (CALLS, 0, built)


def test_a_changed_smoother_is_obeyed(tmp_path, monkeypatch):
    stock = LabelSmoother.__call__
    monkeypatch.setattr(LabelSmoother, "__call__", lambda *args, **kwargs: 2 * stock(*args, **kwargs))
    report = compared(small(), tmp_path, **SMOOTHED)
    assert losses(report) == (0, CALLS, CALLS)
    assert "the label smoother is not recognised: it computes something else" in str(report)


def test_without_the_trainer_the_report_shows_the_logits(tmp_path):
    report = fusedops.patch(model := small())
    trainer(model, examples(small()), tmp_path, **SMOOTHED).train()
    assert losses(report) == (0, 0, 4)
    assert "4 x a training call had no labels" in str(report)


def test_a_resumed_fp8_run_has_an_unbroken_ones_bits(device, tmp_path):
    model = fp8_model("llama", device, num_hidden_layers=1)
    rows, checkpoint = examples(model), tmp_path / "checkpoint-2"

    def run(recipe="delayed", **options):
        saving = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "epoch", "eval_on_start": True}
        each = trainer(copy.deepcopy(model), rows, tmp_path, max_steps=3, **saving)
        report = fusedops.patch(each, fp8=RECIPES[recipe])
        each.train(**options)
        assert report.calls["fp8"].fused and not report.calls["fp8"].fell_back
        return each.model.state_dict()

    unbroken = run()
    assert_same_results(run(resume_from_checkpoint=str(checkpoint)), unbroken)
    with pytest.raises(ValueError, match=r"fp8_model_0_of_1\.pt.*saved under DelayedScaling.*Remove it"):
        run("current", resume_from_checkpoint=str(checkpoint))
    (checkpoint / "fp8_model_0_of_1.pt").unlink()
    cold = run(resume_from_checkpoint=str(checkpoint))
    assert not all(torch.equal(cold[name], unbroken[name]) for name in cold)


def test_liger_is_refused_before_anything_changes(tmp_path):
    each = trainer(model := small(), examples(model), tmp_path)
    each.args.use_liger_kernel = True
    with pytest.raises(PatchError, match="use_liger_kernel=True"):
        fusedops.patch(each)
    assert "forward" not in vars(model) and "train" not in vars(each)
    each.args.use_liger_kernel = False
    fusedops.patch(each)
    each.args.use_liger_kernel = True
    with pytest.raises(PatchError, match="use_liger_kernel=True"):
        each.train()


def test_models_that_come_later_are_patched(tmp_path):
    rows, settings = examples(small()), transformers.TrainingArguments(**arguments(tmp_path, "cpu"))
    stock, ours = (
        transformers.Trainer(None, settings, train_dataset=rows, eval_dataset=rows, model_init=lambda: small())
        for _ in range(2)
    )
    report = fusedops.patch(ours)
    ours.teacher, ours.judge = small(), small().model
    assert_same(recorded(ours), recorded(stock))
    assert losses(report) == (CALLS, 0, 0)
    assert "forward" in vars(ours.teacher) and "forward" not in vars(ours.judge)


def test_patching_again_and_unpatching(tmp_path):
    each = trainer(model := small(), examples(model), tmp_path)
    signature = inspect.signature(each.train)
    first, second = fusedops.patch(each), fusedops.patch(each, mlp=False)
    assert inspect.signature(each.train) == signature and type(each).__bases__ == (transformers.Trainer,)
    each.train()
    assert (losses(first), losses(second), second.counts["mlp"]) == ((0, 0, 0), (4, 0, 0), 0)
    fusedops.unpatch(each)
    assert type(each) is transformers.Trainer and not any("forward" in vars(module) for module in model.modules())


def test_a_copy_trains_by_itself_and_a_method_keeps_its_trainer(tmp_path):
    report = fusedops.patch(each := trainer(model := small(), examples(model), tmp_path))
    twin = copy.copy(each)
    twin.args = copy.copy(each.args)
    twin.args.max_steps = 1
    train = each.train
    del each
    assert (twin.train().global_step, train().global_step) == (1, 2)
    assert losses(report) == (2 + 4, 0, 0)


def test_patching_makes_no_cycle_that_would_hold_the_models(tmp_path):
    fusedops.patch(trainer(model := small(), rows := examples(model), tmp_path))  # An import may hold the first.
    gc.disable()
    try:
        report = fusedops.patch(each := trainer(model, rows, tmp_path))
        reference = weakref.ref(each)
        del each
        assert reference() is None and report.counts["loss"]
    finally:
        gc.enable()
