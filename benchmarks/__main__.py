"""Time whole training steps and single ops, beside the peers and the ceilings of this machine.

An op's figure is forward plus backward in bf16; its case's name says where it has another dtype, or is forward only
("decode"). A step's memory includes the parameters and the optimizer. Without a GPU everything runs at small sizes,
and no target is judged.

Liger's experts tune themselves for minutes at each new shape. The "experts" cases leave them out unless --contenders
names liger, and steps run them untuned unless LIGER_FUSED_MOE_AUTOTUNE=1 is in the environment.
"""

import argparse
import os
import sys
import time
from pathlib import Path
from unittest import mock

import torch

from benchmarks import profile, report, runner, timing
from benchmarks.building import LIGER_TUNING
from benchmarks.cases import CASES
from benchmarks.steps import schedule
from benchmarks.steps.jobs import JOBS
from benchmarks.targets import OURS, PEERS


def select(filters):
    """The jobs and the ops' cases. A job's name selects that job alone, and other text whatever contains it."""
    names = {job.name for job in JOBS}
    texts = [text for text in filters if text not in names] if filters else [""]
    jobs = [job for job in JOBS if job.name in (filters or ()) or any(text in job.case for text in texts)]
    return jobs, [case for case in CASES if any(text in case.name for text in texts)]


def _parse(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "-k",
        dest="filters",
        metavar="FILTER",
        nargs="+",
        action="extend",
        help=f"text in a case's name, 'step' for all the jobs, or a job: {', '.join(job.name for job in JOBS)}",
    )
    add("--contenders", nargs="+", choices=runner.CONTENDERS, help="default: all that apply and are installed")
    add("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--json", type=Path, metavar="FILE", help="also write the figures here; the file's other cases stay")
    add("--profile", action="store_true", help="also print GPU time by kernel; later host-bound ops may run slower")
    add("--rounds", type=int, help="ops: timed batches for each contender; default: set by the case")
    add("--seconds", type=float, default=1.2, help="steps: how long each contender is timed; default: %(default)s")
    add("--limit", type=float, default=600, help="steps: seconds until a contender is given up; default: %(default)s")
    add("--every-peer", action="store_true", help="steps: also the peers that start slowly and have not won that job")
    add("--baseline", type=Path, metavar="CHECKOUT", help="steps: also time the package that is built in this folder")
    add("--logs", type=Path, metavar="FOLDER", help="steps: keep each contender's output here")
    args = parser.parse_args(argv)

    args.jobs, args.cases = select(args.filters)
    if not args.jobs and not args.cases:
        names = [job.case for job in JOBS] + [case.name for case in CASES]
        parser.error(f"no case matches; there are: {', '.join(names)}")
    if args.rounds is not None and args.rounds < 2:
        parser.error("--rounds must be at least 2")
    if args.profile and args.device != "cuda":
        parser.error("--profile needs a GPU")
    if args.baseline and not (args.baseline / "fusedops").is_dir():
        parser.error(f"there is no fusedops folder in {args.baseline}")
    if args.json:
        try:
            report.store(args.json, [])  # Before minutes of measuring.
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"cannot add figures to {args.json}: {error!r}")
    return args


def _steps(args):
    lineups = []
    for job in args.jobs:
        names = [name for name in job.contenders(args.every_peer) if not args.contenders or name in args.contenders]
        if args.baseline:
            names.insert(1, "baseline")
        if names:
            lineups.append((job if args.device == "cuda" else job.small(), names))
    if args.logs:
        args.logs.mkdir(parents=True, exist_ok=True)
    baseline = args.baseline and args.baseline.resolve()
    settings = schedule.Settings(args.device, args.limit, args.seconds, baseline, args.logs, args.profile)
    began = time.monotonic()
    with mock.patch.dict(os.environ, {LIGER_TUNING: os.environ.get(LIGER_TUNING, "0")}):
        for job, result in schedule.run(lineups, settings):
            entry = report.record(job, result, judged=args.device == "cuda")
            entry["other_losses"] = result.other_losses(job.loss_tolerance)
            print(f"[{time.monotonic() - began:.0f} s] {report.step_rows(entry)}", flush=True)
            yield entry


def _ops(args):
    contenders = args.contenders or [name for name in runner.CONTENDERS if runner.is_available(name, args.device)]
    ceilings = timing.measure_ceilings(args.device)
    print(report.header(ceilings, contenders), flush=True)
    for case in args.cases:
        if args.device == "cuda":
            timing.release_memory()
        profiles = {}
        names = [name for name in contenders if args.contenders or name not in case.op.only_if_named]
        result = runner.run_case(case, names, args.device, ceilings, args.rounds, profiles if args.profile else None)
        entry = report.record(case, result, judged=args.device == "cuda")
        print(report.row(entry, contenders), flush=True)
        for name, spans in profiles.items():
            print(f"    {name}: {profile.table(spans)}", flush=True)
        yield entry | {"ceilings": ceilings}


def main(argv=None):
    """Returns 1 if fusedops itself failed a case. A missed target or a failed peer is only reported."""
    args = _parse(argv)
    machine = report.describe_machine(args.device)
    print(f"{machine['device']}, {Path(sys.modules[OURS].__file__).parent}", flush=True)
    failed = False
    for family in [_steps] * bool(args.jobs) + [_ops] * bool(args.cases):
        for entry in family(args):
            failed |= any(name not in PEERS for name in entry["errors"]) or OURS in entry.get("other_losses", ())
            if args.json:  # After every case, so that a run that is cut short leaves its figures.
                report.store(args.json, [entry | machine])
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
