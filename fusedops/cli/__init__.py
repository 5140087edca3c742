"""The `fusedops` command."""

import argparse
from collections.abc import Sequence

from fusedops import __version__
from fusedops.cli import compare, info


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fusedops", description="Fused GPU ops for training language models.")
    parser.add_argument("--version", action="version", version=f"fusedops {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    summary = "train a model stock and patched from the same start, and compare loss, speed and memory"
    compare_parser = commands.add_parser("compare", help=summary, description=summary)
    compare.add_arguments(compare_parser)
    compare_parser.set_defaults(run=compare.run)

    summary = "print the build, the GPUs and the kernels that they would get"
    commands.add_parser("info", help=summary, description=summary).set_defaults(run=info.run)

    args = parser.parse_args(argv)
    return args.run(args)
