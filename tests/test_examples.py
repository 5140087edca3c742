"""The programs in examples/ run."""

import os
import runpy
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers

import fusedops
from examples import finetune
from tests.hf import models, trainers
from tests.support.manual import ROOT

EXAMPLES = ROOT / "examples"
SENTENCE = "The lamp was lit at dusk and burned well until dawn."


@pytest.fixture
def tiny_model(tmp_path):
    """A folder, with a tokenizer that has a token for each ASCII character."""
    vocabulary = {chr(code): code for code in range(128)}
    characters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="\0").save_pretrained(tmp_path / "tiny")
    models.small(vocab_size=128).save_pretrained(tmp_path / "tiny")
    return tmp_path / "tiny"


def check_finetune(model, folder, device, *options):
    """Every block runs fused, the loss falls, and the folder holds the trained weights."""
    options = "--model", model, "--output", folder, *options, *["--cpu"] * (device == "cpu")
    with trainers.isolated():
        trainer, report = finetune.main(list(map(str, options)))
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert trainer.model.device.type == device
    assert losses[-1] < 0.9 * losses[0], losses
    assert report.calls["loss"].fused == len(losses) and not report.logits_built and not report.left, report
    for kind in ("mlp", "rope", "norm"):
        assert report.calls[kind].fused == len(losses) * report.counts[kind] > 0, report
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert torch.equal(saved.lm_head.weight, trainer.model.lm_head.weight.cpu())


def require_download(name):
    """Skips only if the model is not cached and the hub is out of reach. An answer such as a 404 is a failure."""
    if isinstance(huggingface_hub.try_to_load_from_cache(name, "model.safetensors"), str):
        return
    try:
        urllib.request.urlopen(huggingface_hub.hf_hub_url(name, "config.json"), timeout=20).close()
    except urllib.error.HTTPError:
        raise
    except OSError as error:
        pytest.skip(f"there is no network to download {name} from: {error}")


def test_finetuning_smollm2(tmp_path, device):
    """On one row, so that every step's loss is of the same batch."""
    require_download(finetune.MODEL)
    (data := tmp_path / "text.txt").write_text(SENTENCE)
    check_finetune(finetune.MODEL, tmp_path / "out", device, "--data", data, "--steps", 3, "--seq-len", 16)


def test_finetuning_a_local_model_on_the_sample(tiny_model, tmp_path, device):
    check_finetune(tiny_model, tmp_path / "out", device, "--steps", 12, "--seq-len", 64, "--lr", 1e-2)


def test_no_text_is_dropped_and_padding_has_no_labels(tiny_model):
    rows = finetune.make_rows(["abc", " ", "d"], transformers.AutoTokenizer.from_pretrained(tiny_model), 4)
    assert [row["labels"] for row in rows] == [[97, 98, 99, 0], [100, 0, -100, -100]]


@pytest.mark.parametrize(
    ("data", "output", "message"),
    [('{"text": "a"}\n[]', "out", "line 2 of"), ("", "out", "has no text"), ('{"text": "a"}', "tiny", "is not empty")],
)
def test_finetuning_refuses_bad_input(tiny_model, tmp_path, capsys, data, output, message):
    (path := tmp_path / "data.jsonl").write_text(data)
    with pytest.raises(SystemExit):
        finetune.main(["--model", str(tiny_model), "--data", str(path), "--output", str(tmp_path / output)])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("name", "printed"), [("preference_losses", "0.693\n"), ("fp8_layer", "[3, 2]\n")])
def test_scripts(name, printed, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out == printed


def test_the_new_op_builds_and_runs(tmp_path):
    """In a copy of the tree, for the CPU alone."""
    for folder in (ROOT / "csrc", Path(fusedops.__file__).parent):
        shutil.copytree(folder, tmp_path / folder.name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(EXAMPLES / "softcap", tmp_path, dirs_exist_ok=True)

    def python(*arguments):
        variables = {**os.environ, "FUSEDOPS_CUDA": "0", "FUSEDOPS_WERROR": "1", "CFLAGS": "-O0", "PYTHONPATH": "."}
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    python("setup.py", "-q", "build_ext", "--inplace")
    assert python("try_softcap.py").splitlines() == [
        "y = 22.848; dx = 1.000, 0.420",
        "in NumPy, y = 22.848",
        "softcap: cap is -1 but must be positive and finite",
    ]
