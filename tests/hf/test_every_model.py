"""Every causal-LM type of the installed transformers, and some vision-language models, patched against stock."""

import json
import os

import pytest
import transformers

from . import model_table
from .models import TRANSFORMERS_4
from .sweep import CLASS_NAMES, WITH_IMAGES, Outcome, examine

LEAST_FUSED = {"loss": 110, "rope": 75, "norm": 75, "mlp": 60, "moe": 35}
TABLE_VERSION, TABLE = model_table.read()
SAME_VERSION = transformers.__version__ == TABLE_VERSION
OUTDATED = "docs/models.md is out of date: run `python -m tests.hf.model_table`"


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
    if name.endswith(WITH_IMAGES):
        assert outcome.marks["loss"] == "yes", outcome
        assert {outcome.marks["rope"], outcome.marks["norm"]} <= {"yes", "part"}, outcome


def test_enough_types_are_fused(outcome_of, device):
    # Backwards, since another worker may still be going forwards.
    outcomes = {name: outcome_of(name, device) for name in reversed(CLASS_NAMES)}
    untested = {name: outcome.untested for name, outcome in outcomes.items() if outcome.untested}
    assert len(untested) <= 0.05 * len(outcomes), untested
    if TRANSFORMERS_4:  # It has fewer types, and no experts interface.
        return
    totals = model_table.totals(outcomes)
    assert all(totals[kind] >= least for kind, least in LEAST_FUSED.items()), totals
    # Another version writes some models otherwise, but not many.
    for kind in LEAST_FUSED:
        promised = [name for name in outcomes if TABLE.get(name, {}).get(kind) == "yes"]
        broken = [name for name in promised if outcomes[name].marks.get(kind) != "yes"]
        assert len(broken) <= 0.1 * len(promised), f"{OUTDATED}\n{kind}: {broken}"
