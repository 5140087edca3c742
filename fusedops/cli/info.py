"""`fusedops info`: what a bug report needs. It imports none of the packages, since one may be what is broken."""

import argparse
import os
import platform
import re
import sys
import textwrap
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from fusedops import _C, __version__, runtime

_NEEDED = ("numpy", "torch", "transformers")
_OPTIONAL = "accelerate bitsandbytes deepspeed flash-attn jax kernels liger-kernel peft triton trl unsloth"
# By name, since the output gets pasted in public and other variables hold secrets.
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES CUDA_HOME CUDA_PATH CUDA_LAUNCH_BLOCKING LD_LIBRARY_PATH LD_PRELOAD NVIDIA_TF32_OVERRIDE "
    "PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF TORCH_ALLOW_TF32_CUBLAS_OVERRIDE OMP_NUM_THREADS"
)


def _installed(package: str) -> str | None:
    try:
        found = metadata.distribution(package)
    except metadata.PackageNotFoundError:
        return None
    # The version of torch's wheel on PyPI does not say what it was built for.
    cuda = package == "torch" and _search(str(found.locate_file("torch/version.py")), r"^cuda\b.*= *['\"]([\d.]+)")
    return f"{package} {found.version}" + (f" (for CUDA {cuda})" if cuda else "")


def _search(path: str, pattern: str) -> str | None:
    with suppress(OSError):
        if found := re.search(pattern, Path(path).read_text(errors="replace"), re.MULTILINE):
            return found[1]
    return None


def _cublas_lt() -> str:
    if found := runtime.cublas_lt():
        return ", ".join(found)
    return "not found, so dense GEMMs are slower: pip install nvidia-cublas (nvidia-cublas-cu12 for CUDA 12)"


def _kernels_for(index: int, gpu: runtime.Gpu) -> str:
    if reason := _C.cuda_refusal(index):
        return f"none: {reason}"
    code = "compute_80 PTX, which the driver compiles on first use"
    for target in runtime.build_info()["architectures"]:  # oldest first
        kind, _, number = target.rstrip("a").partition("_")
        if kind == "sm" and gpu.capability // 10 * 10 <= int(number) <= gpu.capability:
            code = f"{target} machine code"
    return f"{code}; vectorised for aligned rows, portable for the rest"


def run(args: argparse.Namespace) -> int:
    build = runtime.build_info()
    packages = [_installed(name) or f"no {name}" for name in _NEEDED]
    packages += filter(None, map(_installed, _OPTIONAL.split()))
    processor = _search("/proc/cpuinfo", r"^model name\s*: (.+)") or platform.machine()
    cuda = f"CUDA {build['cuda_version']} for {', '.join(build['architectures'])}" if build["cuda"] else "no CUDA"
    rows = [
        ("fusedops", f"{__version__}, in {Path(runtime.__file__).parent}"),
        ("Python", f"{platform.python_version()}, at {sys.executable}"),
        ("packages", ", ".join(packages)),
        ("system", f"{platform.platform()}, {os.cpu_count()} x {processor}"),
        ("build", f"CPU back end, {cuda}"),
    ]
    if build["driver_cuda_version"]:
        release = _search("/proc/driver/nvidia/version", r"^NVRM version:.*?\s(\d+\.[\d.]+)\s") or "of unknown release"
        rows.append(("driver", f"{release}, supports CUDA {build['driver_cuda_version']}"))
    if reason := runtime.unusable_reason("cuda"):
        rows += [("GPU", f"none usable: {reason}"), ("kernels", "the CPU back end")]
    else:
        for index, gpu in enumerate(runtime.gpus()):
            facts = f"sm_{gpu.capability}, {gpu.multiprocessors} SMs, {gpu.memory / 2**30:.0f} GiB"
            rows += [(f"GPU {index}", f"{gpu.name}, {facts}"), ("kernels", _kernels_for(index, gpu))]
    if build["cuda"]:
        rows.append(("cuBLASLt", _cublas_lt()))
    if variables := [f"{name}={os.environ[name]}" for name in _VARIABLES.split() if name in os.environ]:
        rows.append(("variables", " ".join(variables)))
    for label, text in rows:
        lines = textwrap.wrap(text, 100, break_long_words=False, break_on_hyphens=False)  # paths stay whole
        print(f"{label:<10}" + ("\n" + " " * 10).join(lines))
    return 0
