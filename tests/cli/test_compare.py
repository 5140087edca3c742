"""`fusedops compare` on plain text, offline: its verdict, its figures and how it ends."""

import json
import os
import resource
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

import fusedops
from fusedops.cli import main, memory, training
from tests.cli.jobs import SHORT
from tests.hf.models import MOE_CONFIGS, tiny, tiny_config


def test_with_no_arguments(compare, capsys):
    status, result = compare()
    output, progress = capsys.readouterr()
    assert status == 0
    assert result["device"] == ("cuda" if torch.cuda.is_available() else "cpu")
    assert result["counts"] == {
        "mlp": 4,
        "rope": 4,
        "norm": 9,
        "moe": 0,
        "loss": 1,
        "attention": 4,
        "unpad": 1,
        "delta_rule": 0,
    }
    assert result["logits_built"] == 0
    for kind, count in (result["counts"] | {"unpad": 0}).items():  # Its batches have no padding.
        assert result["calls"][kind] == {"fused": count * result["steps"], "fell_back": 0}
    for name in ("stock", "patched"):
        run = result[name]
        assert len(run["losses"]) == result["steps"]
        assert run["losses"][-1] < 0.9 * run["losses"][0]
        assert f"{run['losses'][-1]:.5f}" in output
        assert f"{run['tokens_per_second']:,.1f}" in output
    # Weights, gradients and Adam's two moments are a floor; fused blocks save fewer activations on top of it.
    floor = 4 * result["parameters"] * getattr(torch, result["dtype"]).itemsize
    assert floor < result["patched"]["peak_memory_bytes"] < result["stock"]["peak_memory_bytes"]
    assert "Patched: 4 mlp, 4 rope, 9 norm, 0 moe, 4 attention, 0 delta_rule, 1 unpad, 1 loss" in output
    assert "The curves agree" in output
    assert "gradients agree for all 38 parameters" in output
    assert "100%" in progress


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_folder_with_only_a_config(dtype, folder, compare, capsys, device):
    status, result = compare(folder, *SHORT, "--device", device, "--dtype", dtype)
    output = capsys.readouterr().out
    assert status == 0
    assert "from random weights" in output
    assert "built-in tokenizer" in output
    assert result["calls"]["mlp"] == {"fused": 8, "fell_back": 0}


@pytest.mark.parametrize("recipe", ["delayed", "current", "mxfp8"])
def test_fp8(recipe, folder, compare, capsys, device):
    status, result = compare(folder, *SHORT, "--device", device, "--fp8", recipe)
    assert status == 0
    assert f"patched with FP8 ({recipe})" in capsys.readouterr().out
    assert (result["fp8"], result["tolerance"]) == (recipe, 0.02)
    assert result["calls"]["fp8"] == {"fused": 4 * 14, "fell_back": 0}
    assert [block["name"] for block in result["kept"]] == ["lm_head"]
    assert result["patched"]["losses"] != result["stock"]["losses"]


def test_a_folder_with_weights_and_a_tokenizer(tmp_path, compare, device):
    model = tiny(device=device)
    model.save_pretrained(tmp_path / "model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "to": 5, "be": 6}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text("to be " * 8)
    options = ["--steps", 2, "--batch-size", 1, "--seq-len", 16, "--device", device, "--dtype", "float32"]
    status, result = compare(tmp_path / "model", "--text", tmp_path / "text", *options)
    ids = torch.tensor([[5, 6] * 8], device=device)
    assert (status, result["random_weights"], result["text_tokens"]) == (0, False, 16)
    assert result["stock"]["losses"][0] == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)


def test_the_seed_decides_both_runs(tmp_path, compare):
    tiny_config("llama", attention_dropout=0.5).save_pretrained(tmp_path)
    first, again, other = (compare(tmp_path, *SHORT, "--device", "cpu", "--seed", seed)[1] for seed in (1, 1, 2))
    assert first["stock"]["losses"] == again["stock"]["losses"] != other["stock"]["losses"]
    assert first["largest_gap"] < 1e-5


