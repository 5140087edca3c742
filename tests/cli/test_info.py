"""`fusedops info`, and the command where there is no torch."""

import platform
import subprocess
import sys
from pathlib import Path

import peft
import torch

import fusedops
from fusedops.cli import main


def without_torch(command):
    code = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('fusedops', run_name='__main__')"
    return subprocess.run([sys.executable, "-c", code, command], capture_output=True, text=True, check=False)


def test_compare_without_torch_says_what_to_install():
    process = without_torch("compare")
    assert process.returncode == 2
    assert process.stderr == "fusedops compare: this needs torch: pip install 'fusedops[compare]'\n"


def test_info_needs_no_torch():
    process = without_torch("info")
    assert process.returncode == 0
    assert fusedops.__version__ in process.stdout


def test_info_names_the_gpu_or_says_why_not(capsys):
    assert main(["info"]) == 0
    expected = fusedops.runtime.unusable_reason("cuda") or torch.cuda.get_device_name()
    assert expected in " ".join(capsys.readouterr().out.split())


def test_info_has_what_a_bug_report_needs_and_no_more(capsys, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    monkeypatch.setenv("HF_TOKEN", "private")
    assert main(["info"]) == 0
    output = " ".join(capsys.readouterr().out.split())
    facts = [platform.python_version(), platform.platform(), str(Path(fusedops.__file__).parent)]
    facts += [f"peft {peft.__version__}", "CUDA_LAUNCH_BLOCKING=1"]
    facts += [f"(for CUDA {torch.version.cuda})"] if torch.version.cuda else []
    assert not [fact for fact in facts if fact not in output]
    assert "private" not in output
    assert not [name for name in fusedops.runtime.build_info()["kernels"] if "_" in name and name in output]
