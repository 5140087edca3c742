"""The table and the JSON record."""

import dataclasses
import importlib.metadata
import json
import platform

import torch

from benchmarks.targets import OP_PEERS, OURS, is_met

_VERDICTS = {True: "met", False: "MISSED", None: "unknown"}
_NAME_WIDTH = 32
_PACKAGES = ("fusedops", "triton", "transformers", "peft", "liger-kernel", "unsloth", "torchao", "bitsandbytes")
_STEP_COLUMNS = (
    ("ms", "ms", "{:.1f}"),
    ("GPU ms", "gpu_ms", "{:.1f}"),
    ("MiB", "peak_mib", "{:.0f}"),
    ("loss", "first_loss", "{:.4f}"),
    ("warm-up s", "warm_up_s", "{:.1f}"),
    ("first s", "first_step_s", "{:.1f}"),
    ("held MiB", "outputs_held_mib", "{:.0f}"),
)


def _version(distribution):
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def describe_machine(device):
    versions = {"torch": torch.__version__} | {name: found for name in _PACKAGES if (found := _version(name))}
    name = torch.cuda.get_device_name() if device == "cuda" else f"CPU ({platform.machine()})"
    return {"device": name, "versions": versions}


def record(case, result, judged):
    """The entry of a case or a job in the JSON. Targets are `judged` only at full size."""
    targets = case.targets if judged else ()
    return {
        **dataclasses.asdict(result),
        "share_of_ceiling": result.share_of_ceiling(),
        "speedup_over_best_peer": result.speedup(),
        "lowest_peer_mib": result.lowest_peer_mib(),
        "targets": [{"target": str(t), "value": t.value(result), "met": is_met(t, result)} for t in targets],
    }


def load(path):
    """The entries of a JSON file, by case."""
    return {entry["case"]: entry for entry in json.loads(path.read_text())["cases"]}


def store(path, entries):
    """Replaces these cases' entries, and keeps the file's others. An entry is a line, and leaves out what is empty."""
    merged = (load(path) if path.exists() else {}) | {entry["case"]: entry for entry in entries}
    lines = [json.dumps({k: v for k, v in entry.items() if v not in (None, {}, [])}) for entry in merged.values()]
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text('{"cases": [\n' + ",\n".join(lines) + "\n]}\n")
    partial.replace(path)


def _columns(contenders):
    """The variants of our own call are few and far between, so they get a line under their case instead."""
    return [name for name in contenders if name == OURS or name in OP_PEERS]


def header(ceilings, contenders):
    copy, matmul = ceilings["copy_bytes_per_s"] / 1e9, ceilings["matmul_flops_per_s"] / 1e12
    columns = "".join(f"{name:>9}" for name in (*_columns(contenders), "ceiling", "vs best", "MiB", "peer MiB"))
    return (
        f"Copy {copy:.0f} GB/s, bf16 matmul {matmul:.3g} TFLOP/s\n"
        f"{'forward + backward, ms':<{_NAME_WIDTH}}{columns}  targets"
    )


def _cell(value, template):
    return f"{'-' if value is None else template.format(value):>9}"


def _remarks(notes, errors):
    return [f"    {name}: {' '.join(text.split())[:600]}" for name, text in (*notes.items(), *errors.items())]


def _verdicts(entry):
    return ", ".join(f"{target['target']} {_VERDICTS[target['met']]}" for target in entry["targets"])


def step_rows(entry):
    speedup = _cell(entry["speedup_over_best_peer"], "{:.2f}x").strip()
    lines = [f"{entry['case']}: {speedup}  {_verdicts(entry)}".rstrip()]
    columns = [column for column in _STEP_COLUMNS if entry[column[1]]]
    lines.append(" " * 14 + " ".join(f"{heading:>9}" for heading, *_ in columns))
    for name in entry["ms"]:
        cells = " ".join(_cell(entry[key].get(name), template) for _, key, template in columns)
        lines.append(f"    {name:<10}{cells}{'  ANOTHER LOSS' * (name in entry['other_losses'])}")
    notes = {name: note[:160] for name, note in entry["notes"].items()}
    return "\n".join(lines + _remarks(notes | entry["absent"], entry["errors"]))


def row(entry, contenders):
    failed = entry["errors"].keys() - entry["ms"].keys()
    cells = [
        *(
            f"{'failed':>9}" if name in failed else _cell(entry["ms"].get(name), "{:.3f}")
            for name in _columns(contenders)
        ),
        _cell(entry["share_of_ceiling"], "{:.1%}"),
        _cell(entry["speedup_over_best_peer"], "{:.2f}x"),
        _cell(entry["peak_mib"].get(OURS), "{:.0f}"),
        _cell(entry["lowest_peer_mib"], "{:.0f}"),
    ]
    lines = [f"{entry['case']:<{_NAME_WIDTH}}{''.join(cells)}  {_verdicts(entry)}".rstrip()]
    if variants := [f"{name} {ms:.3f}" for name, ms in entry["ms"].items() if name not in _columns(contenders)]:
        lines.append(f"    {OURS} as: {', '.join(variants)}")
    return "\n".join(lines + _remarks(entry["notes"], entry["errors"]))
