"""The command line of `fusedops compare`."""

import argparse
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fusedops.cli.results import FP8_TOLERANCE, TOLERANCE

RECIPES = {"delayed": "DelayedScaling", "current": "Float8CurrentScaling", "mxfp8": "MXFP8BlockScaling"}
LORA_RANK = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"Exit status: 0 if the two losses are within {TOLERANCE:.0%} of each other at every step "
        f"({FP8_TOLERANCE:.0%} with --fp8, and more if dropout's draws alone move them further) and the first step's "
        "gradients differ by no more than rounding explains, 1 if not, 2 for bad input or too little memory, 141 if "
        "the output's pipe was closed. Peers do not affect it."
    )
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="the hub name or folder of a causal language model, a vision-language model (which trains on text alone) "
        "or a PEFT adapter; a folder with only a config starts from random weights (default: a small Llama)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the settings and results to FILE")
    _add_data(parser)
    _add_training(parser)
    _add_adapters(parser)
    add = parser.add_argument_group(
        "peers", "Each trains the stock model once more, after the comparison."
    ).add_argument
    add("--compile", action="store_true", help="under torch.compile; compiling is timed apart")
    add("--liger", action="store_true", help="with Liger-Kernel, which needs a GPU and the liger-kernel package")


def _add_data(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("data")
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "--text",
        type=Path,
        metavar="FILE",
        help="UTF-8 text to train on; a .jsonl or .json file is read as --data (default: Python's language reference)",
    )
    add(
        "--data",
        type=Path,
        metavar="FILE",
        help='UTF-8 JSON Lines, or a JSON array, of records with "messages" or "conversations" (for the tokenizer\'s '
        'chat template), "prompt" and "completion" (only the completion is learned), or "text"',
    )
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "--padded",
        action="store_true",
        help="a record or paragraph in each row, padded to the batch's longest; speed counts only the real tokens "
        "(the default for --data)",
    )
    add("--packed", action="store_true", help="fill each row with records or paragraphs, whose position_ids restart")
    add = group.add_argument
    add("--batch-size", type=_at_least(1), help="rows a step (default: 4 on a GPU, 2 on a CPU)")
    add("--seq-len", type=_at_least(2), help="tokens a row; longer records are cut (default: 512 on a GPU, else 128)")


def _add_training(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("training").add_argument
    add("--steps", type=_at_least(2), help="steps of each run (default: 50 on a GPU, 20 on a CPU)")
    add(
        "--lr",
        type=_below(math.inf),
        help="peak learning rate (default: 2e-5; 2e-4 for adapters; 0.1 / hidden size from random weights)",
    )
    add("--device", help="cpu, cuda or cuda:N (default: cuda if there is a GPU)")
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="float16 is autocast over float32 weights, with loss scaling (default: bfloat16 on a GPU, else float32)",
    )
    add("--fp8", choices=RECIPES, metavar="RECIPE", help=f"run the patched model in FP8: {', '.join(RECIPES)}")
    add("--gradient-checkpointing", "--checkpointing", action="store_true", help="recompute each layer in backward")
    add("--seed", type=_at_least(0), default=0, help="for random weights, batches and dropout (default: 0)")


def _add_adapters(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("adapters", "Any of these trains LoRA, and needs the peft package.").add_argument
    add(
        "--lora",
        "--lora-rank",
        nargs="?",
        const=LORA_RANK,
        type=_rank,
        metavar="RANK",
        help=f"train new adapters and freeze the rest (default rank: {LORA_RANK})",
    )
    add("--lora-alpha", type=_at_least(1), metavar="ALPHA", help="(default: twice the rank)")
    add("--lora-dropout", type=_below(1), metavar="RATE", help="(default: 0)")
    add("--lora-targets", metavar="NAMES", help="such as q_proj,v_proj (default: all-linear, which spares the head)")
    add(
        "--4bit",
        "--load-in-4bit",
        dest="four_bit",
        action="store_true",
        help="QLoRA: frozen NF4 weights with double quantisation; needs the bitsandbytes package",
    )


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not least <= int(text) < 2**63:
            raise argparse.ArgumentTypeError(f"must be at least {least} and fit 64 bits, not {text}")
        return int(text)

    return integer


def _rank(text: str) -> int:
    try:
        return _at_least(1)(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text} is not a rank; a model or adapter goes before --lora") from None


def _below(limit: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        with suppress(ValueError):
            if 0 <= float(text) < limit:
                return float(text)
        bound = f" and below {limit}" if limit < math.inf else ""
        raise argparse.ArgumentTypeError(f"must be a number, 0 or more{bound}, not {text}")

    return number
