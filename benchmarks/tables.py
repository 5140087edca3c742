"""The tables of docs/benchmarks.md. Each maps its cases to their labels."""

from benchmarks.case import VARIANTS
from benchmarks.steps.jobs import JOBS
from benchmarks.targets import OURS

NAMES = {
    "eager": "eager",
    "compile": "compiled",
    "native": "torch's op",
    "torch": "torch",  # The fastest of those three, in a record that does not say which.
    "bmm": "`bmm`",
    "liger": "Liger",
    "unsloth": "Unsloth",
    "torchao": "torchao",
    "flex": "FlexAttention",
    "flash": "FlashAttention-2",
    "trl": "TRL",
}
_OPS = {
    "losses": {
        "loss 8192x4096x128256": "`linear_cross_entropy` 8192 x 4096 x 128256",
        "loss half ignored 8192x4096": "Half the labels ignored",
        "loss frozen head 8192x4096": "Frozen head",
        "loss 16384x1024x151936": "`linear_cross_entropy` 16384 x 1024 x 151936",
        "loss half ignored 16384x1024": "Half the labels ignored",
        "loss token_log_probs 16384x1024": "`token_log_probs`, that size",
        "loss token_log_probs frozen head": "Frozen head",
        "loss divergence 8192x1024x151936": "`linear_divergence` 8192 x 1024 x 151936, teacher 4096",
        "loss divergence forward KL": "`beta=0`",
        "loss cross_entropy 8192x128256": "`cross_entropy` 8192 x 128256",
    },
    "attention": {
        "attention 4x2048x64": "4 x 2048, 32 + 8 heads of 64",
        "attention 2x4096x128": "2 x 4096, 32 + 8 of 128",
        "attention 1x32768x128": "1 x 32768, the same",
        "attention 2x4096x256": "2 x 4096, 16 + 4 of 256",
        "attention 24 documents": "24 documents in 16384, 16 + 8 of 128",
        "attention window 512": "2 x 4096, 8 + 4 of 256, window 512",
        "attention 2x4096x512": "2 x 4096, 8 + 4 of 512",
    },
    "memory-bound": {
        "swiglu 16384x14336": "`swiglu` 16384 x 14336",
        "packed swiglu 16384x28672": "Packed",
        "geglu 16384x14336": "`gelu_tanh`",
        "rope 8x8192": "`rope` 65536 tokens, 32 + 8 heads",
        "norm_rope 8x16384 16+8": "`norm_rope` 131072 tokens, 16 + 8 heads",
        "norm_rope 8x16384 32+4": "32 + 4 heads",
        "rms_norm 65536x4096": "`rms_norm` 65536 x 4096",
        "rms_norm 2097152x128": "`rms_norm` 2097152 x 128",
        "add_rms_norm 65536x4096": "`add_rms_norm` 65536 x 4096",
        "layer_norm 65536x4096": "`layer_norm` 65536 x 4096",
        "poly_norm 32768x8192": "`poly_norm` 32768 x 8192",
        "causal_conv1d 32768x8192": "`causal_conv1d` 32768 x 8192",
        "gated_delta_rule 8192": "`gated_delta_rule` 8192 tokens, 16 + 32 heads",
        "gated_delta_rule 32768": "32768 tokens",
        "gated_delta_rule alike keys": "8192 tokens whose keys are alike",
        "adamw fp32": "`AdamW`, Llama-3.2-1B in fp32",
        "adamw bf16": "In bf16",
        "adamw bf16 8-bit": "`state_bits=8`",
        "adamw bf16 8-bit clipped": "And `max_grad_norm`",
    },
    "matrix": {
        "gated_mlp 8192x4096x11008": "`gated_mlp` 8192 x 4096 x 11008",
        "gated_mlp 16384x1024x3072": "`gated_mlp` 16384 x 1024 x 3072",
        "grouped_linear 65536 rows": "`grouped_linear` 65536 rows, 16 of 4096 x 4096",
        "grouped_linear ragged": "Uneven groups",
        "experts mixtral": "Mixtral's experts, 8192 tokens",
        "experts qwen3": "Qwen3-30B's experts, 16384 tokens",
        "experts skewed": "Routed by Zipf's law",
        "experts fine-grained": "Top 8 of 128 experts of 1536 x 256, 24576 tokens",
        "llama4 1024 tokens": "Llama 4 Scout's block, 1024 tokens",
        "llama4 8192 tokens": "8192 tokens",
    },
    "layers": {
        "fp8 grouped 65536 rows": "FP8, 65536 rows, 16 of 4096 x 4096",
        "fp8 mixtral": "FP8, Mixtral's experts",
        "batched_linear 65536 rows": "`BatchedLinear` 65536 rows, 16 of 4096 x 4096",
        "main_grad 65536 rows": "Adding into `main_grad`",
        "main_grad 8192 rows": "The same, 8192 rows",
        "main_grad linear 4096 rows": "The same, `Linear` 4096 x 4096 x 11008",
    },
}


