"""The `fusedops` command.

For `compare`, workload.py makes the model and batches, training.py and gradients.py measure, and results.py judges.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from fusedops import __version__
from fusedops.cli import compare, info, options, run


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fusedops", description="Fused GPU ops for training language models.")
    parser.add_argument("--version", action="version", version=f"fusedops {__version__}")
    # DeepSpeed's launcher puts this first, and means it for the script.
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    summary = "run a training script with every trainer that it builds patched, and print the report"
    run_parser = commands.add_parser("run", help=summary, description=summary, allow_abbrev=False)
    run.add_arguments(run_parser)
    run_parser.set_defaults(run=run.run)

    summary = "train a model stock and patched from the same start, and compare loss, speed and memory"
    compare_parser = commands.add_parser("compare", help=summary, description=summary)
    options.add_arguments(compare_parser)
    compare_parser.set_defaults(run=compare.run)

    summary = "print what a bug report needs: the build, the libraries and the GPUs"
    commands.add_parser("info", help=summary, description=summary).set_defaults(run=info.run)

    try:
        try:
            args = parser.parse_args(argv)
            if args.run is not run.run:
                return args.run(args)
        finally:
            print(end="", flush=True)
    except BrokenPipeError:
        with suppress(BrokenPipeError):
            print("fusedops: stopped, as the output's pipe was closed", file=sys.stderr, flush=True)
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except BrokenPipeError:  # Python would try again at exit, and complain.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 141  # as a shell reports SIGPIPE
    return run.run(args)  # Its errors are the script's, a broken pipe too.
