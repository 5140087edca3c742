"""Every causal-LM type of the installed transformers, and some vision-language models, patched against stock."""

import json
import os

import pytest
import torch
import transformers
from packaging.version import Version

import fusedops

from . import model_table
from .models import TRANSFORMERS_4
from .sweep import CLASS_NAMES, WITH_IMAGES, Outcome, examine

LEAST_FUSED = {"loss": 110, "rope": 75, "norm": 75, "mlp": 60, "moe": 35}
TABLE_VERSION, TABLE = model_table.read()
SAME_VERSION = transformers.__version__ == TABLE_VERSION
OUTDATED = "docs/models.md is out of date: run `python -m tests.hf.model_table`"
RANK = {"": 0, "no": 0, "part": 1, "yes": 2}

# Types that older releases of transformers write otherwise, so that less is fused than the table says.
LESS_IN_4 = {
    "mlp": "aria_text",
    "moe": "aria_text deepseek_v2 deepseek_v3 dots1 ernie4_5_moe glm4_moe gpt_oss granitemoe granitemoehybrid "
    "granitemoeshared hunyuan_v1_moe jamba longcat_flash phimoe qwen2_moe qwen3_next qwen3_vl_moe+images",
    "norm": "falcon_mamba gemma3n_text",
    "rope": "phimoe qwen2_5_vl+images qwen2_vl+images",
}
LESS_IN_EARLIER_5 = {"moe": "aria_text longcat_flash"}  # in 5.17
LESS = (
    LESS_IN_4
    if TRANSFORMERS_4
    else LESS_IN_EARLIER_5
    if Version(transformers.__version__) < Version(TABLE_VERSION)
    else {}
)


@pytest.fixture(scope="session")
def outcome_of(tmp_path_factory):
    """Kept in files, so that the totals need not repeat what another worker has done."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder

    def outcome(name, device):
        path = folder / f"{name} on {device}.json"
        if not path.exists():
            partial = path.with_suffix(f".{os.getpid()}")
            partial.write_text(json.dumps(examine(name, device)))
            partial.replace(path)
        return Outcome(*json.loads(path.read_text()))

    return outcome


@pytest.mark.parametrize("name", CLASS_NAMES)
def test_loss_and_gradients_match_stock(name, outcome_of, device):
    outcome = outcome_of(name, device)
    assert not outcome.differences
    if SAME_VERSION and device == "cpu":
        assert outcome.marks == TABLE.get(name), f"{OUTDATED}\n{outcome}"
    if outcome.untested:
        pytest.skip(f"the stock model took no step: {outcome.untested}")
    if device == "cpu":  # A GPU leaves some small blocks alone.
        for kind, promised in TABLE.get(name, {}).items():
            # Types move to transformers' interface from release to release.
            if kind in ("attention", "delta_rule") and not SAME_VERSION:
                continue
            if name.replace(WITH_IMAGES, "+images") not in LESS.get(kind, "").split():
                assert RANK[outcome.marks[kind]] >= RANK[promised], f"{kind} was `{promised}`; {OUTDATED}\n{outcome}"
    if name.endswith(WITH_IMAGES):
        assert outcome.marks["loss"] == "yes", outcome
        assert {outcome.marks["rope"], outcome.marks["norm"]} <= {"yes", "part"}, outcome


@pytest.mark.parametrize("name", ["phi3", "mixtral", "phimoe"])
def test_the_sweep_sees_a_fault_that_only_bf16_has(name, monkeypatch):
    patch = fusedops.patch

    def faulty_patch(model, **options):
        for layer in model.model.layers:
            layer.self_attn.o_proj.register_forward_hook(lambda _, args, y: y * (y.dtype != torch.bfloat16))
        return patch(model, **options)

    monkeypatch.setattr(fusedops, "patch", faulty_patch)
    differences = examine(name).differences
    assert any("o_proj" in each for each in differences)
    assert all("in bf16" in each for each in differences)


def test_enough_types_are_fused(outcome_of, device):
    # Backwards, since another worker may still be going forwards.
    outcomes = {name: outcome_of(name, device) for name in reversed(CLASS_NAMES)}
    untested = {name: outcome.untested for name, outcome in outcomes.items() if outcome.untested}
    assert len(untested) <= 0.05 * len(outcomes), untested
    if TRANSFORMERS_4:  # It has fewer types, and no experts interface.
        return
    totals = model_table.totals(outcomes)
    assert all(totals[kind] >= least for kind, least in LEAST_FUSED.items()), totals
    # A GPU fuses only the bf16 step's attention.
    assert model_table.totals(outcomes, "yes" if device == "cpu" else "part")["attention"] >= 100
    # Another version writes some models otherwise, but not many.
    for kind in LEAST_FUSED:
        promised = [name for name in outcomes if TABLE.get(name, {}).get(kind) == "yes"]
        broken = [name for name in promised if outcomes[name].marks.get(kind) != "yes"]
        assert len(broken) <= 0.1 * len(promised), f"{OUTDATED}\n{kind}: {broken}"
