"""`fusedops compare`: train a model stock and patched from the same start, and set the two runs side by side.

This file imports without torch, so that the other commands and `--help` work with NumPy alone.
"""

import argparse
import dataclasses
import importlib.util
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .results import FP8_TOLERANCE, TOLERANCE, Comparison, InputError

_RECIPES = {"delayed": "DelayedScaling", "current": "Float8CurrentScaling", "mxfp8": "MXFP8BlockScaling"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"Exit status: 0 if the two losses are within {TOLERANCE:.0%} of each other at every step "
        f"({FP8_TOLERANCE:.0%} with --fp8), 1 if not, 2 for bad input."
    )
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a hub name or a folder; one with only a config.json starts from random weights (default: a small Llama)",
    )
    add("--text", type=Path, metavar="FILE", help="UTF-8 text to train on (default: Python's language reference)")
    add("--steps", type=_at_least(2), help="steps of each run (default: 50 on a GPU, 20 on a CPU)")
    add("--batch-size", type=_at_least(1), help="sequences a step (default: 4 on a GPU, 2 on a CPU)")
    add("--seq-len", type=_at_least(2), help="tokens a sequence (default: 512 on a GPU, 128 on a CPU)")
    add("--lr", type=_rate, help="peak learning rate (default: 2e-5, or 0.1 / hidden size from random weights)")
    add("--device", help="cpu, cuda or cuda:N (default: cuda if there is a GPU)")
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="float16 is autocast over float32 weights, with loss scaling (default: bfloat16 on a GPU, else float32)",
    )
    add("--fp8", choices=_RECIPES, metavar="RECIPE", help=f"run the patched model in FP8: {', '.join(_RECIPES)}")
    add("--seed", type=_at_least(0), default=0, help="for random weights, batches and dropout (default: 0)")
    add("--json", type=Path, metavar="FILE", help="also write the settings and results to FILE")


def run(args: argparse.Namespace) -> int:
    try:
        _check_environment(args)
        comparison = _compare(args, _read_text(args.text))
        print(comparison)
        if args.json:
            _write_json(args.json, comparison)
    except InputError as error:
        print(f"fusedops compare: {error}", file=sys.stderr)
        return 2
    return 0 if comparison.agrees else 1


def _compare(args: argparse.Namespace, text: str) -> Comparison:
    import torch

    import fusedops.fp8
    import fusedops.hf

    from . import training, workload

    try:
        setup, model, batches = workload.prepare(args, text)
        print(setup, flush=True)
        # Kept on the host, where it does not count towards either run's GPU memory.
        start = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
        stock = training.train("stock", model, batches, setup)
        model.load_state_dict(start)
        report = fusedops.hf.patch(model, fp8=getattr(fusedops.fp8, _RECIPES[args.fp8])() if args.fp8 else None)
        patched = training.train("patched", model, batches, setup)
    except torch.OutOfMemoryError:
        raise InputError("out of memory: try a smaller --batch-size or --seq-len") from None
    return Comparison(setup, report, stock, patched)


def _check_environment(args: argparse.Namespace) -> None:
    """Whatever can be refused before the slow imports, and before minutes of training."""
    if missing := [name for name in ("torch", "transformers", "tqdm") if importlib.util.find_spec(name) is None]:
        raise InputError(f"this needs {', '.join(missing)}: pip install 'fusedops[compare]'")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        raise InputError(f"cannot write {args.json}: it must be a file in a folder that exists")


def _read_text(path: Path | None) -> str:
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    try:
        return path.read_text(encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None


def _write_json(path: Path, comparison: Comparison) -> None:
    report = comparison.report
    record = {
        **dataclasses.asdict(comparison.setup),
        "counts": report.counts,
        "left": [block._asdict() for block in report.left],
        "kept": [block._asdict() for block in report.kept],
        "calls": {kind: {"fused": calls.fused, "fell_back": calls.fell_back} for kind, calls in report.calls.items()},
        "logits_built": report.logits_built,
        "stock": dataclasses.asdict(comparison.stock),
        "patched": dataclasses.asdict(comparison.patched),
        "largest_gap": max(comparison.gaps),
        "tolerance": comparison.setup.tolerance,
        "agrees": comparison.agrees,
    }
    try:
        path.write_text(json.dumps(_finite(record), indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, which a run that diverged has."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not least <= int(text) < 2**63:
            raise argparse.ArgumentTypeError(f"must be at least {least} and fit 64 bits, not {text}")
        return int(text)

    return integer


def _rate(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number, 0 or more, not {text}")
