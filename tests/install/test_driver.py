"""What a user is told when the driver is too old for the build."""

import pytest

from fusedops import runtime
from tests.install import machines

BUILT_WITH = runtime.build_info()["cuda_version"]
TOO_OLD = f"the NVIDIA driver is too old: it supports CUDA 11.8 but fusedops was built with CUDA {BUILT_WITH}; update"

pytestmark = pytest.mark.skipif(BUILT_WITH is None, reason="a build without CUDA needs no driver")

PATCH = """
    import torch, fusedops
    norm = torch.nn.RMSNorm(2, eps=0.0)
    report = fusedops.patch(norm)
    print([round(value, 4) for value in norm(torch.tensor([3.0, 4.0])).tolist()], report.calls["norm"].fused)
"""


def test_info_says_so(tmp_path):
    printed = machines.python("from fusedops.cli import main; main(['info'])", machines.driver(tmp_path, 11080))
    assert f"GPU none usable: {TOO_OLD}" in " ".join(printed.split())


def test_patch_warns_and_still_serves_the_cpu(tmp_path):
    printed = machines.python(PATCH, machines.driver(tmp_path, 11080))
    assert f"RuntimeWarning: patch: nothing will be fused on the GPU, as {TOO_OLD}" in printed
    assert printed.startswith("[0.8485, 1.1314] 1\n")


def test_patch_leaves_a_new_enough_driver_alone(tmp_path):
    """The stand-in could not start CUDA, and an attempt would bring a warning."""
    printed = machines.python(PATCH, machines.driver(tmp_path, 99000))
    assert printed.startswith("[0.8485, 1.1314] 1") and "patch:" not in printed
