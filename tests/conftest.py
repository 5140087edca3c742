"""Fixtures and markers for the whole suite."""

import contextlib
import fcntl
import gc
import os

import pytest
import torch

import fusedops

CUDA = pytest.mark.cuda

pytest.register_assert_rewrite("tests.support")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU; skipped only where there is none")
    config.addinivalue_line("markers", "sanitize: reaches every CUDA kernel at small sizes, for compute-sanitizer")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes most of the card
    os.environ["JAX_NUM_CPU_DEVICES"] = "2"
    gc.set_threshold(50_000)  # The default of 700 suits programs with fewer objects.
    if config.getoption("numprocesses", None):  # The workers inherit these, and already fill the cores.
        os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") is None:
        return
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    # Skipping here would let a CPU-only build pass on a GPU machine.
    reason = fusedops.runtime.unusable_reason("cuda")
    if reason is not None:
        pytest.fail(f"there is a GPU, but fusedops cannot use it: {reason}")


@pytest.fixture(autouse=True, scope="module")
def _earlier_objects_frozen():
    """Or each full collection would walk the millions that torch, transformers and pytest keep."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _fixed_seed():
    torch.manual_seed(0)


@pytest.fixture
def any_size_is_enough(monkeypatch):
    """On a GPU, small products would otherwise be left to the projections."""
    monkeypatch.setattr(fusedops.nn.plain, "LEAST_GPU_WORK", 0)


@pytest.fixture
def whole_gpu(tmp_path_factory):
    """For tests that take up to 33 GiB each, so that pytest-xdist's workers run them one at a time."""
    with (tmp_path_factory.getbasetemp().parent / "whole-gpu.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=CUDA)])
def device(request):
    """Each device type, with the kernels that a user gets."""
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=CUDA), pytest.param("cuda-portable", marks=CUDA)])
def kernel_device(request):
    """As `device`, and CUDA once more with the portable kernels forced."""
    device_type, _, portable = request.param.partition("-")
    with fusedops.portable_kernels() if portable else contextlib.nullcontext():
        yield device_type
