"""Builds the extension: C with the system's compiler, CUDA with nvcc, in parallel and only where something changed.

docs/install.md lists the variables that steer it.
"""

import hashlib
import os
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

sys.path.insert(0, "csrc")
from building.toolkit import find_toolkit, require_the_gil

OBJECTS = Path("build/objects")
STRICT = os.environ.get("FUSEDOPS_WERROR") == "1"


def files(folder: str, pattern: str) -> list[str]:
    return sorted(str(path) for path in Path(folder).rglob(pattern))


def c_command(targets: list[str]) -> list[str]:
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
    return [
        *compiler,
        *("-std=c11", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", "-Wshadow", "-Wvla"),
        # Results must not depend on the processor's FMA. Nothing reads errno or the exception flags.
        *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
        *("-Icsrc", "-isystem", sysconfig.get_path("include"), "-isystem", np.get_include()),
        "-DPy_LIMITED_API=0x030A0000",
        f'-DFO_ARCHITECTURES="{" ".join(targets)}"',
        *(["-DFO_WITH_CUDA"] if targets else []),
        *(["-Werror"] if STRICT else []),
        *shlex.split(os.environ.get("CFLAGS", "")),
    ]


def cuda_command(nvcc: Path, targets: list[str]) -> list[str]:
    return [
        str(nvcc),
        *("-std=c++20", "-O3", "-Icsrc", "-Icuda", "-Xfatbin=-compress-all"),
        "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-exceptions,-fno-threadsafe-statics,-Wall",
        *(f"-gencode=arch={code.replace('sm_', 'compute_')},code={code}" for code in targets),
        *(["-Werror=all-warnings", "-Xcompiler=-Werror"] if STRICT else []),
    ]


def is_current(target: Path, dependency_file: Path) -> bool:
    if not (target.exists() and dependency_file.exists()):
        return False
    inputs = shlex.split(dependency_file.read_text().replace("\\\n", " ").partition(":")[2])
    built = target.stat().st_mtime_ns
    return all(os.path.exists(path) and os.stat(path).st_mtime_ns < built for path in inputs)


def compile_source(command: list[str], source: str) -> str:
    # Each set of flags has a folder of its own, so that a change of flags rebuilds.
    target = OBJECTS / hashlib.sha256(shlex.join(command).encode()).hexdigest()[:12] / f"{source}.o"
    dependency_file = target.with_suffix(".d")
    if not is_current(target, dependency_file):
        target.parent.mkdir(parents=True, exist_ok=True)
        print(f"compiling {source}", flush=True)
        if subprocess.call([*command, "-MMD", "-MF", str(dependency_file), "-c", source, "-o", str(target)]) != 0:
            raise CompileError(f"{source} did not compile")
    return str(target)


class BuildExtension(build_ext):
    def build_extension(self, extension: Extension) -> None:
        toolkit = find_toolkit()
        targets = toolkit.targets() if toolkit else []
        jobs = [(cuda_command(toolkit.nvcc, targets), source) for source in files("cuda", "*.cu")] if toolkit else []
        jobs += [(c_command(targets), source) for source in extension.sources]
        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
            objects = list(pool.map(lambda job: compile_source(*job), jobs))
        self.compiler.force = True
        self.compiler.link_shared_object(
            objects,
            self.get_ext_fullpath(extension.name),
            libraries=[*(["cudart_static", "rt"] if toolkit else []), "dl", "pthread", "m"],
            library_dirs=toolkit.library_folders() if toolkit else [],
            # Our copy of the CUDA runtime must not be confused with the one that torch loads.
            extra_postargs=["-Wl,--exclude-libs,ALL"] if toolkit else [],
        )


require_the_gil()
setup(
    ext_modules=[Extension("fusedops._C", files("csrc", "*.c"), py_limited_api=True)],
    cmdclass={"build_ext": BuildExtension},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
