"""TRL's trainers run our loss in place of their own, and log the same values.

Not in tests/hf, which also runs under transformers 4.57: `datasets` needs a newer huggingface_hub than that allows.
"""

import copy

import peft
import pytest
import torch

import fusedops
from fusedops.hf import PatchError
from fusedops.ops import head
from tests.hf.models import (
    LOSS_ONLY,
    assert_as_accurate,
    assert_same,
    gradients,
    losses,
    small,
    tiny_moe,
    tokens,
    twins,
)
from tests.hf.test_mixers import hybrid
from tests.hf.trainers import arguments, assert_ran_fused, examples, isolated, recorded, recorded_graphs, tokenizer
from tests.support.memory import recorded_launches

trl = pytest.importorskip("trl", minversion="1.17")
datasets = pytest.importorskip("datasets")
trl_utils = pytest.importorskip("trl.trainer.utils")

CALLS = 4 + 2  # in training and in evaluation
SFT_FIELDS = ("log_probs", "entropy", "is_top1")


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # TRL sends some.
    with isolated():
        yield


def sft(model, rows, folder, peft_config=None, **changes):
    settings = trl.SFTConfig(**arguments(folder, model.device.type, **changes))
    data = datasets.Dataset.from_list(rows)
    torch.manual_seed(4)
    return trl.SFTTrainer(
        model, settings, train_dataset=data, eval_dataset=data, processing_class=tokenizer(), peft_config=peft_config
    )


def lora():
    options = {"target_modules": "all-linear", "modules_to_save": ["lm_head"], "init_lora_weights": False}
    return {"peft_config": peft.LoraConfig("CAUSAL_LM", r=4, **options), "gradient_checkpointing": True}


# name: (the model, the trainer's options)
JOBS = {
    "default": (small, dict),
    "nll, soft cap": (lambda **on: small("gemma2", final_logit_softcapping=1.5, **on), lambda: {"loss_type": "nll"}),
    "dft, bias": (lambda **on: small("phi", **on), lambda: {"loss_type": "dft", "pad_to_multiple_of": 16}),
    "router loss": (lambda **on: tiny_moe("qwen3_moe", num_hidden_layers=1, output_router_logits=True, **on), dict),
    "lora": (small, lora),
}


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("job", JOBS)
def test_sft(job, patch_first, device, tmp_path):
    make, options = JOBS[job]
    model = make(device=device)
    rows = examples(model)
    expected = recorded(sft(copy.deepcopy(model), rows, tmp_path, **options()))
    assert {(2, "entropy"), (2, "eval_entropy"), (2, "eval_mean_token_accuracy")} <= expected.keys()
    assert job == "lora" or 0.1 < expected[1, "mean_token_accuracy"] < 0.9

    report = fusedops.patch(model) if patch_first else None
    trainer = sft(model, rows, tmp_path, **options())
    report = report or fusedops.patch(trainer.model)
    with recorded_launches() as launches:
        assert_same(recorded(trainer), expected)
    assert losses(report) == (CALLS, 0, 0)
    blocks = {"dft, bias": (), "router loss": ("moe",)}.get(job, ("mlp",))  # Phi's MLP has no gate.
    if "bias" in job:
        assert report.calls["unpad"].reasons.pop("its head would not give zeros for dropped tokens") == CALLS
    assert_ran_fused(report, ("rope", "norm", "loss", *blocks))
    # A plain sum's backward does not make the logits again. DFT weighs each token.
    assert sum(name == "head_loss" for name, _ in launches) == CALLS + (4 if "dft" in job else 0)


@pytest.mark.parametrize(("batches", "patch_first"), [("packed", False), ("padded", False), ("padded", True)])
def test_sft_with_attention(batches, patch_first, device, tmp_path):
    model = small(device=device)
    rows = [{name: row[name][: 12 - index % 4 * 2] for name in row} for index, row in enumerate(examples(model))]
    options = {"packing": True, "max_length": 20, "pad_to_multiple_of": 16} if batches == "packed" else {}
    options |= {"gradient_checkpointing": patch_first}

    def run(each, bf16=device == "cuda"):  # A GPU's attention is fused only in 16 bits.
        with isolated():
            trainer = sft(each, rows, tmp_path, bf16=bf16, **options)
            if each is model and not patch_first:
                reports.append(fusedops.patch(trainer.model))
            return {key: value for key, value in recorded(trainer).items() if not (bf16 and "accuracy" in key[1])}

    expected, exact = run(copy.deepcopy(model)), device == "cuda" and run(copy.deepcopy(model), bf16=False)
    reports = [fusedops.patch(model)] if patch_first else []
    ours = run(model)
    assert_as_accurate(ours, expected, exact, torch.bfloat16) if exact else assert_same(ours, expected)
    assert_ran_fused(reports[0], ("attention", "loss", *(["unpad"] if batches == "padded" else [])))


