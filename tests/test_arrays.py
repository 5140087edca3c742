"""The array API: NumPy and CuPy, forward and explicit backward, with no torch."""

import subprocess
import sys
import textwrap

import ml_dtypes
import numpy as np
import pytest
import torch

import fusedops
from fusedops.ops import add_rms_norm, gated_activation, layer_norm, norm_rope, poly_norm, rms_norm, rope, swiglu
from tests.support.accuracy import as_tuple, assert_results_accurate, assert_same_results, run
from tests.support.ops import LAYER_NORM, RMS_NORM, SIZES, each_dtype, each_op, each_size, random_grads


def _add_rms_norm_backward(dy, dsum, x, residual, weight):
    dx, dweight = add_rms_norm.backward(dy, dsum, add_rms_norm.forward(x, residual, weight)[1], weight, 1e-6)
    return dx, dx, dweight


# Each takes the incoming gradients and then the inputs, and returns the trainable inputs' gradients.
BACKWARD = {
    "swiglu": swiglu.backward,
    "gelu_tanh": lambda *arrays: gated_activation.backward(*arrays, "gelu_tanh"),
    "packed_gated_activation": lambda *arrays: gated_activation.backward_packed(*arrays, "silu"),
    "rope": lambda dq, dk, q, k, cos, sin: rope.backward(dq, dk, cos, sin),
    "norm_rope": norm_rope.backward,
    "rms_norm": lambda *arrays: rms_norm.backward(*arrays, 1e-6),
    "add_rms_norm": _add_rms_norm_backward,
    "layer_norm": lambda *arrays: layer_norm.backward(*arrays, 1e-5),
    "poly_norm": lambda *arrays: poly_norm.backward(*arrays, 1e-6),
}


def to_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.detach().numpy()


def from_numpy(array):
    assert type(array) is np.ndarray
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def run_on_arrays(op, inputs, grads, export, restore):
    arrays = [export(tensor) for tensor in inputs.values()]
    outputs = as_tuple(op.fused(*arrays))
    gradients = as_tuple(BACKWARD[op.name](*map(export, grads), *arrays))
    names = [f"out{index}" for index in range(len(outputs))] + [f"d{n}" for n, t in inputs.items() if t.requires_grad]
    return {name: restore(array) for name, array in zip(names, outputs + gradients, strict=True)}


@each_op
@each_dtype
@each_size
def test_numpy(op, dtype, size):
    inputs = op.sample(*size, dtype)
    grads = random_grads(op, inputs)
    assert_results_accurate(op, run_on_arrays(op, inputs, grads, to_numpy, from_numpy), inputs, grads)


def _reversed_in_memory(tensor):
    array = to_numpy(tensor)
    return np.flip(np.flip(array).copy()) if array.ndim else array


@each_op
@pytest.mark.parametrize(
    "export",
    [_reversed_in_memory, lambda t: to_numpy(t).copy(order="F"), lambda t: np.broadcast_to(to_numpy(t), t.shape)],
    ids=["negative_strides", "fortran_order", "read_only"],
)
def test_numpy_layouts(op, export):
    inputs = op.sample(*SIZES["fast"])
    grads = random_grads(op, inputs)
    assert_results_accurate(op, run_on_arrays(op, inputs, grads, export, from_numpy), inputs, grads)


def test_numpy_promotes_as_torch_does():
    """NumPy itself has no common type for bfloat16 and float16."""
    inputs = {**RMS_NORM.sample(7, 10, torch.bfloat16), "weight": torch.randn(10).half().requires_grad_()}
    grads = random_grads(RMS_NORM, inputs)
    assert_results_accurate(RMS_NORM, run_on_arrays(RMS_NORM, inputs, grads, to_numpy, from_numpy), inputs, grads)


