"""Each raw kernel, given a valid call with seeded changes, either stays within its outputs or refuses in words."""

import itertools
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fusedops import _C
from tests.robustness.fuzzing import SCALE, Fuzz, is_about_values, naming, refusal_of
from tests.support.kernel_calls import INPUTS, OUTPUTS, each_kernel, valid_calls
from tests.support.ops import DTYPES
from tests.support.producers import Described, Exchanging, Raising, RaisingInExchange, SilentlyFailing

_DESCRIBABLE = (*DTYPES, torch.int32, torch.int64, torch.uint8)


def _listed(fuzz, values, written):
    """In one of the forms of csrc/kernel.h, with a batch that may make no sense."""
    if fuzz.chance(0.5):
        return [fuzz.place(part, written=written) for part in values.split(fuzz.choice((1, 1, 2)))]
    batch = len(values) if fuzz.chance(0.6) else fuzz.choice((0, -1, 1, 3, 2**62, 2**64, None, 1.5))
    return [fuzz.place(values.flatten(0, 1), written=written)], batch, fuzz.chance(0.2)


def _arguments(fuzz, kernel):
    roles = {name: role for name, role, _, _ in _C.KERNELS[kernel]}
    valid = tree_map_only(torch.Tensor, torch.Tensor.detach, dict(zip(roles, valid_calls()[kernel], strict=True)))
    arguments = fuzz.mutate(valid)
    for name, value in arguments.items():
        if torch.is_tensor(value):
            written = roles[name] in OUTPUTS
            as_list = "list" in roles[name] and value.ndim > 1 and len(value) < 40 and fuzz.chance(0.4)
            arguments[name] = _listed(fuzz, value, written) if as_list else fuzz.place(value, written=written)
    return list(arguments.values())


def _lies(tensor):
    """Fields that no array can have."""
    *leading, last = tensor.shape or (1,)
    ones = (1,) * len(leading)
    lies = [{"ndim": rank} for rank in (-1, 65, 2**31 - 1)] + [{"ndim": 2, "shape": None}]
    lies += [{"shape": (*leading, size), "strides": None} for size in (-1, -last - 1, 2**57, 2**63 - 1, -(2**63))]
    lies += [{"shape": (*leading, 4), "strides": (*ones, stride)} for stride in (2**56, -(2**63), 2**63 - 1)]
    lies += [{"code": 3}, {"code": 6}, {"code": 255}, {"bits": 0}, {"bits": 4}, {"bits": 255}, {"lanes": 0}]
    lies += [{"device_type": kind} for kind in (0, -1, 4, 8, 2**31 - 1)] + [{"device_type": 2, "device_id": -1}]
    lies += [{"lanes": 2}, {"byte_offset": 2**63}, {"byte_offset": 2**64 - 8}]
    return lies + [{"data": None}] * (tensor.numel() > 0)


def _reversed(kind, tensor):
    """The same memory, walked backwards."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    strides = tuple(-stride for stride in tensor.stride())
    return kind(tensor, strides=strides, byte_offset=max(last, 0) * tensor.itemsize)


def _through_a_producer(fuzz, arguments, kernel):
    """(the arguments as one library's arrays, whether one of them is unreadable)."""
    kind = fuzz.choice((torch, "numpy", Described, Exchanging))
    dtypes = {each.dtype for each in tree_leaves(arguments) if torch.is_tensor(each)}
    if kind == "numpy" and torch.bfloat16 not in dtypes:
        return tree_map_only(torch.Tensor, torch.Tensor.numpy, arguments), False
    if kind in (torch, "numpy") or not dtypes.issubset(_DESCRIBABLE):
        return arguments, False
    given = tree_map_only(torch.Tensor, lambda t: _reversed(kind, t) if fuzz.chance(0.1) else kind(t), arguments)
    arrays = [index for index, row in enumerate(_C.KERNELS[kernel]) if row[1] in INPUTS + OUTPUTS]
    if not torch.is_tensor(tensor := arguments[index := fuzz.choice(arrays)]) or fuzz.chance(0.6):
        return given, False
    error = fuzz.choice((BufferError, RuntimeError, TypeError, StopIteration, KeyError))
    if fuzz.chance(0.8):
        given[index] = kind(tensor, **fuzz.choice(_lies(tensor)))
    elif kind is Described:
        given[index] = fuzz.choice((Raising(tensor, error), kind(tensor, major=fuzz.choice((0, 2, 2**32 - 1)))))
    else:
        given[index] = fuzz.choice((RaisingInExchange(tensor, error), SilentlyFailing(tensor)))
    return given, True


def _refusal(fuzz, kernel, arguments):
    leaves = tree_leaves(arguments)
    message = refusal_of(lambda: getattr(_C, kernel)(*arguments), [*arguments, *leaves])
    fuzz.assert_only_outputs_changed(refused=message is not None)
    assert not any(each.exports.value for each in leaves if isinstance(each, Described)), "a deleter did not run once"
    if message is not None:
        assert message.partition(" ")[0].rstrip(":").isidentifier() and (": " in message or kernel in message), message
    return message


@each_kernel
def test_any_producer(kernel):
    outcomes = set()
    for seed in range(100 * SCALE):
        with naming(seed):
            fuzz = Fuzz(f"{kernel} {seed}", "cpu")
            arguments, must_refuse = _through_a_producer(fuzz, _arguments(fuzz, kernel), kernel)
            if fuzz.chance(0.02):
                arguments, must_refuse = fuzz.choice((arguments[:-1], [*arguments, None], [])), True
            outcomes.add(refused := _refusal(fuzz, kernel, arguments) is not None)
            assert refused or not must_refuse
    assert outcomes == {False, True}


@pytest.mark.cuda
@pytest.mark.sanitize
@each_kernel
def test_the_gpu_refuses_what_the_cpu_does_and_keeps_within_the_rest(kernel):
    for seed in range(40 * SCALE):
        with naming(seed):
            cpu, gpu = (Fuzz(f"{kernel} {seed}", device) for device in ("cpu", "cuda"))
            if not is_about_values(on_cpu := _refusal(cpu, kernel, _arguments(cpu, kernel))):
                assert (_refusal(gpu, kernel, _arguments(gpu, kernel)) is None) == (on_cpu is None)


@each_kernel
def test_empty_arrays_with_a_vast_dimension_take_no_time(kernel, device):
    """A loop over that dimension would not end."""

    def resized(sizes, tensor):
        return torch.zeros([sizes.get(size, size) for size in tensor.shape], dtype=tensor.dtype, device=device)

    tensors = [each for each in valid_calls()[kernel] if torch.is_tensor(each)]
    for empty, vast in itertools.permutations({size for each in tensors for size in each.shape}, 2):
        if any(vast in each.shape and (empty not in each.shape or each.shape.count(vast) > 1) for each in tensors):
            continue
        arguments = tree_map_only(torch.Tensor, partial(resized, {empty: 0, vast: 2**36}), list(valid_calls()[kernel]))
        _refusal(Fuzz(0, device), kernel, arguments)