def test_packing_trains_a_hybrid_model_as_padding_does(device, tmp_path):
    """Every step takes all the rows, so how they are laid out must not matter."""
    model = hybrid(device=device)
    rows = [{name: row[name][: 12 - index % 4 * 2] for name in row} for index, row in enumerate(examples(model))]
    options = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), len(rows))
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN would convolve in TF32.
        expected = recorded(sft(copy.deepcopy(model), rows, tmp_path, **options))
    report = fusedops.patch(model)
    ours = recorded(sft(model, rows, tmp_path, packing=True, max_length=20, **options))
    losses = [key for key in expected if key[1] in ("loss", "eval_loss", "grad_norm")]
    assert len(losses) > 2 and report.calls["delta_rule"].fused and not report.calls["delta_rule"].fell_back
    assert_same(*({key: run[key] for key in losses} for run in (ours, expected)))


def test_bf16_and_patching_within_accelerates_wrappers(device, tmp_path):
    model = small(device=device)
    rows, stock = examples(model), copy.deepcopy(model)
    with isolated():
        exact = recorded(sft(copy.deepcopy(model), rows, tmp_path))
    expected = recorded(sft(stock, rows, tmp_path, bf16=True))
    trainer = sft(model, rows, tmp_path, bf16=True)
    trainer.accelerator.prepare_model(model)
    report = fusedops.patch(model, strict=True)
    ours = recorded(trainer)
    # In 16 bits, one near tie would move the accuracy by a whole token.
    ours, expected = ({key: run[key] for key in run if "accuracy" not in key[1]} for run in (ours, expected))
    assert_as_accurate(ours, expected, exact, torch.bfloat16)
    assert losses(report) == (CALLS, 0, 0)


def test_compiled_sft(device, tmp_path):
    stock, model, report = twins(small(device=device), strict=True)
    rows = examples(stock)
    with isolated():
        expected = recorded(sft(stock, rows, tmp_path))
    with recorded_graphs() as graphs:
        assert_same(recorded(sft(model, rows, tmp_path, torch_compile=True)), expected)
    assert any("ops.fusedops.rope" in graph for graph in graphs)
    assert losses(report) == (CALLS, 0, 0)


def with_trls_head(model, **options):
    """As the trainers leave it: a stock twin, the patched model and the report."""
    stock = copy.deepcopy(model)
    for each in (stock, model):
        trl_utils.add_fused_lm_head(each, **options)
    return stock, model, fusedops.patch(model)


def by_token(model, objective=lambda output: output.loss, **options):
    model.zero_grad()
    ids = tokens(model.device)
    output = model(**{"input_ids": ids, "labels": ids.masked_fill(ids < 30, -100), **options}, fused_lm_head=True)
    objective(output).backward()
    return {name: value.detach().float() for name, value in output.items()} | gradients(model)


def weighted(output):
    return (output.log_probs.cumsum(1) + 0.3 * output.entropy.square()).sum()


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("fields", [SFT_FIELDS, ("log_probs", "entropy")])
def test_any_objective_after_any_other(fields, chunked, device, monkeypatch):
    model = small("gemma2", device, final_logit_softcapping=1.5)
    if chunked:
        monkeypatch.setattr(head, "chunk_size", lambda *_: 8)
    stock, model, report = with_trls_head(model, temperature=0.7, outputs=fields)
    objectives = [lambda output: 3 * output.loss, weighted, lambda output: output.entropy.sum()]
    for index in (0, 1, 0, 0, 2):
        assert_same(by_token(model, objectives[index]), by_token(stock, objectives[index]))
    assert losses(report) == (5, 0, 0)


