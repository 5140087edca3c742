"""Fine-tune a causal language model on your own text, with fusedops and transformers' Trainer.

    pip install '.[compare]' accelerate
    python examples/finetune.py --data book.txt --output my-model

The result is an ordinary transformers folder, which loads without fusedops.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    default_data_collator,
    set_seed,
)

import fusedops

MODEL = "HuggingFaceTB/SmolLM2-135M"
SAMPLE = Path(__file__).with_name("sample.jsonl")


def read_documents(path: Path) -> list[str]:
    """A .jsonl file has a document on each line, under "text". Any other file is one document."""
    content = path.read_text("utf-8-sig")
    if path.suffix != ".jsonl":
        return [content]
    documents = []
    for number, line in enumerate(content.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError:
            record = None
        if not isinstance(record, dict) or not isinstance(record.get("text"), str):
            raise ValueError(f'line {number} of {path} is not a JSON object with a string under "text"')
        documents.append(record["text"])
    return documents


def make_rows(documents: list[str], tokenizer: Any, length: int) -> list[dict[str, list[int]]]:
    """The documents end to end, cut into rows of `length` tokens. The last row's padding has no labels."""
    end = tokenizer.eos_token_id
    tokens = [token for text in documents if text.strip() for token in (*tokenizer(text).input_ids, end)]
    rows = []
    for start in range(0, len(tokens) - 1, length):  # A row of one token would have nothing to predict.
        row = tokens[start : start + length]
        padding = length - len(row)
        rows.append({"input_ids": row + [end] * padding, "labels": row + [-100] * padding})
    return rows


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default=MODEL, help="a hub name or a folder (default: %(default)s)")
    add("--data", type=Path, default=SAMPLE, help='UTF-8 text, or .jsonl with a "text" field (default: a small sample)')
    add("--output", type=Path, required=True, help="a new or empty folder for the trained model")
    add("--steps", type=int, default=10, help="default: %(default)s")
    add("--batch-size", type=int, default=2, help="default: %(default)s")
    add("--seq-len", type=int, default=128, help="default: %(default)s")
    add("--lr", type=float, default=1e-4, help="the peak learning rate (default: %(default)s)")
    add("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    return parser


def main(argv: list[str] | None = None) -> tuple[Trainer, "fusedops.hf.Report"]:
    parser = make_parser()
    args = parser.parse_args(argv)
    if min(args.steps, args.batch_size, args.seq_len - 1) < 1:
        parser.error("--steps and --batch-size must be at least 1, and --seq-len at least 2")
    try:
        if args.output.exists() and any(args.output.iterdir()):
            raise ValueError(f"{args.output} is not empty")
        documents = read_documents(args.data)
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        if not (rows := make_rows(documents, tokenizer, args.seq_len)):
            raise ValueError(f"{args.data} has no text")
    except (OSError, ValueError) as error:
        parser.error(str(error))

    # The weights stay in fp32, where small updates do not round away. On a GPU, autocast runs the GEMMs in bf16.
    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

    on_gpu = torch.cuda.is_available() and not args.cpu
    settings = TrainingArguments(
        output_dir=str(args.output),
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        learning_rate=args.lr,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        dataloader_pin_memory=on_gpu,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    trainer = Trainer(
        model, settings, train_dataset=rows, processing_class=tokenizer, data_collator=default_data_collator
    )
    report = fusedops.patch(trainer)  # The only line that differs from training without fusedops.
    trainer.train()
    trainer.save_model()
    print(report)
    return trainer, report


if __name__ == "__main__":
    main()
