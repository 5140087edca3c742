"""Every op on NumPy, CuPy and JAX arrays, forward and explicit backward."""

import inspect
import itertools
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import fusedops
from fusedops import ops
from tests.support.array_cases import CASES, ON_GPU, Drawn, device_of, each_case, each_library, from_numpy, to_numpy
from tests.support.array_steps import BACKWARD, FORWARD, give, step, step_on
from tests.support.ops import DTYPES, LAYER_NORM, SIZES, each_dtype, random_grads


def test_every_public_op_has_a_case():
    public = {name for name in fusedops.__all__ if inspect.isfunction(getattr(fusedops, name))} - {"portable_kernels"}
    assert public == BACKWARD.keys() == {case.name.partition("-")[0] for case in CASES}


@each_library("numpy", "jax-cpu", "cupy")  # JAX on the GPU is slow to start, so the next test has all of its cases.
@each_case
@each_dtype
def test_accuracy(library, case, dtype):
    device = device_of(library)
    for size in [SIZES["fast"]] if library == "jax-cpu" else SIZES.values():
        drawn = case.draw(dtype, device, size)
        drawn.assert_accurate(step_on(library, *drawn.arguments()))


ALONE = """
import pickle, sys
library, path, *blocked = sys.argv[1:]
sys.modules.update(dict.fromkeys(blocked))  # None blocks an import.
from tests.support.array_steps import step_on
with open(path, "rb") as file:
    results = [step_on(library, *arguments) for arguments in pickle.load(file)]
with open(path, "wb") as file:
    pickle.dump(results, file)
"""


@each_library("numpy", "jax-cpu", *ON_GPU)
def test_no_other_library_is_needed(library, tmp_path):
    device, path = device_of(library), tmp_path / "arrays"
    blocked = {"torch", "transformers", "cupy", "jax"} - {library.partition("-")[0]}
    blocked |= {"ml_dtypes"} if library == "numpy" else set()
    dtypes, size = (DTYPES, SIZES["fast"]) if device == "cuda" else (DTYPES[:1], SIZES["small"])
    draws = [case.draw(dtype, device, size) for case in CASES for dtype in dtypes]
    path.write_bytes(pickle.dumps([drawn.arguments() for drawn in draws]))
    subprocess.run([sys.executable, "-c", ALONE, library, path, *blocked], check=True, cwd=Path(__file__).parents[1])
    for drawn, results in zip(draws, pickle.loads(path.read_bytes()), strict=True):
        drawn.assert_accurate(results)


def test_import_does_not_import_torch_or_jax():
    source = "import sys, fusedops; assert not {'torch', 'jax', 'cupy'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", source], check=True)


LAYOUTS = {
    "negative_strides": lambda array: np.flip(np.flip(array).copy()) if array.ndim else array,
    "fortran_order": lambda array: array.copy(order="F"),
    "read_only": lambda array: np.broadcast_to(array, array.shape),
}


@each_case
@pytest.mark.parametrize("layout", LAYOUTS)
def test_numpy_layouts(case, layout):
    drawn = case.draw()
    drawn.assert_accurate(step(*drawn.arguments(lambda tensor: LAYOUTS[layout](to_numpy(tensor)))))


@pytest.mark.cuda
def test_cupy_arrays_in_fortran_order():
    cupy = pytest.importorskip("cupy")
    for case in CASES:
        drawn = case.draw(device="cuda")
        results = step(*drawn.arguments(lambda tensor: give("cupy", to_numpy(tensor).T).T))
        assert all(type(each) is cupy.ndarray for each in results)
        drawn.assert_accurate(results, torch.from_dlpack)


@each_library("numpy", "jax-cpu")
def test_promotion_is_torch_s(library):
    """NumPy itself has no common type for bfloat16 and float16."""
    (case,) = (case for case in CASES if case.name == "rms_norm")
    inputs = case.sample(7, 10, torch.bfloat16) | {"weight": torch.randn(10).half().requires_grad_()}
    drawn = Drawn(case, inputs, random_grads(case.op, inputs))
    drawn.assert_accurate(step_on(library, *drawn.arguments()))


@each_library("numpy", "jax-cpu")
@pytest.mark.parametrize(
    "needed", [(True, False, False), (False, True, False), (False, False, True), (False,) * 3], ids=str
)
def test_a_gradient_that_is_not_needed_is_none(library, needed):
    x, weight, bias = (give(library, to_numpy(tensor)) for tensor in LAYER_NORM.sample(7, 10).values())
    everything = ops.layer_norm.backward(x[::-1], x, weight, bias, 1e-5)
    some = ops.layer_norm.backward(x[::-1], x, weight, bias, 1e-5, needed=needed)
    for wanted, gradient, expected in zip(needed, some, everything, strict=True):
        np.testing.assert_array_equal(gradient, expected if wanted else None)


def assert_mixes_refused(case, ours, theirs):
    name, inputs, grads, options = case.draw(size=SIZES["small"]).arguments()
    # RoPE's backward pass takes neither q nor k, and grouped_linear's no bias.
    unused = {"rope": (2, 3), "grouped_linear": (4,)}.get(name, ())
    for function, arrays, skipped in ((FORWARD[name], inputs, ()), (BACKWARD[name], grads + inputs, unused)):
        for odd in set(range(len(arrays))) - set(skipped) if len(arrays) > 1 else ():
            mixed = [(theirs if index == odd else ours)(array) for index, array in enumerate(arrays)]
            with pytest.raises((TypeError, ValueError), match=r"different librar|is on (device )?(cpu|cuda)"):
                function(*mixed, **options)


@each_case
def test_arrays_of_two_libraries_are_refused(case):
    for ours, theirs in itertools.permutations((from_numpy, np.array, partial(give, "jax-cpu")), 2):
        assert_mixes_refused(case, ours, theirs)


@pytest.mark.cuda
def test_cupy_arrays_among_others_are_refused():
    pytest.importorskip("cupy")
    for case, other in itertools.product(CASES, (np.array, lambda array: from_numpy(array).cuda())):
        assert_mixes_refused(case, partial(give, "cupy"), other)
        assert_mixes_refused(case, other, partial(give, "cupy"))
