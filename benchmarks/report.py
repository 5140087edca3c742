"""The table and the JSON record."""

import dataclasses
import importlib.metadata
import platform

import torch

import fusedops
from benchmarks.targets import OURS, is_met

_VERDICTS = {True: "met", False: "MISSED", None: "unknown"}
_NAME_WIDTH = 26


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
            **{name: _version(name) for name in ("fusedops", "triton", "liger-kernel")},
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
        "targets": [{"target": str(t), "value": t.value(result), "met": is_met(t, result)} for t in targets],
    }


def header(machine, ceilings, contenders):
    copy, matmul = ceilings["copy_bytes_per_s"] / 1e9, ceilings["matmul_flops_per_s"] / 1e12
    columns = "".join(f"{name:>9}" for name in (*contenders, "ceiling", "vs best", "MiB", "peer MiB"))
    return (
        f"{machine['device']}: copy {copy:.0f} GB/s, bf16 matmul {matmul:.3g} TFLOP/s\n"
        f"{'forward + backward, ms':<{_NAME_WIDTH}}{columns}  targets"
    )


def _cell(value, template):
    return f"{'-' if value is None else template.format(value):>9}"


def row(entry, contenders):
    peaks = entry["peak_mib"]
    cells = [
        *(
            f"{'failed':>9}" if name in entry["errors"] else _cell(entry["ms"].get(name), "{:.3f}")
            for name in contenders
        ),
        _cell(entry["share_of_ceiling"], "{:.1%}"),
        _cell(entry["speedup_over_best_peer"], "{:.2f}x"),
        _cell(peaks.get(OURS), "{:.0f}"),
        _cell(min((mib for name, mib in peaks.items() if name != OURS), default=None), "{:.0f}"),
    ]
    verdicts = ", ".join(f"{target['target']} {_VERDICTS[target['met']]}" for target in entry["targets"])
    lines = [f"{entry['case']:<{_NAME_WIDTH}}{''.join(cells)}  {verdicts}".rstrip()]
    lines += [f"    {name}: {' '.join(error.split())[:200]}" for name, error in entry["errors"].items()]
    return "\n".join(lines)