@pytest.mark.parametrize(
    "needed", [(True, False, False), (False, True, False), (False, False, True), (False,) * 3], ids=str
)
def test_a_gradient_that_is_not_needed_is_none(needed):
    x, weight, bias = map(to_numpy, LAYER_NORM.sample(7, 10).values())
    everything = layer_norm.backward(x[::-1], x, weight, bias, 1e-5)
    some = layer_norm.backward(x[::-1], x, weight, bias, 1e-5, needed=needed)
    for wanted, gradient, expected in zip(needed, some, everything, strict=True):
        np.testing.assert_array_equal(gradient, expected if wanted else None)


def run_python(source):
    subprocess.run([sys.executable, "-c", textwrap.dedent(source)], check=True)


def test_import_does_not_import_torch():
    run_python("import sys, fusedops; assert 'torch' not in sys.modules")


def test_numpy_is_the_only_package_needed():
    run_python("""
        import sys
        sys.modules.update(dict.fromkeys(["torch", "transformers", "ml_dtypes", "cupy"]))  # None blocks an import.
        import numpy as np
        import fusedops
        from fusedops.ops import add_rms_norm, gated_activation, layer_norm, poly_norm, rms_norm, rope, swiglu

        def expect(actual, values):
            np.testing.assert_allclose(actual, values, atol=2e-6)

        x, dy, one, zero = (np.array(v, np.float32) for v in ([3, 4], [1, 0], [1, 1], [0, 0]))
        expect(fusedops.swiglu(one, one), 0.731059)
        expect(sum(swiglu.backward(one, one, one)), 1.658729)
        expect(fusedops.gated_activation(x, None, "relu2"), [9, 16])
        expect(gated_activation.backward(dy, x, None, "relu2")[0], [6, 0])
        expect(fusedops.rms_norm(x, one, 0.0), [0.848528, 1.131371])
        expect(rms_norm.backward(dy, x, one, 0.0)[0], [0.181019, -0.135765])
        expect(fusedops.add_rms_norm(x, one, one)[1], [4, 5])
        expect(add_rms_norm.backward(dy, dy, x, one, 0.0)[0], [1.181019, -0.135765])
        expect(fusedops.layer_norm(x, one, one, 0.0), [0, 2])
        expect(layer_norm.backward(dy, x, one, one, 0.0)[1], [-1, 0])
        weight, bias = np.array([0, 0, 1], np.float32), np.ones((), np.float32)
        expect(fusedops.poly_norm(x, weight, bias, 0.0), [1.848528, 2.131371])
        expect(poly_norm.backward(dy, x, weight, bias, 0.0)[0], [0.181019, -0.135765])
        q = x.reshape(1, 1, 1, 2)
        expect(fusedops.rope(q, q, zero[None], one[None])[0].ravel(), [-4, 3])
        expect(rope.backward(q, q, zero[None], one[None])[1].ravel(), [4, -3])
    """)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.cuda
@each_op
@each_size
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
def test_cupy(cupy, op, size, dtype):
    def restore(array):
        assert type(array) is cupy.ndarray
        return torch.from_dlpack(array)

    inputs = op.sample(*size, dtype, "cuda")
    grads = random_grads(op, inputs)
    ours = run_on_arrays(op, inputs, grads, lambda tensor: cupy.from_dlpack(tensor.detach()), restore)
    assert_results_accurate(op, ours, inputs, grads)


@pytest.mark.cuda
def test_cupy_s_current_stream_is_used(cupy):
    inputs = RMS_NORM.sample(*SIZES["fast"], device="cuda")
    expected = run(fusedops.rms_norm, inputs, [None])
    late = torch.zeros_like(inputs["x"])
    x, weight = (cupy.from_dlpack(tensor.detach()) for tensor in (late, inputs["weight"]))
    torch.cuda.synchronize()

    stream = cupy.cuda.Stream(non_blocking=True)
    with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        fusedops.rms_norm(x, weight)  # Fills this stream's memory pool: a fresh allocation could synchronise.
        torch.cuda._sleep(20_000_000)  # About 10 ms, in which a kernel on another stream would read zeros.
        late.copy_(inputs["x"].detach())
        y = fusedops.rms_norm(x, weight)
    stream.synchronize()
    assert_same_results({"out0": torch.from_dlpack(y)}, expected)
