"""`patch(trainer)` with TRL's trainers: each logs the stock run's values, on our kernels."""

import copy
import math

import peft
import pytest
import torch

import fusedops
from tests.hf.models import assert_same, losses, small, tiny, tokens
from tests.hf.trainers import Recorder, arguments, assert_ran_fused, examples, isolated, tokenizer

trl = pytest.importorskip("trl", minversion="1.17")
datasets = pytest.importorskip("datasets")

TIMINGS = ("runtime", "second", "time", "flos", "mfu", "memory")


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # TRL sends some.
    with isolated():
        yield


class EveryMetric(Recorder):
    def on_log(self, args, state, control, logs, **_):
        for name, value in logs.items():
            if not any(word in name for word in TIMINGS):
                self.results[state.global_step, name] = torch.tensor(float(value))


def trained(trainer):
    trainer.add_callback(recorder := EveryMetric())
    torch.manual_seed(6)  # Some sample their completions.
    trainer.train()
    return recorder.results


def texts(shortest, column):
    """Eight, of several lengths."""
    rows = tokens(shape=(8, 40))[:, 10 * column :].tolist()
    return ["".join(f"<{i}>" for i in row[: shortest + index * (column + 1) % 5]) for index, row in enumerate(rows)]


def build(name, model, folder, columns, others, **changes):
    settings = getattr(trl, f"{name}Config")(**arguments(folder, model.device.type, **changes))
    data = datasets.Dataset.from_dict(columns)
    torch.manual_seed(4)
    return getattr(trl, f"{name}Trainer")(
        model, args=settings, train_dataset=data, processing_class=tokenizer(), **others
    )


def dpo(model, folder, lora=None, **changes):
    columns = {"prompt": texts(3, 0), "chosen": texts(2, 1), "rejected": texts(4, 2)}
    others = {"ref_model": copy.deepcopy(model)}
    if lora:
        options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": lora == "zeros"}
        others = {"peft_config": peft.LoraConfig("CAUSAL_LM", **options)}
    return build("DPO", model, folder, columns, others, **changes)


def kto(model, folder, **changes):
    columns = {"prompt": texts(3, 0), "completion": texts(2, 1), "label": [True, False, False, True] * 2}
    return build("KTO", model, folder, columns, {"ref_model": copy.deepcopy(model)}, **changes)


def grpo(model, folder):
    def reward(completion_ids, **_):
        return [sum(ids) / 100 for ids in completion_ids]

    model.save_pretrained(folder / "start")  # It loads its reference by name.
    model.config._name_or_path = str(folder / "start")
    options = {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}
    return build("GRPO", model, folder, {"prompt": texts(3, 0)}, {"reward_funcs": reward}, **options)


def smoothed_sft(model, folder):
    columns = {name: [row[name] for row in examples(model)] for name in ("input_ids", "labels")}
    return build("SFT", model, folder, columns, {}, label_smoothing_factor=0.2, loss_type="nll")


def distillation(model, folder, several=False, **changes):
    """The teachers are wider, and cap or scale their logits."""
    torch.manual_seed(5)
    wide = {"device": model.device, "hidden_size": 96}
    teacher, columns = small("gemma2", final_logit_softcapping=1.5, **wide), {"prompt": texts(3, 0)}
    if several:
        teacher, columns["teacher_id"] = {"a": teacher, "b": small("cohere", **wide)}, ["a", "b"] * 4
    options = {"max_completion_length": 4, "temperature": 0.8, "train_sampling_strategy": "sequential", **changes}
    return build("Distillation", model, folder, columns, {"teacher_model": teacher}, **options)


# name: (the trainer, the models that it has, the calls of their heads)
JOBS = {
    "DPO": (dpo, 2, 8),
    "DPO, weighted": (lambda *given: dpo(*given, use_weighting=True), 2, 8),
    "DPO, LoRA": (lambda *given: dpo(*given, lora="random"), 1, 8),
    "KTO": (kto, 2, 16),
    "GRPO": (grpo, 2, 8),
    "distillation": (lambda *given: distillation(*given, beta=0.5), 2, 4),
    "distillation, two teachers": (
        lambda *given: distillation(*given, several=True, per_device_train_batch_size=1),
        3,
        4,
    ),
    "SFT, smoothed": (smoothed_sft, 1, 8),  # It calls the model again for its metrics.
}


