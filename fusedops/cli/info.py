"""`fusedops info`."""

import argparse
import platform
import textwrap
from importlib import metadata

from fusedops import __version__, runtime


def _installed(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _kernels_for(card: runtime.Card) -> str:
    if card.capability < runtime.OLDEST_CAPABILITY:
        return f"none: they need sm_{runtime.OLDEST_CAPABILITY} or later"
    if card.capability == 90:
        code = "sm_90a machine code"
    elif card.capability < 90:
        code = "sm_80 machine code"
    else:
        code = "compute_80 PTX, which the driver compiles on first use"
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
        for index, card in enumerate(runtime.cards()):
            facts = f"sm_{card.capability}, {card.multiprocessors} SMs, {card.memory / 2**30:.0f} GiB"
            rows += [(f"GPU {index}", f"{card.name}, {facts}"), ("kernels", _kernels_for(card))]
    rows.append(("entries", ", ".join(build["kernels"])))
    for label, text in rows:
        print(textwrap.fill(text, 110, initial_indent=f"{label:<10}", subsequent_indent=" " * 10))
    return 0
