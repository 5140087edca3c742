"""Fine-tune one model with each AdamW on the same batches of text, and compare their losses with fp32's.

Every run starts from the same bf16 values and multiplies in bf16, the fp32 one under autocast, so that the optimizer is
what differs. The loss is that of held-out batches, for which every run's weights are widened and run under autocast.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import fusedops

TOLERANCE = 0.002
RUNS = {
    "torch fp32": (torch.float32, partial(torch.optim.AdamW, fused=True)),
    "torch bf16": (torch.bfloat16, partial(torch.optim.AdamW, fused=True)),
    "fusedops bf16": (torch.bfloat16, fusedops.optim.AdamW),
    "fusedops bf16 8-bit": (torch.bfloat16, partial(fusedops.optim.AdamW, state_bits=8)),
}


def _parse(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convergence", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder; default: %(default)s")
    add("--text", type=Path, help="default: the language reference that comes with Python")
    for name, default in {"steps": 300, "batch": 2, "length": 128, "held-out": 16}.items():
        add(f"--{name}", type=int, default=default, help="default: %(default)s")
    add("--lr", type=float, default=1e-5, help="default: %(default)s")
    add("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    if min(args.steps, args.batch, args.length - 1, args.held_out) < 1:
        parser.error("--steps, --batch and --held-out must be at least 1, and --length at least 2")
    text = args.text.read_text("utf-8") if args.text else "\n".join(dict.fromkeys(topics.values()))
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    count, size = len(ids) // (args.batch * args.length), args.batch * args.length
    if count <= args.held_out:
        parser.error(f"the text makes {count} batches, but {args.held_out} are to be held out")
    rows = ids[: count * size].view(-1, args.length)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return args, rows.view(count, args.batch, args.length).to(args.device)


def _cast(model, dtype):
    for each in model.parameters():  # Buffers keep their dtype.
        each.data = each.data.to(dtype)


def _loss(model, ids):
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=model.dtype == torch.float32):
        return model(ids, labels=ids, use_cache=False).loss


@torch.no_grad()
def _evaluate(model, batches):
    _cast(model.eval(), torch.float32)
    return torch.stack([_loss(model, ids) for ids in batches]).mean().item()


def _losses(args, batches, dtype, make_optimizer):
    """Before and after training."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(args.device)
    held_out, training = batches[: args.held_out], batches[args.held_out :]
    before = _evaluate(model, held_out)
    _cast(model.train(), dtype)
    optimizer = make_optimizer(model.parameters(), args.lr)
    for step in range(args.steps):
        _loss(model, training[step % len(training)]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return before, _evaluate(model, held_out)


def main(argv=None):
    """Returns 1 if one of ours ends further from fp32's loss than the tolerance."""
    args, batches = _parse(argv)
    print(f"{args.steps} steps, {args.steps / (len(batches) - args.held_out):.2f} passes over the text")
    print(f"{'':<20}{'before':>9}{'after':>9}{'vs fp32':>9}")
    reference, missed = None, False
    for name, (dtype, make_optimizer) in RUNS.items():
        before, after = _losses(args, batches, dtype, make_optimizer)
        reference = reference or after
        gap = after / reference - 1
        missed |= name.startswith("fusedops") and not abs(gap) <= TOLERANCE
        print(f"{name:<20}{before:9.4f}{after:9.4f}{gap:+9.2%}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
