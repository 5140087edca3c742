"""`fusedops info`."""

import argparse
import platform
import textwrap
from importlib import metadata

from fusedops import _C, __version__, runtime


def _installed(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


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
    packages = ", ".join(map(_installed, ("numpy", "torch", "transformers")))
    cuda = f"CUDA {build['cuda_version']} for {', '.join(build['architectures'])}" if build["cuda"] else "no CUDA"
    rows = [
        ("fusedops", __version__),
        ("Python", f"{platform.python_version()}, with {packages}"),
        ("build", f"CPU back end, {cuda}"),
    ]
    if build["driver_cuda_version"]:
        rows.append(("driver", f"supports CUDA {build['driver_cuda_version']}"))
    if reason := runtime.unusable_reason("cuda"):
        rows += [("GPU", f"none usable: {reason}"), ("kernels", "the CPU back end")]
    else:
        for index, gpu in enumerate(runtime.gpus()):
            facts = f"sm_{gpu.capability}, {gpu.multiprocessors} SMs, {gpu.memory / 2**30:.0f} GiB"
            rows += [(f"GPU {index}", f"{gpu.name}, {facts}"), ("kernels", _kernels_for(index, gpu))]
    if build["cuda"]:
        rows.append(("cuBLASLt", _cublas_lt()))
    rows.append(("entries", ", ".join(build["kernels"])))
    for label, text in rows:
        lines = textwrap.wrap(text, 100, break_long_words=False, break_on_hyphens=False)  # paths stay whole
        print(f"{label:<10}" + ("\n" + " " * 10).join(lines))
    return 0
