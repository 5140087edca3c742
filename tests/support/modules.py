"""The accuracy test for a module that stands in for another."""

import contextlib

import torch

from tests.support.accuracy import assert_results_accurate
from tests.support.ops import Checked, Op, flat_results, random_grads
from tests.support.terms import none


def check_module(ours, theirs, x, *, terms=none, context=contextlib.nullcontext):
    """`ours` is called as a user would call it. `theirs`, given the same parameters, is the reference.

    So `theirs` must compute in float64 when it is given float64.
    """
    parameters = dict(ours.named_parameters())
    assert parameters.keys() == dict(theirs.named_parameters()).keys()

    def reference(x, *values):
        return torch.func.functional_call(theirs, dict(zip(parameters, values, strict=True)), (x,))

    op, inputs = Op(type(ours).__name__, ours, reference, terms), {"x": x, **parameters}
    grads = random_grads(op, inputs, context=context)
    with context():
        output = ours(x)
    results = flat_results(output, inputs, grads)
    return Checked(results, *assert_results_accurate(op, results, inputs, grads, context=context))