@pytest.mark.parametrize("how", ["fp16 autocast", "fp32 head"])
def test_precisions(how, device):
    dtype, options = (torch.float16, {}) if how == "fp16 autocast" else (torch.bfloat16, {"cast_lm_head_to_fp32": True})
    model = small(device=device, dtype=dtype if options else torch.float32)
    exact = with_trls_head(copy.deepcopy(model).float(), outputs=SFT_FIELDS)[0]
    stock, model, report = with_trls_head(model, outputs=SFT_FIELDS, **options)
    runs = []
    for each in (model, stock, exact):
        with torch.autocast(device, dtype, enabled=not options and each is not exact):
            runs.append(by_token(each, lambda output: 256 * output.loss))
        del runs[-1]["is_top1"]
    assert_as_accurate(*runs, dtype)
    assert losses(report) == (1, 0, 0)


def test_no_labels_at_all(device):
    stock, model, report = with_trls_head(small(device=device), outputs=SFT_FIELDS)
    labels = torch.full_like(tokens(device), -100)
    assert_same(by_token(model, labels=labels), by_token(stock, labels=labels))
    assert losses(report) == (1, 0, 0)


@pytest.mark.parametrize("field", ["mean_logits", "log_sum_sq_probs"])
@pytest.mark.parametrize(
    ("model_type", "changes"), [("phi", {}), ("cohere", {}), ("gemma2", {"final_logit_softcapping": 1.5})]
)
def test_the_metrics_of_preference_trainers(field, model_type, changes, device):
    """With a bias, a scale and a soft cap."""
    stock, model, report = with_trls_head(small(model_type, device, **changes), temperature=0.7, outputs=(field,))
    expected = by_token(stock)
    assert field in expected
    assert_same(by_token(model), expected)
    assert losses(report) == (1, 0, 0)


def test_what_has_no_kernel_stays_trls(device):
    stock, model, report = with_trls_head(small(device=device))
    support = torch.stack([tokens(device), tokens(device) - 1], -1)
    assert_same(by_token(model, support_ids=support), by_token(stock, support_ids=support))
    assert losses(report) == (0, 1, 0)
    fusedops.patch(model, strict=True)
    with pytest.raises(PatchError, match="among some only"):
        by_token(model, support_ids=support)


def test_a_kernel_that_computes_something_else_is_kept(monkeypatch):
    kernel = trl_utils._ChunkedLogProbFunction

    class Doubled:
        @staticmethod
        def apply(hidden, *others):
            return kernel.apply(2 * hidden, *others)

    monkeypatch.setattr(trl_utils, "_ChunkedLogProbFunction", Doubled)
    stock, model, report = with_trls_head(small())
    assert_same(by_token(model), by_token(stock))
    assert "1 x TRL's kernel is not recognised: it computes something else" in str(report)


def test_the_patch_is_local_and_reversible(device):
    before = dict(vars(trl_utils))
    stock, model, report = with_trls_head(small(device=device))
    assert vars(trl_utils) == before
    ids = tokens(device)
    assert_same(*({"loss": each(ids, labels=ids).loss} for each in (model, stock)))
    assert losses(report) == (1, 0, 0)
    fusedops.unpatch(model)
    with recorded_launches() as launches:
        assert_same(by_token(model), by_token(stock))
    assert not launches
    report = fusedops.patch(model)
    assert_same(by_token(model), by_token(stock))
    assert losses(report) == (1, 0, 0)


@pytest.mark.parametrize("replaced", ["the kernel", "its forward"])
def test_trls_code_replaced_after_patching(replaced, device, monkeypatch):
    stock, model, _ = with_trls_head(small(device=device), outputs=SFT_FIELDS)
    report = fusedops.patch(model, **LOSS_ONLY)  # so that a call that falls back has the stock model's bits
    ids, kernel = tokens(device), trl_utils._ChunkedLogProbFunction
    before, forward = model(ids, labels=ids, fused_lm_head=True).loss, kernel.forward
    if replaced == "the kernel":
        monkeypatch.setattr(trl_utils, "_ChunkedLogProbFunction", kernel := type("Other", (kernel,), {}))
    monkeypatch.setattr(kernel, "forward", staticmethod(lambda ctx, hidden, *rest: forward(ctx, 2 * hidden, *rest)))
    ours, expected = (each(ids, labels=ids, fused_lm_head=True).loss for each in (model, stock))
    assert ours == expected != before
    assert losses(report) == (1, 1, 0)
