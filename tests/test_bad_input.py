"""The public functions refuse bad input with an exception that names the op and the argument."""

import numpy as np
import pytest
import torch

import fusedops
from fusedops import _C
from fusedops.arrays.torch import DIRECT, DISPATCHED
from fusedops.ops.checks import check
from tests.support.ops import NORM_ROPE, NORMS, PACKED, ROPE, SWIGLU, each_of, each_op
from tests.support.refusals import assert_refused


@pytest.fixture(params=["torch", "numpy", pytest.param("cuda", marks=pytest.mark.cuda)])
def convert(request):
    """Makes a CPU tensor into the kind of array under test."""
    if request.param == "numpy":
        return lambda tensor: tensor.detach().numpy()
    return lambda tensor: tensor.cuda() if request.param == "cuda" else tensor


def assert_each_input_refused(op, convert, spoil, errors):
    inputs = op.sample(5, 8)
    for name, tensor in inputs.items():
        args = [convert(t) if torch.is_tensor(t) else t for t in {**inputs, name: spoil(tensor)}.values()]
        assert_refused(op.fused, args, name, errors)


def test_the_message_gives_the_op_the_argument_and_the_values(convert):
    args = [convert(torch.ones(2, 4096)), convert(torch.ones(4095))]
    message = assert_refused(fusedops.rms_norm, args, "weight", ValueError)
    assert message == "rms_norm: weight has 4095 columns but x has 4096"


@each_op
def test_wrong_width(op, convert):
    # x alone sets poly_norm's width, so that any is right.
    inputs = op.sample(5, 8)
    for name in op.parameters if op.name == "poly_norm" else inputs:
        spoiled = {**inputs, name: torch.ones(*inputs[name].shape[:-1], 11)}
        assert_refused(op.fused, [convert(tensor) for tensor in spoiled.values()], name, ValueError)


@each_op
def test_nothing_is_broadcast(op, convert):
    inputs = op.sample(5, 8)
    for name in inputs.keys() & {"up", "residual", "k"}:
        spoiled = {**inputs, name: inputs[name][:1]}
        assert_refused(op.fused, [convert(tensor) for tensor in spoiled.values()], name, ValueError)
    for name in op.parameters:
        spoiled = {**inputs, name: inputs[name].expand(5, 1, *inputs[name].shape)}
        assert_refused(op.fused, [convert(tensor) for tensor in spoiled.values()], name, ValueError)


@each_op
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.bool, torch.complex64], ids=str)
def test_unsupported_dtype(op, convert, dtype):
    assert_each_input_refused(op, convert, lambda tensor: tensor.detach().to(dtype), TypeError)


@each_of([SWIGLU, ROPE, NORM_ROPE])
def test_dtypes_that_must_agree(op, convert):
    assert_each_input_refused(op, convert, lambda tensor: tensor.half(), TypeError)


@each_op
@pytest.mark.parametrize("value", [[1.0, 2.0], "text", 2.0], ids=lambda value: type(value).__name__)
def test_not_an_array(op, convert, value):
    assert_each_input_refused(op, convert, lambda tensor: value, TypeError)


@each_op
def test_none_for_the_first_input(op, convert):
    (name, _), *rest = op.sample(5, 8).items()
    assert_refused(op.fused, [None, *(convert(tensor) for _, tensor in rest)], name, TypeError)


@each_op
def test_arrays_of_two_libraries(op):
    """NumPy's results could carry no gradient back to a tensor."""
    inputs = op.sample(5, 8)
    arrays = {name: tensor.detach().numpy() for name, tensor in inputs.items()}
    for name in list(inputs)[1:]:
        assert_refused(op.fused, list({**inputs, name: arrays[name]}.values()), name, TypeError)
        assert_refused(op.fused, list({**arrays, name: inputs[name]}.values()), name, TypeError)


@each_of(NORMS)
def test_bad_eps_and_a_scalar_x(op, convert):
    args = [convert(tensor) for tensor in op.sample(5, 8).values()]
    for eps, error in ((-1.0, ValueError), (np.nan, ValueError), (None, TypeError), ("1e-6", TypeError)):
        assert_refused(op.fused, args, "eps", error, eps=eps)
    assert_refused(op.fused, [convert(torch.ones(())), *args[1:]], "x", ValueError)


