"""Writes docs/models.md from the sweep (`python -m tests.hf.model_table`), and reads it back."""

import re
from pathlib import Path

import transformers

from .sweep import CLASS_NAMES, KINDS, WITH_IMAGES, examine

PATH = Path(__file__).parents[2] / "docs" / "models.md"

_TITLES = ("Loss", "RoPE", "Norms", "MLPs", "Experts", "Attention", "Mixers")
_INTRODUCTION = """\
# Supported models

[`patch`](patching.md) has no list of models. This is what it did to a tiny model of each causal-LM type in
transformers {version}, on the CPU. `python -m tests.hf.model_table` writes the page, and
`tests/hf/test_every_model.py` checks it.

Each model took a training step in fp32, where its loss and every gradient matched the stock model's to 1 part in 10^4,
and one in bf16, where they matched to within rounding. The marks come from the calls that the report counted in both.

| Mark | Means |
|---|---|
| yes | Every block of the kind, and every call, was fused. For the loss, no logits were built either |
| part | Some were; the last column says why the others were not |
| no | None was |
| (empty) | The model has no block that looks like one of the kind |

A tiny model has its type's default options, changed where that gives it one layer of each kind. For a checkpoint with
other options, read its own report, or run `fusedops compare`. Joins are described in
[Patching](patching.md#joins-within-a-layer). `python -m tests.hf.attention_sweep` repeats the step with padded and
packed batches.
"""


def totals(outcomes, mark="yes"):
    """How many causal-LM types have this mark, by kind."""
    marks = [outcome.marks for name, outcome in outcomes.items() if not name.endswith(WITH_IMAGES)]
    return {kind: sum(each.get(kind) == mark for each in marks) for kind in KINDS}


def render(outcomes):
    tested = {name: outcome for name, outcome in outcomes.items() if not outcome.untested}
    text = {name: outcome for name, outcome in tested.items() if not name.endswith(WITH_IMAGES)}
    counts = [(mark, *totals(text, mark).values()) for mark in ("yes", "part", "no")]
    untested = [(f"`{name}`", outcome.untested) for name, outcome in outcomes.items() if outcome.untested]
    sections = [
        _INTRODUCTION.format(version=transformers.__version__),
        _table((f"Of {len(text)} types", *_TITLES), counts),
        "## Causal language models\n",
        _models(text),
        "## Vision-language models\n",
        "With an image in each sequence. The marks cover the vision tower too.\n",
        _models({name: outcome for name, outcome in tested.items() if name not in text}),
        "## Not tested\n",
        _table(("Type", "Why its stock model took no step"), untested) if untested else "Every type was tested.\n",
    ]
    return "\n".join(sections)


def read():
    """The version of transformers, and each name's marks: none if it was not tested."""
    page = PATH.read_text()
    marks = {}
    for name, cells in re.findall(r"^\| `(.+?)` \|(.*)\|$", page, re.MULTILINE):
        cells = [cell.strip() for cell in cells.split("|")]
        marks[name] = dict(zip(KINDS, cells, strict=False)) if len(cells) > len(KINDS) else {}
    return re.search(r"transformers (\S+), on", page)[1], marks


def _models(outcomes):
    rows = [
        (f"`{name}`", *map(outcome.marks.get, KINDS), ", ".join(outcome.joins), "; ".join(outcome.reasons))
        for name, outcome in outcomes.items()
    ]
    return _table(("Type", *_TITLES, "Joins", "Not fused, because"), rows)


def _table(titles, rows):
    lines = ["| " + " | ".join(str(cell).replace("|", "/") for cell in row) + " |" for row in (titles, *rows)]
    return "\n".join([lines[0], "|---" * len(titles) + "|", *lines[1:], ""])


def main():
    transformers.logging.set_verbosity_error()
    outcomes = {name: examine(name) for name in CLASS_NAMES}
    if differing := {name: outcome.differences for name, outcome in outcomes.items() if outcome.differences}:
        raise SystemExit(f"these differ from their stock models: {differing}")
    PATH.write_text(render(outcomes))


if __name__ == "__main__":
    main()
