"""Which nvcc builds the kernels: the machine's, one from NVIDIA's pip packages, or none. And for which GPUs."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

OLDEST = (12, 5)  # the first with cudaGetDriverEntryPointByVersion
# Those that get machine code, each with the first nvcc that knows it. Only 90a has the Hopper kernels.
ARCHITECTURES = {"80": OLDEST, "89": OLDEST, "90a": OLDEST, "100": (12, 8), "120": (12, 8)}
DEFAULT_HOME = "/usr/local/cuda"
# NVIDIA's packages for CUDA 12 hold no nvcc. Every driver for 13 can compile the PTX of 13.0, but not of later ones.
PIP_MAJOR = 13
PIP_PACKAGES = [
    f"nvidia-{part}=={PIP_MAJOR}.0.*" for part in ("cuda-nvcc", "cuda-runtime", "cuda-cccl", "cuda-crt", "nvvm")
]


class Toolkit(NamedTuple):
    nvcc: Path
    version: tuple[int, int]

    def targets(self) -> list[str]:
        """nvcc's names for the code to make. With sm_80 comes its PTX, which the driver compiles for any later card."""
        known = [name for name, since in ARCHITECTURES.items() if self.version >= since]
        wanted = os.environ.get("FUSEDOPS_ARCHITECTURES", "").replace(",", " ").split() or known
        if unknown := [name for name in wanted if name not in known]:
            raise SystemExit(
                f"error: FUSEDOPS_ARCHITECTURES has {unknown[0]!r}, but with nvcc {_dotted(self.version)} the choices "
                f"are {', '.join(known)}"
            )
        return [f"sm_{name}" for name in known if name in wanted] + (["compute_80"] if "80" in wanted else [])

    def library_folders(self) -> list[str]:
        """As NVIDIA's installers, pip and conda lay them out."""
        home = self.nvcc.parents[1]
        return [str(folder) for pattern in ("lib64", "lib", "targets/*/lib") for folder in home.glob(pattern)]

    def is_only_a_compiler(self) -> bool:
        """conda's torch brings nvcc, for Triton, without the runtime's headers and static library."""
        has_runtime = any(Path(folder, "libcudart_static.a").exists() for folder in self.library_folders())
        return (self.nvcc.parents[1] / "conda-meta").is_dir() and not has_runtime


def require_the_gil() -> None:
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise SystemExit(
            "error: fusedops does not support free-threaded Python, which lacks the stable ABI that it is built for. "
            "Use a regular build of Python."
        )


def packages_to_fetch() -> list[str]:
    return PIP_PACKAGES if _installed_toolkit() is None and _needs_cuda() else []


def find_toolkit() -> Toolkit | None:
    """None for a build without CUDA. pip hides a build's warnings, so one that would leave a GPU idle fails instead."""
    toolkit = _installed_toolkit()
    if toolkit is None and _needs_cuda():
        raise SystemExit(
            f"error: fusedops needs nvcc {_dotted(OLDEST)} or later to build its GPU kernels. pip fetches one, but "
            f"not under --no-build-isolation: first run pip install {' '.join(map(repr, PIP_PACKAGES))}. "
            "Or set FUSEDOPS_CUDA=0 to build for the CPU alone."
        )
    return toolkit


def _choice() -> str:
    choice = os.environ.get("FUSEDOPS_CUDA", "")
    if choice not in ("", "0", "1", "pip"):
        raise SystemExit(f"error: FUSEDOPS_CUDA is {choice!r} but must be 0, 1 or pip")
    return choice


def _needs_cuda() -> bool:
    """For a machine without a toolkit that is new enough."""
    if _choice():
        return _choice() != "0"
    driver = _driver_version()
    if driver is not None and driver[0] < PIP_MAJOR:
        raise SystemExit(
            f"error: fusedops needs nvcc {_dotted(OLDEST)} or later to build its GPU kernels, and the NVIDIA driver is "
            f"too old for the one that pip can fetch: it supports CUDA {_dotted(driver)}, not {PIP_MAJOR}. Update the "
            "driver, or install a CUDA 12 toolkit (conda-forge's cuda-nvcc=12.8 needs no root) and put nvcc on the "
            "PATH, or set FUSEDOPS_CUDA=0 to build for the CPU alone."
        )
    if driver is None and (too_old := _toolkits()):
        raise SystemExit(
            f"error: fusedops needs nvcc {_dotted(OLDEST)} or later to build its GPU kernels, which {too_old[0].nvcc} "
            f"is not. Set FUSEDOPS_CUDA=1 to have pip fetch nvcc {PIP_MAJOR}, or FUSEDOPS_CUDA=0 to build for the CPU "
            "alone."
        )
    return driver is not None


def _installed_toolkit() -> Toolkit | None:
    """The first that is new enough, and if possible no newer than the driver, or at least of its major version.

    The driver runs the machine code of any nvcc of its major version, but not the PTX of one that is newer than it.
    """
    if _choice() == "0":
        return None
    usable = [toolkit for toolkit in _toolkits() if toolkit.version >= OLDEST]
    driver = _driver_version() or (sys.maxsize, 0)
    return min(usable, key=lambda toolkit: (toolkit.version[0] > driver[0], toolkit.version > driver), default=None)


def _toolkits() -> list[Toolkit]:
    homes = filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))
    own = [] if _choice() == "pip" else [*(f"{home}/bin/nvcc" for home in homes), "nvcc", f"{DEFAULT_HOME}/bin/nvcc"]
    from_pip = [f"{entry or '.'}/nvidia/cu{PIP_MAJOR}/bin/nvcc" for entry in sys.path]
    found = [Path(path).resolve() for path in map(shutil.which, [*own, *from_pip]) if path]
    return [toolkit for toolkit in map(_describe, dict.fromkeys(found)) if not toolkit.is_only_a_compiler()]


def _describe(nvcc: Path) -> Toolkit:
    printed = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
    release = re.search(r"release (\d+)\.(\d+)", printed)
    return Toolkit(nvcc, (int(release[1]), int(release[2])) if release else (0, 0))


def _driver_version() -> tuple[int, int] | None:
    number = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return None if failed else (number.value // 1000, number.value % 1000 // 10)


def _dotted(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))
