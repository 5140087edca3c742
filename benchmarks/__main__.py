"""Time forward plus backward in bf16, beside the peers and the ceilings of this machine.

A case's name says where it has another dtype, or is forward only ("decode"). A "step" is a model's whole training
step, and its memory includes the parameters and the optimizer. Without a GPU the cases run at small sizes, and no
target is judged.

Liger's experts tune themselves for minutes at each new shape. Unless --contenders names liger, the "experts" cases
leave them out and the MoE step runs them untuned. LIGER_FUSED_MOE_AUTOTUNE=0 in the environment always pins them to
one untuned configuration.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import torch

from benchmarks import profile, report, runner, timing
from benchmarks.building import LIGER_TUNING
from benchmarks.cases import CASES
from benchmarks.targets import PEERS


def _parse(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "-k",
        dest="filters",
        metavar="FILTER",
        nargs="+",
        action="extend",
        help="only cases with one of these in the name",
    )
    parser.add_argument("--contenders", nargs="+", choices=runner.CONTENDERS, help="default: all that are installed")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, help="timed batches for each contender; default: set by the case")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    parser.add_argument(
        "--profile",
        action="store_true",
        help="also print each contender's GPU time by kernel; later host-bound cases may then run slower",
    )
    parser.add_argument(
        "--warm",
        action="store_true",
        help="time nothing, and only fill Inductor's and Triton's disk caches; processes can do so side by side",
    )
    args = parser.parse_args(argv)

    args.cases = [case for case in CASES if not args.filters or any(text in case.name for text in args.filters)]
    if not args.cases:
        parser.error(f"no case matches; there are: {', '.join(case.name for case in CASES)}")
    if args.rounds is not None and args.rounds < 2:
        parser.error("--rounds must be at least 2")
    if args.profile and args.device != "cuda":
        parser.error("--profile needs a GPU")
    if args.warm and (args.json or args.profile or args.rounds):
        parser.error("--warm times nothing, so it cannot go with --json, --profile or --rounds")
    args.named = args.contenders is not None
    args.contenders = args.contenders or [name for name in runner.CONTENDERS if runner.is_available(name, args.device)]
    return args


def _contenders(case, args):
    return [name for name in args.contenders if args.named or name not in case.op.only_if_named]


def main(argv=None):
    """Returns 1 if fusedops itself failed a case. A missed target or a failed peer is only reported."""
    args = _parse(argv)
    if "liger" in args.contenders and not args.named:
        os.environ.setdefault(LIGER_TUNING, "0")
    if args.warm:
        for case in args.cases:
            print(report.warmed(runner.warm_case(case, _contenders(case, args), args.device)), flush=True)
        return 0

    machine = report.describe_machine(args.device)
    ceilings = timing.measure_ceilings(args.device)
    print(report.header(machine, ceilings, args.contenders), flush=True)

    entries = []
    for case in args.cases:
        if args.device == "cuda":
            timing.release_memory()
        profiles = {}
        contenders = _contenders(case, args)
        result = runner.run_case(
            case, contenders, args.device, ceilings, args.rounds, profiles if args.profile else None
        )
        entries.append(report.record(case, result, judged=args.device == "cuda"))
        print(report.row(entries[-1], args.contenders), flush=True)
        for name, spans in profiles.items():
            print(f"    {name}: {profile.table(spans)}", flush=True)
        if args.json:  # After every case, so that a run that is cut short leaves its figures.
            args.json.write_text(json.dumps({**machine, "ceilings": ceilings, "cases": entries}, indent=2) + "\n")
    return int(any(name not in PEERS for entry in entries for name in entry["errors"]))


if __name__ == "__main__":
    sys.exit(main())
