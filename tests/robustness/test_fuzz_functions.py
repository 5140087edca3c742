"""Each public function, given a valid call with seeded changes, either runs both passes or refuses in words."""

import inspect
import re
from functools import partial

import pytest
import torch

import fusedops
from tests.robustness.fuzzing import SCALE, Fuzz, is_about_values, naming, refusal_of
from tests.support.accuracy import as_tuple
from tests.support.cases import CASES

_FUNCTIONS = {name: each for name in fusedops.__all__ if inspect.isfunction(each := getattr(fusedops, name))}
del _FUNCTIONS["portable_kernels"]
# Values in place of the defaults that give a mutation nothing to start from.
_SCALARS = {"activation": "gelu", "softcap": 30.0, "chunk_tokens": 4}

each_function = pytest.mark.parametrize("name", _FUNCTIONS)


def _valid_call(name):
    """(every argument by name, the names of those that are trainable)."""
    case = [case for case in CASES if case.name.partition("-")[0] == name][-1]
    inputs = case.sample(9, 16, torch.float32, "cpu")
    parameters = inspect.signature(_FUNCTIONS[name]).parameters
    arguments = {key: _SCALARS.get(key, parameter.default) for key, parameter in parameters.items()}
    trainable = {key for key, each in inputs.items() if each.requires_grad}
    return arguments | {key: each.detach() for key, each in inputs.items()}, trainable


def _both_passes(function, arguments):
    outputs = [each for each in as_tuple(function(**arguments)) if getattr(each, "requires_grad", False)]
    leaves = [each for each in arguments.values() if torch.is_tensor(each) and each.requires_grad]
    if outputs:
        try:
            torch.autograd.grad(outputs, leaves, [torch.ones_like(each) for each in outputs], allow_unused=True)
        except (ValueError, TypeError, IndexError) as error:
            raise AssertionError(f"backward refused what forward took: {error}") from error


def _refusal(name, valid, trainable, seed, device, *, numpy=False):
    fuzz = Fuzz(f"{name} {seed}", device)
    arguments = fuzz.mutate(dict(valid))
    # Python's own `if` reads a flag, and passes on the error of an object that has no truth value.
    arguments |= {key: arguments[key] is True for key, each in valid.items() if isinstance(each, bool)}
    tensors = {key: fuzz.place(each) for key, each in arguments.items() if torch.is_tensor(each)}
    if numpy and all(each.dtype != torch.bfloat16 for each in tensors.values()):
        arguments |= {key: each.numpy() for key, each in tensors.items()}
    else:
        wanted = {key for key, each in tensors.items() if key in trainable and each.is_floating_point()}
        arguments |= {key: t.detach().requires_grad_(key in wanted and fuzz.chance(0.8)) for key, t in tensors.items()}
    # compute-sanitizer keeps the Python frames of each launch, so test_leaks.py counts the GPU's references.
    watched = list(arguments.values()) if device == "cpu" else []
    message = refusal_of(partial(_both_passes, _FUNCTIONS[name], arguments), watched)
    fuzz.assert_only_outputs_changed(refused=message is not None)
    assert message is None or re.match(r"\w+: ", message), f"a refusal names no op: {message}"
    return message


@each_function
@pytest.mark.parametrize("numpy", [False, True], ids=["torch", "numpy"])
def test_on_the_cpu(name, numpy):
    valid, trainable = _valid_call(name)
    outcomes = set()
    for seed in range(100 * SCALE):
        with naming(seed):
            outcomes.add(_refusal(name, valid, trainable, seed, "cpu", numpy=numpy) is None)
    assert outcomes == {False, True}


@pytest.mark.cuda
@pytest.mark.sanitize
@each_function
def test_the_gpu_refuses_what_the_cpu_does(name):
    valid, trainable = _valid_call(name)
    for seed in range(40 * SCALE):
        with naming(seed):
            if not is_about_values(on_cpu := _refusal(name, valid, trainable, seed, "cpu")):
                assert (_refusal(name, valid, trainable, seed, "cuda") is None) == (on_cpu is None)
