"""Seeded changes to a valid call's arguments, and what must hold after the call, whether it was refused or not."""

import contextlib
import math
import os
import random
import re

import numpy as np
import torch

from tests.support.ops import DTYPES
from tests.support.refusals import reference_counts

SCALE = int(os.environ.get("FUSEDOPS_FUZZ_SCALE", "1"))  # times the usual number of seeds

# Around the widths of a packet, a block of scales, a tile and a CPU span.
_SIZES = (0, 0, 1, 1, 2, 3, 7, 8, 15, 16, 24, 31, 33, 64, 127, 129, 513)
_MOST_ELEMENTS = 2**16
_INTEGERS = (-(2**63), -(2**31), -100, -2, -1, 0, 1, 2, 3, 4, 8, 9, 128, 256, 2**31 - 1, 2**31, 2**32, 2**63 - 1)
_REALS = (math.nan, math.inf, -math.inf, 0.0, -0.0, -1.0, 0.5, 1e-45, 3e38, 1e300)
_WORDS = ("silu", "relu2", "gelu", "halves", "interleaved", "ungated", "e4m3", "e5m2", "most_recent", "sum", "none")
_OTHER_DTYPES = (torch.float64, torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool, torch.complex64)
_GUARD = 0x5A


class _Unconvertible:
    def __bool__(self):
        raise ArithmeticError

    __index__ = __float__ = __bool__


def _strangers():
    numbers = (0, -1, 2**64, 10**400, -(10**400), 1.5, math.nan, 1j, True, np.float32(2), np.int8(3))
    texts = ("", "silu\0", "\ud800", "é" * 99, "%s%n", b"silu")
    lists = ([], (), [1.0], [None], [[]], [2, 3, 4], [2**70], [0] * 257, {}, range(3), ([], 1, False))
    arrays = (np.ones(3), np.array(["a"]), np.array(None), np.ma.ones(3, "f"), torch.ones(2), torch.ones(()))
    return (*numbers, *texts, *lists, *arrays, None, ..., object(), int, _Unconvertible())


