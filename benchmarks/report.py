"""The table and the JSON record."""

import dataclasses
import importlib.metadata
import platform

import torch

import fusedops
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
            **{name: _version(name) for name in ("fusedops", "triton", "transformers", "liger-kernel")},
        },
        "build": fusedops.runtime.build_info(),
    }


def record(case, result, judged):
    """A case's entry in the JSON. Targets are `judged` only at full size."""
    targets = case.targets if judged else ()
    return {
        **dataclasses.asdict(result),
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


def row(entry, contenders):
    cells = [
        *(
            f"{'failed':>9}" if name in entry["errors"] else _cell(entry["ms"].get(name), "{:.3f}")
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
    lines += [f"    {name}: {' '.join(error.split())[:200]}" for name, error in entry["errors"].items()]
    return "\n".join(lines)
