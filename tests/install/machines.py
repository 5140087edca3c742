"""Stand-ins for NVIDIA's driver, compiler and libraries, and a fresh Python that meets them."""

import os
import shlex
import subprocess
import sys
import textwrap


def shared_library(path, source, *needed):
    path.parent.mkdir(parents=True, exist_ok=True)
    compiler = shlex.split(os.environ.get("CC", "cc"))
    linking = [f"-Wl,-soname,{path.name},-rpath,$ORIGIN,--no-as-needed", *needed]
    command = [*compiler, "-shared", "-fPIC", *linking, "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def driver(folder, version):
    """The variables under which a process sees a driver for CUDA `version`, such as 12080. With None it sees none."""
    answer = "return 34;" if version is None else f"*version = {version}; return 0;"
    shared_library(folder / "libcuda.so.1", f"int cuDriverGetVersion(int *version) {{ {answer} }}")
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))}


def nvcc(home, release):
    path = home / "bin/nvcc"
    path.parent.mkdir(parents=True)
    path.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
    path.chmod(0o755)
    return path


def python(source, variables):
    """What a fresh Python prints, to either stream."""
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)], env={**os.environ, **variables}, capture_output=True, text=True
    )
    return (process.stdout + process.stderr).strip()