def timed(entry):
    """Milliseconds by contender, without those whose figures were rejected."""
    return {name: ms for name, ms in entry.get("ms", {}).items() if name not in entry.get("errors", ())}


def best_peer(entry):
    peers = {name: ms for name, ms in timed(entry).items() if name in NAMES}
    return min(peers, key=peers.get, default=None)


def _digits(value):
    """Three significant ones, or all that come before the point."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 0.1 else f"{value:.2g}"


def _time(entry, name):
    return _digits(timed(entry)[name]) if name in timed(entry) else ""


def _step(entry, name):
    if name not in timed(entry):
        return "failed" if name in entry.get("errors", ()) else ""
    gpu, mib = entry.get("gpu_ms", {}).get(name), entry.get("peak_mib", {}).get(name)
    mark = "†" if name in entry.get("other_losses", ()) else ""
    return _time(entry, name) + (f" ({_digits(gpu)})" if gpu else "") + (f" / {mib / 1024:.1f}" if mib else "") + mark


def _rival(entry):
    """One of our own variants, where the case exists to compare with that."""
    return next((name for name in ("bf16", "separate-add") if name in timed(entry)), None) or best_peer(entry)


def _named(entry, cell):
    name = _rival(entry)
    return "" if name is None else f"{f'our {name}' if name in VARIANTS else NAMES[name]} {cell(entry, name)}"


def _speed(entry, ours=OURS):
    times, rival = timed(entry), _rival(entry)
    return f"{times[rival] / times[ours]:.2f}x" if rival and ours in times else ""


def _memory(entry):
    peaks = entry.get("peak_mib", {})
    theirs = peaks.get(_rival(entry)) if _rival(entry) in VARIANTS else entry.get("lowest_peer_mib")
    return f"{peaks[OURS]:.0f}, {theirs:.0f}" if OURS in peaks and theirs is not None else ""


def _column(name):
    return lambda entry: _time(entry, name)


_OURS = {"fusedops": _column(OURS)}
_COMPARED = _OURS | {"Best peer": lambda entry: _named(entry, _time), "Speed": _speed}
_WITH_MEMORY = _COMPARED | {"MiB": _memory}
_COLUMNS = {
    "losses": _WITH_MEMORY,
    "attention": _OURS
    | {"Portable": _column("portable"), "SDPA": _column("eager"), "FlashAttention-2": _column("flash")}
    | {"Speed": _speed, "MiB": _memory},
    "memory-bound": _COMPARED | {"Of copy": lambda entry: f"{entry.get('share_of_ceiling', 0):.0%}"},
    "matrix": _WITH_MEMORY,
    "layers": _OURS | {"Against": _COMPARED["Best peer"], "Speed": _speed, "MiB": _memory},
    "steps": {
        "fusedops": lambda entry: _step(entry, OURS),
        "Stock": lambda entry: _step(entry, "eager"),
        "Best peer": lambda entry: _named(entry, _step),
        "Speed": _speed,
    },
}
_STEP_VARIANTS = {
    "adamw8": ("our AdamW at `state_bits=8`", _step),
    # The allocator counts the graphs' pool as free, so its peak would flatter them.
    "graphs": ("`graphs=True`", lambda entry, name: _step(entry | {"peak_mib": {}}, name)),
}
ROWS = _OPS | {"steps": {job.case: f"`{job.name}`: {job.title}, {job.batch} x {job.length}" for job in JOBS}}


def table(name, entries):
    """A case that has no entry has no row. The first heading names the card or, if they differ, each row does."""
    rows = [(label, entries[case]) for case, label in ROWS[name].items() if case in entries]
    cards = {entry["case"]: entry["device"].removeprefix("NVIDIA ").split()[0] for _, entry in rows}
    shared = set(cards.values())
    lines = [[f"On one {min(shared)}" if len(shared) == 1 else "Case", *_COLUMNS[name]]]
    for label, entry in rows:
        label += f" ({cards[entry['case']]})" if len(shared) > 1 else ""
        lines.append([label, *(cell(entry) for cell in _COLUMNS[name].values())])
    heading, *body = ("|".join(["", *(f" {cell} " if cell else " " for cell in line), ""]) for line in lines)
    text = "\n".join([heading, "|---" * len(lines[0]) + "|", *body])
    for variant, (title, cell) in _STEP_VARIANTS.items():
        cells = [
            f"`{entry['case'].removeprefix('step ')}` {cell(entry, variant)}, {_speed(entry, variant)}"
            for _, entry in rows
            if variant in timed(entry)
        ]
        text += f"\n\nWith {title}: {'; '.join(cells)}." if cells else ""
    for _, entry in rows:
        if held := entry.get("outputs_held_mib", {}).get(OURS):
            job = entry["case"].removeprefix("step ")
            text += f"\n\nWith the model's outputs held through backward, our `{job}` peaks at {held / 1024:.1f} GiB."
    return text
