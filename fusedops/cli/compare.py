"""`fusedops compare`: train a model stock and patched from the same start, and set the two runs side by side.

This file imports without torch, so that the other commands and `--help` work with NumPy alone.
"""

import argparse
import dataclasses
import importlib.util
import math
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from fusedops.cli import files
from fusedops.cli.results import FP8_TOLERANCE, TOLERANCE, Comparison, InputError, Setup

_RECIPES = {"delayed": "DelayedScaling", "current": "Float8CurrentScaling", "mxfp8": "MXFP8BlockScaling"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"Exit status: 0 if the two losses are within {TOLERANCE:.0%} of each other at every step "
        f"({FP8_TOLERANCE:.0%} with --fp8) and the first step's gradients differ by no more than rounding explains, "
        "1 if not, 2 for bad input or too little memory, 141 if the output's pipe was closed."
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
        comparison = _compare(args)
        try:
            print(comparison, flush=True)
        finally:  # Neither output is lost to a fault in the other.
            if args.json:
                files.write_json(args.json, _record(comparison))
    except InputError as error:
        print(f"fusedops compare: {error}", file=sys.stderr)
        return 2
    return 0 if comparison.agrees else 1


def _compare(args: argparse.Namespace) -> Comparison:
    if missing := [name for name in ("torch", "transformers", "tqdm") if importlib.util.find_spec(name) is None]:
        raise InputError(f"this needs {', '.join(missing)}: pip install 'fusedops[compare]'")
    from fusedops.cli import memory, workload

    if args.json:
        files.check_output(args.json, args.text, workload.folder_of(args.model))
    device = workload.device_named(args.device)
    try:
        with memory.within_what_is_free() if device.type == "cpu" else nullcontext():
            return _train_twice(*workload.prepare(args, device, files.read_text(args.text)))
    except (MemoryError, OSError, RuntimeError) as error:
        if not memory.ran_out(error):
            raise
        raise InputError("out of memory: try a smaller --batch-size, --seq-len or model") from None


def _train_twice(setup: Setup, model: Any, batches: Any) -> Comparison:
    import fusedops
    from fusedops.cli import gradients, training, workload

    print(setup, flush=True)
    recipe = getattr(fusedops.fp8, _RECIPES[setup.fp8])() if setup.fp8 else None
    # Kept on the host, where it does not count towards either run's GPU memory.
    start = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
    with workload.attempt("train the stock model"):
        stock = training.train("stock", model, batches, setup)

    # Passes of their own, under a patch of their own, so that they count in no time, peak or report.
    baseline = gradients.Baseline(model, start, batches[0], setup)
    fusedops.hf.patch(model, fp8=recipe)
    gaps = baseline.gaps()
    fusedops.hf.unpatch(model)
    del baseline

    model.load_state_dict(start)
    report = fusedops.hf.patch(model, fp8=recipe)
    return Comparison(setup, report, stock, training.train("patched", model, batches, setup), gaps)


def _record(comparison: Comparison) -> dict[str, Any]:
    report = comparison.report
    return {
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
        "gradients": [each._asdict() for each in comparison.worst_gradients],
        "agrees": comparison.agrees,
    }


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not least <= int(text) < 2**63:
            raise argparse.ArgumentTypeError(f"must be at least {least} and fit 64 bits, not {text}")
        return int(text)

    return integer


def _rate(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number, 0 or more, not {text}")