def test_unknown_activation(convert):
    gate = convert(torch.ones(5, 8))
    assert "silu" in assert_refused(fusedops.gated_activation, [gate, gate, "tanh"], "activation", ValueError)
    assert_refused(fusedops.gated_activation, [gate, gate, None], "activation", TypeError)
    assert_refused(PACKED.fused, [gate, "tanh"], "activation", ValueError)


def test_packed_needs_a_last_dimension(convert):
    assert_refused(PACKED.fused, [convert(torch.ones(()))], "gate_up", ValueError)


@pytest.mark.parametrize(
    ("shapes", "name"),
    [
        ({"q": (3, 5, 8)}, "q"),
        ({"k": (2, 1, 6, 8)}, "k"),
        ({"cos": (6, 8), "sin": (6, 8)}, "cos"),
        ({"cos": (3, 5, 8), "sin": (3, 5, 8)}, "cos"),
        ({"cos": (5, 7), "sin": (5, 7)}, "cos"),
        ({"cos": (5, 10), "sin": (5, 10)}, "cos"),
        ({"cos": (8,), "sin": (8,)}, "cos"),
        ({"cos": (1, 1, 5, 8), "sin": (1, 1, 5, 8)}, "cos"),
        ({"sin": (2, 5, 8)}, "sin"),
    ],
    ids=str,
)
def test_rope_shapes(convert, shapes, name):
    inputs = ROPE.sample(5, 8) | {key: torch.ones(shape) for key, shape in shapes.items()}
    assert_refused(fusedops.rope, [convert(tensor) for tensor in inputs.values()], name, ValueError)


@pytest.mark.parametrize("unsqueeze_dim", [0, 3, 1.5])
def test_rope_unsqueeze_dim(convert, unsqueeze_dim):
    args = [convert(tensor) for tensor in ROPE.sample(5, 8).values()]
    assert_refused(fusedops.rope, args, "unsqueeze_dim", unsqueeze_dim=unsqueeze_dim)


def test_a_sparse_tensor():
    assert_refused(fusedops.rms_norm, [torch.eye(4).to_sparse(), None], "x")


def test_a_meta_tensor_gets_one_line():
    """torch's own message goes on with a C++ stack trace."""
    assert "\n" not in assert_refused(fusedops.rms_norm, [torch.empty(2, 4, device="meta"), None], "x")


def _arguments_for(table):
    """Valid ones for an op's own table, by name. Sizes are 4, but for those that hold both gate and up."""
    doubled = {"gate_up": "outputs", "gate_up_bias": "outputs", "gate_up_weight": "rows"}

    def make(name, role, letter, dims):
        if not letter:
            return dims.split()[0] if role == "choice" else role == "real" and 1.0
        shape = [8 if doubled.get(name) == dim else 4 for dim in dims.split()]
        return torch.zeros(shape, dtype=torch.int64 if letter in "im" else torch.float32)

    return {row[0]: make(*row) for row in _C.CHECKS[table]}


@pytest.mark.parametrize("backend", [DIRECT, DISPATCHED], ids=["eager", "traced"])
@pytest.mark.parametrize("table", sorted(_C.CHECKS))
def test_an_op_s_own_table_holds_under_a_tracer_too(table, backend):
    good = _arguments_for(table)
    check(backend, table, *good.values())
    for name, _, letter, dims in (row for row in _C.CHECKS[table] if row[2]):
        faults = [(1.0, TypeError), (good[name].new_zeros(()), ValueError)]
        for at, dim in enumerate(dims.split()):
            if sum(dim in row[3].split() for row in _C.CHECKS[table]) > 1:
                faults.append((good[name].narrow(at, 0, 2), ValueError))
        if letter == "f" or (letter in "TU" and sum(row[2] == letter for row in _C.CHECKS[table]) > 1):
            faults.append((good[name].half(), TypeError))
        for value, error in faults:
            message = assert_refused(check, [backend, table, *(good | {name: value}).values()], name, error)
            assert message.startswith(f"{table.removesuffix('_backward')}: ")


def test_compiled_experts_refuse_a_routing_of_other_tokens():
    """No kernel would: each sees only x or only the routing."""
    x, gate_up, down = torch.ones(5, 8), torch.ones(2, 8, 8), torch.ones(2, 8, 4)
    compiled = torch.compile(fusedops.moe_experts, backend="eager")
    with pytest.raises(ValueError, match="moe_experts: top_k_index has 3 tokens but x has 5"):
        compiled(x, gate_up, down, torch.zeros(3, 1, dtype=torch.int64), torch.ones(3, 1))
