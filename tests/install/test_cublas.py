"""Finding cuBLASLt, and our declarations of it."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from fusedops import runtime
from fusedops.arrays.torch import DIRECT
from fusedops.ops import dense
from tests.install import machines

SOURCES = Path(__file__).parents[2] / "csrc/system"
PIP_FOLDERS = {12: "nvidia/cublas", 13: "nvidia/cu13"}


def install(folder, major):
    """A pair of libraries with the functions that we look up."""
    names = set(re.findall(r'"(cublasLt\w+)"', (SOURCES / "cublas_lt.c").read_text())) - {"cublasLtGetVersion"}
    source = "".join(f"void {name}(void) {{}}" for name in names)
    source += f"long cublasLtGetVersion(void) {{ return {major}0804; }}"
    light = machines.shared_library(folder / f"libcublasLt.so.{major}", source)
    machines.shared_library(folder / f"libcublas.so.{major}", "", light)
    return light


def found(tmp_path, driver, first=""):
    source = f"""
        import ctypes, sys
        sys.path.insert(0, "{tmp_path}")
        {first}
        from fusedops import runtime
        print(*runtime.cublas_lt() or ["none"], "torch" in sys.modules)
    """
    return machines.python(source, machines.driver(tmp_path / "driver", driver))


@pytest.mark.parametrize("major", [12, 13])
def test_it_is_found_in_pip_s_folders(tmp_path, major):
    path = install(tmp_path / PIP_FOLDERS[major] / "lib", major)
    assert found(tmp_path, 13000) == f"{major}.8.4 {path} False"


def test_one_that_the_driver_cannot_run_is_passed_over(tmp_path):
    paths = {major: install(tmp_path / folder / "lib", major) for major, folder in PIP_FOLDERS.items()}
    assert found(tmp_path, 12080) == f"12.8.4 {paths[12]} False"
    assert found(tmp_path, 11080) == "none False"


def test_another_release_on_the_library_path_is_not_paired_with_pip_s(tmp_path):
    path = install(tmp_path / PIP_FOLDERS[13] / "lib", 13)
    install(tmp_path / "driver", 13)
    assert found(tmp_path, 13000) == f"13.8.4 {path} False"


def test_the_copy_in_the_process_comes_first(tmp_path):
    install(tmp_path / PIP_FOLDERS[13] / "lib", 13)
    loaded = install(tmp_path / "elsewhere", 12)
    assert found(tmp_path, 13000, f'ctypes.CDLL("{loaded}")') == f"12.8.4 {loaded} False"


@pytest.mark.skipif(torch.version.cuda is None, reason="this torch brings no cuBLASLt")
def test_torch_s_copy_has_every_function():
    version, _ = runtime.cublas_lt()
    assert version.split(".")[0] == torch.version.cuda.split(".")[0]


def _include_folders():
    homes = [Path(entry) / folder for entry in sys.path for folder in PIP_FOLDERS.values()]
    homes += [Path(nvcc).resolve().parents[1] for nvcc in [shutil.which("nvcc")] if nvcc]
    return [home / "include" for home in homes if (home / "include/cublasLt.h").exists()]


@pytest.mark.skipif(not _include_folders(), reason="cublasLt.h is not installed")
def test_constants_and_sizes_match_the_header():
    ours = (SOURCES / "cublas_lt.h").read_text()
    constants = dict(re.findall(r"\bLT_(\w+) = (\d+)", ours))
    words = {name: int(count) for count, name in re.findall(r"opaque\[(\d+)\];\s*} (\w+)", ours)}
    assert len(constants) == 18
    for folder in _include_folders():
        header = (folder / "cublasLt.h").read_text() + (folder / "cublas_api.h").read_text()
        assert constants.items() <= dict(re.findall(r"^\s*CUBLAS(?:LT)?_(\w+) = (\d+)", header, re.M)).items()
        needed = {name: int(count) for count, name in re.findall(r"data\[(\d+)\];\s*} cublasLt(\w+)_t", header)}
        assert words["lt_algorithm"] == needed["MatmulAlgo"]
        assert words["lt_matmul"] >= needed["MatmulDescOpaque"]
        assert words["lt_layout"] >= needed["MatrixLayoutOpaque"]
        assert words["lt_preference"] >= needed["MatmulPreferenceOpaque"]


@pytest.mark.cuda
@pytest.mark.parametrize("biased", [False, True])
def test_dense_gemms_run_on_it(biased):
    """Our own kernels take over from a cuBLASLt that refuses, so no result would show a wrong declaration."""
    x = torch.randn(512, 512, dtype=torch.bfloat16, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        dense.forward(DIRECT, x, (x, x[0] if biased else None))
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert any(re.search("nvjet|cutlass|xmma|ampere_", name) for name in names), names