class Fuzz(random.Random):
    """One seed's choices. Mutations replace items of a dict of arguments, and write to no tensor."""

    def __new__(cls, seed, device):
        return super().__new__(cls, seed)

    def __init__(self, seed, device):
        super().__init__(seed)
        self.device = device
        self._placed = []  # (buffer, its bytes before the call, the view that the call may write or None)

    def chance(self, probability):
        return self.random() < probability

    def mutate(self, arguments):
        """Most changes keep the arrays consistent with each other, so that the op's own checks and code are reached."""
        changes = {self._resize_alike: 8, self._retype_alike: 3, self._spoil_values: 5, self._change_scalar: 4}
        changes |= {self._leave_out: 2, self._reshape_one: 2, self._retype_one: 1, self._replace_one: 2}
        for change in self.choices(list(changes), changes.values(), k=self.randint(1, 3)):
            if tensors := {name: each for name, each in arguments.items() if torch.is_tensor(each)}:
                arguments |= change(arguments, tensors)
        return arguments

    def _resize_alike(self, arguments, tensors):
        """One size becomes another everywhere, or nearly, and maybe twice that size does too."""
        old, new = self.choice([size for each in tensors.values() for size in each.shape] or [1]), self.choice(_SIZES)
        sizes, share = {old: new} | ({2 * old: 2 * new} if self.chance(0.6) else {}), self.choice((1, 1, 1, 0.8))
        shapes = {
            name: [sizes.get(size, size) if self.chance(share) else size for size in each.shape]
            for name, each in tensors.items()
        }
        if any(math.prod(filter(None, shape)) > _MOST_ELEMENTS for shape in shapes.values()):
            return {}
        return {name: _resized(tensors[name], shape) for name, shape in shapes.items()}

    def _retype_alike(self, arguments, tensors):
        old = self.choice(list(tensors.values())).dtype
        if old.is_complex:
            return {}
        new = self.choice(DTYPES if old.is_floating_point else (torch.int32, torch.int64))
        return {name: each.to(new) for name, each in tensors.items() if each.dtype == old and self.chance(0.95)}

    def _spoil_values(self, arguments, tensors):
        indices = [name for name, each in tensors.items() if not each.is_floating_point()]
        name = self.choice(indices if indices and self.chance(0.8) else list(tensors))
        values = tensors[name].flatten().clone()
        near = [size + step for each in tensors.values() for size in each.shape for step in (-1, 0, 1)]
        pool = _REALS if values.is_floating_point() else (*_INTEGERS, *near)
        for place in self.sample(range(len(values)), min(len(values), self.choice((1, 2, 20)))):
            values[place] = torch.tensor(self.choice(pool)).to(values.dtype)
        return {name: values.view(tensors[name].shape)}

    def _change_scalar(self, arguments, tensors):
        pools = {bool: (False, True), int: _INTEGERS, float: _REALS, str: _WORDS}
        scalars = [name for name, each in arguments.items() if type(each) in pools]
        return {name: self.choice(pools[type(arguments[name])]) for name in self.sample(scalars, bool(scalars))}

    def _leave_out(self, arguments, tensors):
        return dict.fromkeys(self.sample(list(tensors), min(len(tensors), self.randint(1, 2))))

    def _reshape_one(self, arguments, tensors):
        name = self.choice(list(tensors))
        shape = list(tensors[name].shape)
        place = self.randint(0, len(shape))
        shape[place : place + self.randint(0, 1)] = self.choice(([], [0], [1], [2], [9], [1] * 9))
        return {name: _resized(tensors[name], shape)}

    def _retype_one(self, arguments, tensors):
        name = self.choice(list(tensors))
        return {name: torch.ones_like(tensors[name], dtype=self.choice((*DTYPES, *_OTHER_DTYPES)))}

    def _replace_one(self, arguments, tensors):
        return {self.choice(list(arguments)): self.choice(_strangers())}

    def place(self, values, *, written=False):
        """A copy on the device, in a drawn layout. Half have no guard bytes, so that a sanitizer sees stray reads."""
        order, strides, extent = list(reversed(range(values.ndim))), [0] * values.ndim, 1
        plain = self.chance(0.8)
        if not plain:
            self.shuffle(order)
        for dim in order:
            strides[dim] = extent * (1 if plain else self.choice((1, 1, 2)))
            extent = strides[dim] * max(values.shape[dim], 1)
        guard = self.choice((0, 0, 0, 64, 64, 63))
        size = (extent * (values.numel() > 0) + 2 * guard) * values.itemsize
        buffer = torch.full((size,), _GUARD, dtype=torch.uint8, device=self.device)
        view = buffer.new_empty(0, dtype=values.dtype).set_(buffer.untyped_storage(), guard, values.shape, strides)
        view.copy_(values)
        self._placed.append((buffer, buffer.clone(), view if written else None))
        if values.ndim and values.numel() and self.chance(0.02):
            return view.narrow(self.randrange(values.ndim), 0, 1).expand(values.shape)
        return view

    def assert_only_outputs_changed(self, refused):
        for buffer, before, output in self._placed:
            if output is not None and not refused:
                twin = output.new_empty(0).set_(before.untyped_storage(), *_layout(output))
                twin.copy_(output)
            assert torch.equal(buffer, before), "a call wrote outside its outputs, or to one before refusing"


def _layout(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _resized(tensor, shape):
    """With its values repeated as far as they are needed."""
    values, count = tensor.flatten() if tensor.numel() else tensor.new_ones(1), math.prod(shape)
    return values.repeat(-(-count // len(values)))[:count].view(shape)


def refusal_of(call, watched):
    """The message with which `call()` is refused, or None. It must keep no reference to any of `watched`."""
    before, message = reference_counts(watched), None
    try:
        call()
    except (ValueError, TypeError, IndexError) as error:
        message = str(error)
        assert message, "a refusal has no message"
    assert reference_counts(watched) == before, f"a reference leaked, with the refusal {message}"
    return message


def is_about_values(refusal):
    """A GPU would fail an assertion in place of this refusal, and run no more tests."""
    indices = "labels|top_k_index|offsets|m_splits|cu_seqlens|key_ranges"
    return re.match(rf"\w+: (({indices})\[|m_splits adds up)", refusal or "") is not None


@contextlib.contextmanager
def naming(seed):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"seed {seed}: {error!r}") from error
