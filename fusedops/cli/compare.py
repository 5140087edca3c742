"""`fusedops compare`: train a model stock and patched from the same start, and set the two runs side by side.

This file imports without torch, so that the other commands and `--help` work with NumPy alone.
"""

import argparse
import dataclasses
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from fusedops.cli import files
from fusedops.cli.options import RECIPES
from fusedops.cli.results import Comparison, InputError

if TYPE_CHECKING:
    from fusedops.cli.workload import Job


def run(args: argparse.Namespace) -> int:
    try:
        return 0 if _compare(args).agrees else 1
    except InputError as error:
        print(f"fusedops compare: {error}", file=sys.stderr)
        return 2


def _compare(args: argparse.Namespace) -> Comparison:
    if missing := [name for name in ("torch", "transformers", "tqdm") if importlib.util.find_spec(name) is None]:
        raise InputError(f"this needs {', '.join(missing)}: pip install 'fusedops[compare]'")
    from fusedops.cli import peers, sources, workload

    device = workload.device_named(args.device)
    source = sources.find(args.model)
    if args.json:
        files.check_output(args.json, args.data or args.text, source.folders())
    with _within_memory(device.type):
        job = workload.prepare(args, source, device)
        comparison = _train_twice(job)
        names = [name for name in peers.PEERS if getattr(args, name)]
        try:
            print(comparison, flush=True)
            if names and args.json and (args.json.is_file() or not args.json.exists()):
                files.write_json(args.json, _record(comparison))  # A peer may take the whole process down.
            for name in names:
                comparison.peers[name] = peers.train(name, job)
            if names:
                print("\n" + comparison.beside_peers(), flush=True)
        finally:  # Neither output is lost to a fault in the other.
            if args.json:
                files.write_json(args.json, _record(comparison))
    return comparison


@contextmanager
def _within_memory(device_type: str) -> Iterator[None]:
    from fusedops.cli import memory

    try:
        with memory.within_what_is_free() if device_type == "cpu" else nullcontext():
            yield
    except (MemoryError, OSError, RuntimeError) as error:
        if not memory.ran_out(error):
            raise
        raise InputError("out of memory: try a smaller --batch-size, --seq-len or model") from None


def _train_twice(job: "Job") -> Comparison:
    import fusedops
    from fusedops.cli import dropout, errors, gradients, training

    recipe = _recipe(job)
    setup, model = job.setup, job.model
    print(setup, flush=True)
    with errors.attempt("train the stock model"):
        stock = training.train("stock", job)

    # Passes of their own, under a patch of their own, so that they count in no time, peak or report.
    with gradients.baseline(job) as baseline:
        fusedops.hf.patch(model, fp8=recipe)
        gaps = baseline.gaps()
        fusedops.hf.unpatch(model)
    del baseline

    job.reset()
    report = fusedops.hf.patch(model, fp8=recipe)
    comparison = Comparison(setup, report, stock, training.train("patched", job), gaps)
    fusedops.hf.unpatch(model)
    if max(comparison.gaps) > setup.tolerance and dropout.rates(model):
        job.reset()
        comparison.redrawn = training.train("redrawn", job, seed=setup.seed + 1)
    return comparison


def _recipe(job: "Job") -> Any:
    """FP8's, or None. Where 4 bits leave it no layer, the job drops it: its wide tolerances would only hide faults."""
    import fusedops

    recipe = getattr(fusedops.fp8, RECIPES[job.setup.fp8])() if job.setup.fp8 else None
    if recipe is not None and job.setup.four_bit:
        report = fusedops.hf.patch(job.model, fp8=recipe)
        fusedops.hf.unpatch(job.model)
        if not report.counts["fp8"]:
            print("fusedops compare: going on without --fp8, as 4-bit layers cannot run in FP8", file=sys.stderr)
            recipe, job.setup = None, dataclasses.replace(job.setup, fp8=None)
    return recipe


def _record(comparison: Comparison) -> dict[str, Any]:
    report = comparison.report
    return {
        **dataclasses.asdict(comparison.setup),
        "counts": report.counts,
        "left": [block._asdict() for block in report.left],
        "kept": [block._asdict() for block in report.kept],
        "heavy": [block._asdict() for block in report.heavy],
        "calls": {kind: {"fused": calls.fused, "fell_back": calls.fell_back} for kind, calls in report.calls.items()},
        "joined": dict(report.joins.joined),
        "logits_built": report.logits_built,
        "stock": dataclasses.asdict(comparison.stock),
        "patched": dataclasses.asdict(comparison.patched),
        "peers": {
            name: {"error": peer} if isinstance(peer, str) else dataclasses.asdict(peer)
            for name, peer in comparison.peers.items()
        },
        "largest_gap": max(comparison.gaps),
        "tolerance": comparison.tolerance,
        "gradients": [each._asdict() for each in comparison.worst_gradients],
        "agrees": comparison.agrees,
    }
