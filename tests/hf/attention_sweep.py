"""The sweep with attention and unpadding, on each layout of batch: `python -m tests.hf.attention_sweep [TYPE ...]`."""

import sys
from collections import Counter

import torch

from .sweep import CLASS_NAMES, examine

LAYOUTS = ("full", "right", "left", "packed")


def main(names):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    totals = {layout: Counter() for layout in LAYOUTS}
    for name in names:
        for layout, total in totals.items():
            outcome = examine(name, device, layout)
            marks = [f"{kind} {outcome.marks[kind]}" for kind in ("attention", "unpad") if outcome.marks.get(kind)]
            total.update([*marks, "untested" if outcome.untested else "differing" if outcome.differences else "same"])
            reasons = [each for each in outcome.reasons if each.startswith(("attention", "unpad"))]
            print(f"{name}, {layout}:", *marks, *reasons, *outcome.differences[:3], outcome.untested, sep=" | ")
    for layout, total in totals.items():
        print(f"{layout}:", ", ".join(f"{count} {what}" for what, count in sorted(total.items())))
    return any(total["differing"] for total in totals.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or CLASS_NAMES))
