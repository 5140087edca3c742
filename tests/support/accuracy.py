"""The one accuracy test, and the means to put an op through it."""

import contextlib

import torch

_FP32_EPS = torch.finfo(torch.float32).eps
_MEASURES = {"norm": torch.linalg.vector_norm, "worst element": lambda values: values.abs().max()}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def assert_accurate(ours, eager, exact, terms=None, *, name="result"):
    """Our error against `exact` (float64) is at most twice eager's plus a floor, as a norm and at the worst element.

    The floor is eps(dtype) times the size of `exact`. For a reduction it adds eps(fp32) times the size of `terms`,
    which holds, for each element, the sum of the magnitudes of what was summed. There is no tolerance to pass in.

    Ours may be NaN or infinite only where eager's or the rounded exact result is the same, and may be finite only
    where the exact result is.
    """
    assert ours.shape == eager.shape, f"{name}: shape {tuple(ours.shape)}, but eager's is {tuple(eager.shape)}"
    assert ours.dtype == eager.dtype, f"{name}: {ours.dtype}, but eager's is {eager.dtype}"
    assert exact.dtype == torch.float64, f"{name}: the reference is {exact.dtype}"
    if ours.numel() == 0:
        return

    our_error, eager_error = ours - exact, eager - exact
    terms = exact.new_zeros(()) if terms is None else terms.expand_as(exact)
    if not (our_error.sum() + eager_error.sum()).isfinite():
        finite = ours.isfinite()
        excused = _same_value(ours, eager) | _same_value(ours, exact.to(ours.dtype))
        wrong = ~(excused | (finite & exact.isfinite()))
        assert not wrong.any(), f"{name}: {_first_mismatch(wrong, ours, exact)}"
        our_error, eager_error, exact, terms = (
            torch.where(finite & values.isfinite(), values, 0) for values in (our_error, eager_error, exact, terms)
        )

    for label, measure in _MEASURES.items():
        floor = (torch.finfo(ours.dtype).eps * measure(exact) + _FP32_EPS * measure(terms)).item()
        error, yardstick = measure(our_error).item(), measure(eager_error).item()
        assert error <= 2 * yardstick + floor, (
            f"{name} ({ours.dtype}, {tuple(ours.shape)}), {label}: "
            f"error {error:.3e} exceeds twice eager's {yardstick:.3e} plus the floor {floor:.3e}"
        )


def assert_same_bits(ours, expected, *, name="result"):
    """Equal bit for bit, the sign of zero included. One NaN is as good as another."""
    assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype), f"{name}: another shape or dtype"
    ours, expected = (tensor.detach().resolve_neg() for tensor in (ours, expected))
    integer = _INTEGERS[ours.element_size()]
    wrong = (ours.view(integer) != expected.view(integer)) & ~(ours.isnan() & expected.isnan())
    assert not wrong.any(), f"{name}: {_first_mismatch(wrong, ours, expected)}"


def assert_same_results(ours, expected):
    assert ours.keys() == expected.keys()
    for name in ours:
        assert_same_bits(ours[name], expected[name], name=name)


def assert_allclose(ours, expected, atol, rtol):
    """For the published tolerances of the reference cases, beside the accuracy test and never in place of it."""
    for name in ours:
        actual, wanted = ours[name].float(), expected[name].float()
        wrong = ~((actual - wanted).abs_() <= wanted.abs().mul_(rtol).add_(atol))
        assert not wrong.any(), f"{name}: {_first_mismatch(wrong, actual, wanted)}"


def assert_values(tensor, values):
    """Each row of an fp32 tensor repeats `values`, which were worked out to six decimals."""
    expected = torch.tensor(values, dtype=torch.float32).flatten()
    actual = tensor.detach().cpu().reshape(-1, len(expected))
    torch.testing.assert_close(actual, expected.expand_as(actual), atol=2e-6, rtol=0)


def _same_value(a, b):
    return (a == b) | (a.isnan() & b.isnan())


def _first_mismatch(wrong, ours, expected):
    index = tuple(wrong.nonzero()[0].tolist())
    count = f"{wrong.sum().item()} of {wrong.numel()} wrong"
    return f"{count}, first at {index}: {ours[index].item()!r} for {expected[index].item()!r}"


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def run(function, inputs, grads, *, context=contextlib.nullcontext, **options):
    """Forward within `context()`, then backward. Returns "out0", "out1"... and "d<name>" for each trainable input.

    `inputs` maps names to the positional tensors (or None); `grads` has one tensor for each output, or None for an
    output that the loss does not use.
    """
    leaves = {name: t if t is None else t.detach().requires_grad_(t.requires_grad) for name, t in inputs.items()}
    with context():
        outputs = as_tuple(function(*leaves.values(), **options))
    results = {f"out{index}": output.detach() for index, output in enumerate(outputs)}

    trainable = {f"d{name}": t for name, t in leaves.items() if t is not None and t.requires_grad}
    used = [(y, dy) for y, dy in zip(outputs, grads, strict=True) if dy is not None and y.requires_grad]
    if used:
        ys, dys = zip(*used, strict=True)
        gradients = torch.autograd.grad(ys, list(trainable.values()), dys, materialize_grads=True)
        results.update(zip(trainable, gradients, strict=True))
    return results


def _exactly(tensor):
    if tensor is None or not tensor.is_floating_point():
        return tensor
    return tensor.detach().double().requires_grad_(tensor.requires_grad)


def assert_results_accurate(op, results, inputs, grads, *, context=contextlib.nullcontext, **options):
    """Holds each of `results`, as `run` names them, to the accuracy test. Returns eager's and the exact results."""
    eager = run(op.reference, inputs, grads, context=context, **options)
    inputs, grads = {name: _exactly(t) for name, t in inputs.items()}, [_exactly(grad) for grad in grads]
    exact = run(op.reference, inputs, grads, **options)
    with torch.no_grad():
        terms = op.terms(grads, *inputs.values(), **options)
    assert results.keys() == eager.keys()
    for name, result in results.items():
        assert_accurate(result, eager[name], exact[name], terms.get(name), name=name)
    return eager, exact
