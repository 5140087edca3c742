"""The table and the JSON record."""

import dataclasses
import importlib.metadata
import platform

import torch

import fusedops
from benchmarks.building import liger_tunes_experts
from benchmarks.targets import OURS, PEERS, is_met

_VERDICTS = {True: "met", False: "MISSED", None: "unknown"}
_NAME_WIDTH = 32


def _version(distribution):
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def describe_machine(device):
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else f"CPU ({platform.machine()})",
        "versions": {
            "python": platform.python_version(),
            "torch": torch.__version__,
            "cuda": torch.version.cuda,
            **{name: _version(name) for name in ("fusedops", "triton", "transformers", "peft", "liger-kernel")},
        },
        "build": {key: value for key, value in fusedops.runtime.build_info().items() if key != "kernels"},
        "liger_tunes_experts": liger_tunes_experts(),
    }


def record(case, result, judged):
    """A case's entry in the JSON. Targets are `judged` only at full size."""
    targets = case.targets if judged else ()
    return {
        **dataclasses.asdict(result),
        "title": case.title,
        "host_bound": case.host_bound,
        "share_of_ceiling": result.share_of_ceiling(),
        "speedup_over_best_peer": result.speedup(),
        "lowest_peer_mib": result.lowest_peer_mib(),
        "targets": [{"target": str(t), "value": t.value(result), "met": is_met(t, result)} for t in targets],
    }


def _columns(contenders):
    """The variants of our own call are few and far between, so they get a line under their case instead."""
    return [name for name in contenders if name == OURS or name in PEERS]


def header(machine, ceilings, contenders):
    copy, matmul = ceilings["copy_bytes_per_s"] / 1e9, ceilings["matmul_flops_per_s"] / 1e12
    columns = "".join(f"{name:>9}" for name in (*_columns(contenders), "ceiling", "vs best", "MiB", "peer MiB"))
    return (
        f"{machine['device']}: copy {copy:.0f} GB/s, bf16 matmul {matmul:.3g} TFLOP/s\n"
        f"{'forward + backward, ms':<{_NAME_WIDTH}}{columns}  targets"
    )


def _cell(value, template):
    return f"{'-' if value is None else template.format(value):>9}"


def _by_contender(figures, template):
    return ", ".join(f"{name} {template.format(value)}" for name, value in figures.items())


def _remarks(notes, errors):
    return [f"    {name}: {' '.join(text.split())[:600]}" for name, text in (*notes.items(), *errors.items())]


def warmed(result):
    line = f"{result.case:<{_NAME_WIDTH}}{_by_contender(result.first_step_s, '{:.1f} s')}".rstrip()
    return "\n".join([line, *_remarks(result.notes, result.errors)])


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
    verdicts = ", ".join(f"{target['target']} {_VERDICTS[target['met']]}" for target in entry["targets"])
    lines = [f"{entry['case']:<{_NAME_WIDTH}}{''.join(cells)}  {verdicts}".rstrip()]
    if variants := [f"{name} {ms:.3f}" for name, ms in entry["ms"].items() if name not in _columns(contenders)]:
        lines.append(f"    {OURS} as: {', '.join(variants)}")
    if entry["first_loss"]:
        details = ("peak MiB", "peak_mib", "{:.0f}"), ("first step, s", "first_step_s", "{:.2f}")
        for label, key, template in (*details, ("first loss", "first_loss", "{:.4f}")):
            if entry[key]:
                lines.append(f"    {label}: {_by_contender(entry[key], template)}")
    return "\n".join(lines + _remarks(entry["notes"], entry["errors"]))
