"""What is particular to JAX's arrays: they are immutable, and may be traced, sharded, donated or deleted."""

import gc

import numpy as np
import pytest
import torch

import fusedops
from fusedops import _C, ops
from tests.support.array_cases import each_case
from tests.support.array_steps import give, step
from tests.support.ops import SIZES

X = np.arange(24, dtype=np.float32).reshape(4, 6)
WEIGHT = np.linspace(1, 2, 6, dtype=np.float32)


@pytest.fixture
def jax():
    """Not at collection, which would cost every worker the import."""
    import jax

    return jax


@pytest.fixture
def x():
    return give("jax-cpu", X)


@pytest.fixture
def weight():
    return give("jax-cpu", WEIGHT)


def assert_normed(y):
    np.testing.assert_array_equal(y, fusedops.rms_norm(X, WEIGHT))


def test_tracers_are_refused(jax, x, weight):
    def loss(x, weight):
        return fusedops.rms_norm(x, weight).sum()

    for name, traced in (("x", jax.jit(loss)), ("x", jax.vmap(loss, (0, None))), ("weight", jax.grad(loss, 1))):
        with pytest.raises(TypeError, match=rf"rms_norm: {name} is a JAX tracer.*not under jit, grad or vmap"):
            traced(x, weight)
    with pytest.raises(TypeError, match="rms_norm: JAX is tracing this call"):
        jax.jit(lambda: loss(x, weight))()


def test_arrays_that_cannot_be_read_are_refused(jax, x, weight):
    devices = jax.devices("cpu")
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "rows"), jax.sharding.PartitionSpec("rows"))
    with pytest.raises(ValueError, match="rms_norm: x is sharded over 2 devices"):
        fusedops.rms_norm(jax.device_put(X, sharding), weight)
    with pytest.raises(ValueError, match=r"rms_norm: weight is on device .* but x is on"):
        fusedops.rms_norm(x, jax.device_put(WEIGHT, devices[1]))
    with pytest.raises(TypeError, match="rms_norm: x has the unsupported dtype key"):
        fusedops.rms_norm(jax.random.key(0), weight)
    with pytest.raises(TypeError, match="rms_norm: x has the unsupported dtype int4"):
        fusedops.rms_norm(x.astype("int4"), weight)
    weight.delete()
    with pytest.raises(ValueError, match="rms_norm: weight has been deleted"):
        fusedops.rms_norm(x, weight)


@pytest.mark.parametrize("library", ["jax-cpu", "numpy"])
def test_options_that_are_arrays_are_read_by_value(library, x, weight):
    no, eps, needed = (give(library, each) for each in (False, np.float32(0.5), [False, True]))
    q, table = X.reshape(1, 1, 4, 6), np.cos(X)
    rotated = fusedops.rope(*(give("jax-cpu", each) for each in (q, q, table, table)), interleaved=no)
    np.testing.assert_array_equal(rotated, fusedops.rope(q, q, table, table))
    np.testing.assert_array_equal(fusedops.rms_norm(x, weight, eps), fusedops.rms_norm(X, WEIGHT, 0.5))
    dx, dweight = ops.rms_norm.backward(x, x, weight, needed=needed)
    assert dx is None
    np.testing.assert_array_equal(dweight, ops.rms_norm.backward(X, X, WEIGHT)[1])


def test_an_option_is_not_differentiated(jax, x, weight):
    with pytest.raises(TypeError, match=r"rms_norm: eps .*[Tt]racer"):
        jax.grad(lambda eps: fusedops.rms_norm(x, weight, eps).sum())(0.5)


def test_nothing_is_added_to_a_main_grad(x):
    weight, offsets = give("jax-cpu", np.ones((1, 6, 6), np.float32)), give("jax-cpu", np.array([4], np.int32))
    with pytest.raises(TypeError, match=r"main_grad .* immutable"):
        ops.grouped_linear.backward(x, x, weight, offsets, main_grad=weight)


def test_results_are_on_the_inputs_device(jax):
    second = jax.devices("cpu")[1]
    y = fusedops.rms_norm(*jax.device_put((X, WEIGHT), second))
    assert y.devices() == {second}
    assert_normed(y)


def test_another_layout_in_memory(jax, weight):
    x = jax.dlpack.from_dlpack(torch.tensor(X.T).contiguous().T)
    assert not np.from_dlpack(x).flags.c_contiguous
    assert_normed(fusedops.rms_norm(x, weight))


@pytest.mark.parametrize("setting", ["disable_jit", "debug_nans", "ensure_compile_time_eval"])
def test_each_result_has_memory_of_its_own(jax, setting):
    logits, first, second = (give("jax-cpu", each) for each in (X[:1], np.int32([0]), np.int32([5])))
    with getattr(jax, setting)():
        losses = [fusedops.cross_entropy(logits, labels) for labels in (first, second)]
    np.testing.assert_allclose(losses, [5.456193, 0.456193], atol=2e-6)


@pytest.mark.filterwarnings("error")
def test_the_result_is_the_memory_that_the_kernel_wrote(monkeypatch, x, weight):
    written, kernel = [], _C.add_rms_norm_forward
    monkeypatch.setattr(_C, "add_rms_norm_forward", lambda *given: (written.extend(given[3:5]), kernel(*given)))
    results = fusedops.add_rms_norm(x, x, weight)
    assert [each.unsafe_buffer_pointer() for each in results] == [each.address for each in written]


@pytest.mark.filterwarnings("error")
def test_inputs_and_results_can_be_donated(jax, x, weight):
    x = x + 0  # `device_put` may have borrowed NumPy's memory.
    y = fusedops.rms_norm(x, weight)
    negated = jax.jit(lambda *arrays: [-each for each in arrays], donate_argnums=(0, 1))(x, y)
    assert x.is_deleted() and y.is_deleted()
    assert_normed(-negated[1])


def test_no_memory_waits_for_the_garbage_collector(jax, x, weight):
    def calls():
        ops.rms_norm.backward(x + 1, x, weight)
        try:
            fusedops.rms_norm(x + 1, x)
        except ValueError as error:
            return str(error)

    def held():
        """JAX itself lets go of the last token, of one element, at its next call."""
        return sum(array.size > 1 for array in jax.live_arrays("cpu"))

    assert calls().startswith("rms_norm: weight")
    gc.collect()
    gc.disable()
    try:
        before = held()
        calls()
        assert held() == before
    finally:
        gc.enable()


@each_case
@pytest.mark.filterwarnings("error")
def test_no_tokens(case):
    name, inputs, grads, options = case.draw(size=(0, SIZES["small"][1])).arguments()
    ours = step(name, *([give("jax-cpu", array) for array in each] for each in (inputs, grads)), options)
    for array, expected in zip(ours, step(name, inputs, grads, options), strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)
