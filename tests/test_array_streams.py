"""Our kernels keep their place among CuPy's and JAX's own work on the GPU, and the host waits for none of it."""

import contextlib
import importlib

import numpy as np
import torch

from fusedops import _C, packed_gated_mlp
from fusedops.arrays import dlpack as producers
from tests.support.array_cases import ON_GPU, device_of, each_library
from tests.support.array_steps import give, take

# x, gate_up_weight and down_weight. The op has three kernels, with temporaries between them.
SHAPES = ((64, 256), (512, 256), (256, 256))
KERNELS = ("dense_gemm", "packed_activation_forward")


def draw():
    return [torch.randn(shape).div_(4).numpy() for shape in SHAPES]


def stall():
    """Holds torch's current stream for about 0.2 s, so that work which is not ordered after it goes first."""
    torch.cuda._sleep(400_000_000)
    return torch.cuda.current_stream().record_event()


def with_a_late_input(library, arrays, monkeypatch):
    """The library's own work on x is still pending at the call. Returns (2 y, whether the host got ahead)."""
    package = importlib.import_module("cupy" if library == "cupy" else "jax.dlpack")
    weights = [give(library, array) for array in arrays[1:]]
    half, late = torch.from_numpy(arrays[0] / 2).cuda(), torch.zeros(SHAPES[0], device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stalled = stall()
        x = package.from_dlpack(late.copy_(half)) * 2
    y = packed_gated_mlp(x, *weights)
    ahead = not stalled.query()
    return take(library, y * 2), ahead


def with_late_kernels(library, arrays, monkeypatch):
    """Ours are still pending when y is read, an input is overwritten, and the others' memory is free for reuse."""
    stalls = []

    def after_a_stall(kernel):
        def launch(first, *arguments):
            with torch.cuda.stream(torch.cuda.ExternalStream(producers.export(first, None)[1])):
                stalls.append(stall())
            kernel(first, *arguments)

        return launch

    down_weight, blanks = give(library, arrays[2]), [give(library, np.zeros(shape, np.float32)) for shape in SHAPES]
    with monkeypatch.context() as patch:
        for name in KERNELS:
            patch.setattr(_C, name, after_a_stall(getattr(_C, name)))
        y = packed_gated_mlp(give(library, arrays[0]), give(library, arrays[1]), down_weight)
    ahead = not stalls[-1].query()
    doubled = y * 2
    if library == "cupy":
        down_weight += np.nan
    else:
        down_weight = importlib.import_module("jax").jit(_spoiled, donate_argnums=0)(down_weight)
    blanks += [give(library, np.full(shape, np.nan, np.float32)) for shape in SHAPES]
    blanks += [_spoiled(blank) for blank in blanks]
    return take(library, doubled), ahead


def _spoiled(array):
    return array + np.nan


@each_library(*ON_GPU)
def test_order(library, monkeypatch):
    device_of(library)
    own_stream = importlib.import_module("cupy").cuda.Stream(non_blocking=True) if library == "cupy" else None
    with own_stream or contextlib.nullcontext():
        for race in (with_a_late_input, with_late_kernels):
            race(library, draw(), monkeypatch)  # Compiles, loads kernels and fills memory pools, which may synchronise.
            arrays = draw()
            raced, ahead = race(library, arrays, monkeypatch)

            inputs = [give(library, array) for array in arrays]
            torch.cuda.synchronize()
            calm = packed_gated_mlp(*inputs)
            torch.cuda.synchronize()
            assert np.isfinite(raced).all(), race.__name__
            np.testing.assert_array_equal(raced, 2 * take(library, calm), err_msg=race.__name__)
            assert ahead, f"{race.__name__}: the call waited for the GPU"