@pytest.mark.parametrize("job", JOBS)
def test_it_trains_as_stock(job, device, tmp_path):
    make, models, calls = JOBS[job]
    model = small(device=device)
    expected = trained(make(copy.deepcopy(model), tmp_path))
    report = fusedops.patch(trainer := make(model, tmp_path), strict=True)
    ours = trained(trainer)
    # Rewards are differences between sums of log-probabilities, so their error is that of the sums.
    differences = [key for key in expected if any(word in key[1] for word in ("rewards/", "kl"))]
    torch.testing.assert_close(*([run.pop(key) for key in differences] for run in (ours, expected)), atol=1e-5, rtol=0)
    assert_same(ours, expected)
    assert report.counts["loss"] == models and losses(report) == (calls, 0, 0)
    assert_ran_fused(report)


@pytest.mark.parametrize(
    "options",
    [{}, {"lora": "zeros"}, {"use_weighting": True}, {"bf16": True}, {"gradient_checkpointing": True}],
    ids=str,
)
def test_dpo_in_bf16_starts_at_ln_2(options, device, tmp_path):
    model = tiny("qwen3", device, torch.float32 if "bf16" in options else torch.bfloat16)
    report = fusedops.patch(trainer := dpo(model, tmp_path, max_steps=1, **options))
    first = trained(trainer)
    assert first[1, "rewards/chosen"] == first[1, "rewards/rejected"] == 0
    assert "use_weighting" in options or first[1, "loss"] == torch.tensor(math.log(2))
    assert_ran_fused(report, ("mlp", "rope", "norm", "loss", "attention", "unpad"))
    assert report.calls["unpad"].fused == report.calls["loss"].fused


def test_precomputed_references_are_scored_again(device, tmp_path):
    model = small(device=device, dtype=torch.bfloat16)
    options = {"precompute_ref_log_probs": True, "train_sampling_strategy": "sequential", "max_steps": 1}
    trainer = dpo(model, tmp_path, **options)
    stock = list(trainer.train_dataset["ref_chosen_logps"])
    fusedops.patch(trainer)
    assert list(trainer.train_dataset["ref_chosen_logps"]) != stock
    first = trained(trainer)
    assert first[1, "rewards/chosen"] == first[1, "rewards/rejected"] == 0
    fusedops.unpatch(trainer)
    assert list(trainer.train_dataset["ref_chosen_logps"]) == stock

    # Scores that the user has changed are the user's.
    edited = trainer.train_dataset.map(lambda row: {"ref_chosen_logps": row["ref_chosen_logps"] + 1})
    for data in (edited, edited.to_iterable_dataset()):
        (trainer := dpo(small(device=device), tmp_path, **options)).train_dataset = data
        fusedops.patch(trainer)
        assert trainer.train_dataset is data

    # The policy was the reference, and is no longer.
    (trainer := dpo(small(device=device), tmp_path, lora="random", **options)).train()
    stock = list(trainer.train_dataset["ref_chosen_logps"])
    fusedops.patch(trainer)
    assert list(trainer.train_dataset["ref_chosen_logps"]) == stock


def test_a_teacher_whose_head_is_padded(tmp_path):
    model = small()
    stock, ours = (distillation(copy.deepcopy(model), tmp_path, max_steps=1) for _ in range(2))
    for trainer in (stock, ours):
        (teacher,) = trainer.teacher_models.values()
        weight = teacher.lm_head.weight.detach()
        teacher.lm_head.weight = torch.nn.Parameter(torch.cat([weight, weight[:8]]))
    report = fusedops.patch(ours)
    assert_same(trained(ours), trained(stock))
    assert losses(report) == (2, 0, 0)


def test_a_changed_divergence_is_obeyed(tmp_path, monkeypatch):
    file, model = trl.trainer.distillation_trainer, small()
    stock, ours = (distillation(copy.deepcopy(model), tmp_path, max_steps=1) for _ in range(2))
    report, function = fusedops.patch(ours), file._chunked_divergence_loss
    monkeypatch.setattr(file, "_chunked_divergence_loss", lambda x, *rest, **named: function(2 * x, *rest, **named))
    assert_same(trained(ours), trained(stock))
    assert losses(report) == (0, 2, 0) and "`_chunked_divergence_loss` changed after patching" in str(report)