@pytest.mark.parametrize("factor", [3.0, float("nan")])
def test_a_wrong_kernel_fails(factor, folder, compare, capsys, monkeypatch):
    patch = fusedops.hf.patch

    def faulty_patch(model, **options):
        model.model.norm.register_forward_hook(lambda module, args, y: factor * y)
        return patch(model, **options)

    monkeypatch.setattr(fusedops.hf, "patch", faulty_patch)
    status, result = compare(folder, *SHORT)
    assert (status, result["agrees"]) == (1, False)
    assert "DISAGREE" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "factor"),
    [
        ("--dtype float32", 0.0),
        ("--dtype float32", 1.01),
        ("--dtype float32", float("nan")),
        ("--dtype float16", 1.1),
        ("--dtype bfloat16", 0.0),
        ("--dtype bfloat16", 0.5),
        ("--fp8 current", 0.0),
    ],
)
def test_a_wrong_gradient_fails_and_is_named(options, factor, folder, compare, capsys, monkeypatch, device):
    patch = fusedops.hf.patch

    def faulty_patch(model, **options):
        model.model.layers[1].input_layernorm.weight.register_hook(lambda gradient: factor * gradient)
        return patch(model, **options)

    monkeypatch.setattr(fusedops.hf, "patch", faulty_patch)
    status, result = compare(folder, *SHORT, "--device", device, *options.split())
    assert (status, result["agrees"]) == (1, False)
    assert result["gradients"][0]["name"] == "model.layers.1.input_layernorm.weight"
    output = capsys.readouterr().out
    assert "DISAGREE for 1 of 21 parameters: the worst is model.layers.1.input_layernorm.weight" in output
    assert "agree" not in output


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("model_type", ["mixtral", "deepseek_v3", "llama4_text"])
def test_a_routing_that_may_flip_neither_alarms_nor_blinds(model_type, dtype, tmp_path, compare, device):
    tiny_config(model_type, **MOE_CONFIGS[model_type]).save_pretrained(tmp_path)
    _, result = compare(tmp_path, "--steps", 2, "--batch-size", 2, "--device", device, "--dtype", dtype)
    assert result["calls"]["norm"]["fused"]
    assert all(each["gap"] <= each["allowed"] < 0.5 for each in result["gradients"]), result["gradients"]


def test_text_as_windows_saves_it(folder, compare):
    results = []
    for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n")]:
        (path := folder.parent / "text").write_text("to be\né " * 50, encoding=encoding, newline=newline)
        results.append(compare(folder, *SHORT, "--device", "cpu", "--text", path)[1]["stock"]["losses"])
    assert results[0] == results[1]


def test_running_out_of_memory_gets_one_line(folder, capsys, monkeypatch, device):
    monkeypatch.setattr(training, "loss_of", lambda *_: torch.empty(1 << 39, dtype=torch.uint8, device=device))
    assert main(["compare", str(folder), *SHORT, "--device", device]) == 2
    assert capsys.readouterr().err.splitlines()[-1].startswith("fusedops compare: out of memory: try a smaller")


def test_more_than_is_free_is_refused_rather_than_killed(monkeypatch):
    monkeypatch.setattr(memory, "_free_bytes", lambda: 1 << 28)
    before = resource.getrlimit(resource.RLIMIT_DATA)
    with pytest.raises(RuntimeError) as caught, memory.within_what_is_free():
        torch.empty(1 << 30, dtype=torch.uint8)
    assert memory.ran_out(caught.value)
    assert resource.getrlimit(resource.RLIMIT_DATA) == before


def test_a_pipe_that_closes_gets_one_line_and_keeps_the_json(folder):
    """In a new process, which also shows what the profiler's C++ prints."""
    options = [*SHORT, "--device", "cpu", "--json", folder / "result.json"]
    variables = {name: value for name, value in os.environ.items() if name != "KINETO_LOG_LEVEL"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": variables}
    with subprocess.Popen([sys.executable, "-m", "fusedops", "compare", folder, *options], **pipes) as process:
        assert [process.stdout.readline().split(":")[0] for _ in range(3)] == ["Model", "Text", "Training"]
        process.stdout.close()
        errors = process.stderr.read()
    assert process.returncode == 141
    assert errors.endswith("fusedops: stopped, as the output's pipe was closed\n")
    assert not any(word in errors for word in ("Traceback", "ERROR", "profiler", ".cpp"))
    assert json.loads((folder / "result.json").read_text())["agrees"]


def test_cpu_memory_is_a_peak_not_a_total():
    def work():
        for _ in range(3):
            held = [torch.empty(1 << 20, dtype=torch.uint8) for _ in range(2)]
            del held

    assert memory.peak_cpu_bytes(work) == 2 << 20
