"""The manual's examples run, and print what it shows. A page's examples share a namespace, in order."""

import contextlib
import functools

import pytest
import torch
import transformers

from tests.hf import models, trainers
from tests.support import manual
from tests.support.manual import PAGES

RUN_APART = ("distributed",)  # in tests/distributed/test_docs.py
# Their examples name no device, so they run once more with CUDA as torch's default.
ON_ANY_DEVICE = ("README", "fp8", "linear", "loss", "moe", "ops")
OPTIONAL = ("jax",)


def runs():
    for page in PAGES:
        kinds = {block.kind for block in manual.examples(page)}
        if "python" in kinds and page not in RUN_APART:
            yield page, "cpu"
        if "python gpu" in kinds or page in ON_ANY_DEVICE:
            yield pytest.param(page, "cuda", marks=pytest.mark.cuda)


def assumed(page, namespace, device):
    """What the page tells its readers to bring."""
    if page in ("README", "fp8", "patching", "training-tools"):
        namespace["model"] = models.small(device=device)
    if page == "fine-tuning":
        if models.TRANSFORMERS_4:
            pytest.skip("its experts are not stacked")
        namespace.update(model=models.tiny_moe("qwen3_moe"), device=device, input_ids=models.tokens(device))
    if page == "training-tools":
        settings = trainers.arguments("output", device, max_steps=1)
        rows = [{"input_ids": ids, "labels": ids} for ids in models.tokens(shape=(4, 12)).tolist()]
        namespace.update(training_args=transformers.TrainingArguments(**settings), dataset=rows)


@pytest.mark.parametrize(("page", "device"), list(runs()))
def test_examples(page, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))  # Inductor is slow.
    namespace, missing = {"__name__": "__main__"}, set()
    default = torch.device(device) if device == "cuda" and page in ON_ANY_DEVICE else contextlib.nullcontext()
    with trainers.isolated(), default:
        for block in manual.examples(page):
            if absent := manual.missing_packages(block, OPTIONAL):
                missing.update(absent)
            elif block.kind == "python" or device == "cuda":
                assumed(page, namespace, device)
                manual.run(page, block, namespace)
    if missing:
        pytest.skip(f"the page's other examples passed, but some need {', '.join(missing)}")


@pytest.mark.parametrize("page", PAGES)
def test_no_example_hides_behind_another_label(page):
    assert {block.kind for block in manual.blocks(page)} <= {"python", "python gpu", "text", "sh", ""}


def test_the_manual_stays_short():
    """With the prose of the generated page of models, that is under 11,000 words."""
    assert sum(len(path.read_text().split()) for page, path in PAGES.items() if page != "models") <= 10_500
