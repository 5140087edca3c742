"""The manual's examples run, and print what it shows. A page's examples share a namespace, in order."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import fusedops
from tests.hf import models, trainers
from tests.support import manual
from tests.support.manual import PAGES, ROOT

# The first has a test below, and the second has tests/distributed/test_docs.py.
RUN_APART = ("adding-an-op", "distributed")
# Their examples name no device, so they run once more with CUDA as torch's default.
ON_ANY_DEVICE = ("README", "fp8", "linear", "loss", "migrating", "moe", "ops")
OPTIONAL = ("jax", "trl")


def runs():
    for page in PAGES:
        kinds = {block.kind for block in manual.examples(page)}
        if "python" in kinds and page not in RUN_APART:
            yield page, "cpu"
        if "python gpu" in kinds or page in ON_ANY_DEVICE:
            yield pytest.param(page, "cuda", marks=pytest.mark.cuda)


def assumed(page, block, namespace, device):
    """What the page tells its readers to bring."""
    if page in ("README", "fp8", "training-tools") and "model" not in namespace:
        namespace["model"] = models.small(device=device)
    if page == "training-tools":
        settings = trainers.arguments("output", device, max_steps=1)
        rows = [{"input_ids": ids, "labels": ids} for ids in models.tokens(shape=(4, 12)).tolist()]
        namespace.update(training_args=transformers.TrainingArguments(**settings), dataset=rows)
        if "trl" in block.text:
            import datasets
            import trl

            dataset = datasets.Dataset.from_list(rows)
            namespace.update(sft_config=trl.SFTConfig(**settings), dataset=dataset, tokenizer=trainers.tokenizer())


@pytest.mark.parametrize(("page", "device"), list(runs()))
def test_examples(page, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # TRL sends some.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))  # Inductor is slow.
    namespace, missing = {"__name__": "__main__"}, set()
    default = torch.device(device) if device == "cuda" and page in ON_ANY_DEVICE else contextlib.nullcontext()
    with trainers.isolated(), default:
        for block in manual.examples(page):
            if absent := manual.missing_packages(block, OPTIONAL):
                missing.update(absent)
            elif block.kind == "python" or device == "cuda":
                assumed(page, block, namespace, device)
                manual.run(page, block, namespace)
    if missing:
        pytest.skip(f"the page's other examples passed, but some need {', '.join(missing)}")


@pytest.mark.parametrize("page", PAGES)
def test_no_example_hides_behind_another_label(page):
    assert {block.kind for block in manual.blocks(page)} <= {"python", "python gpu", "text", "sh", "c", "cuda", ""}


def test_the_new_op_builds_and_runs(tmp_path):
    """In a copy of the tree, for the CPU alone. A block that starts with a path is that file."""
    for folder in (ROOT / "csrc", Path(fusedops.__file__).parent):
        shutil.copytree(folder, tmp_path / folder.name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    scripts = []
    for block in manual.blocks("adding-an-op"):
        if named := re.match(r"(?://|#) (\S+/\S+)\n", block.text):
            (tmp_path / named[1]).parent.mkdir(exist_ok=True)
            (tmp_path / named[1]).write_text(block.text)
        elif block.kind != "text":
            scripts.append(block)
    (script,) = scripts

    def python(*arguments):
        variables = {**os.environ, "FUSEDOPS_CUDA": "0", "FUSEDOPS_WERROR": "1", "CFLAGS": "-O0", "PYTHONPATH": "."}
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    python("setup.py", "-q", "build_ext", "--inplace")
    assert python("-c", script.text) == script.output
