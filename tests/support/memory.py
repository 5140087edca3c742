"""Watches the memory that ops allocate and the kernels that they launch on torch tensors."""

import contextlib
from unittest import mock

import torch

from fusedops import _C
from fusedops.arrays.torch import DIRECT

_GUARD_BYTES = 512  # A multiple of the allocator's alignment, so that guarding does not change which kernel runs.
_GUARD = 0xA5
_POISON = 0xFF  # All ones is NaN in every floating-point format.


def _filtering_allocations(transform):
    def filtered(allocate):
        return lambda *args, **kwargs: transform(allocate(*args, **kwargs))

    return mock.patch.multiple(DIRECT, empty=filtered(DIRECT.empty), empty_like=filtered(DIRECT.empty_like))


@contextlib.contextmanager
def guarded_allocations():
    """Every output and workspace starts as NaN, between guard bytes that must be intact at the end."""
    buffers = []

    def guard(tensor):
        size = tensor.untyped_storage().nbytes() + 2 * _GUARD_BYTES
        buffer = torch.full((size,), _GUARD, dtype=torch.uint8, device=tensor.device)
        buffer[_GUARD_BYTES:-_GUARD_BYTES] = _POISON
        buffers.append((buffer, tensor.shape))
        offset = _GUARD_BYTES // tensor.element_size()
        return tensor.new_empty(0).set_(buffer.untyped_storage(), offset, tensor.shape, tensor.stride())

    with _filtering_allocations(guard):
        yield
    assert buffers, "the op allocated nothing through its backend, so nothing was guarded"
    for buffer, shape in buffers:
        assert (buffer[:_GUARD_BYTES] == _GUARD).all(), f"a kernel wrote before an array of {tuple(shape)}"
        assert (buffer[-_GUARD_BYTES:] == _GUARD).all(), f"a kernel wrote past an array of {tuple(shape)}"


@contextlib.contextmanager
def recorded_allocations():
    """Yields a list that receives every output and workspace."""
    tensors = []

    def record(tensor):
        tensors.append(tensor)
        return tensor

    with _filtering_allocations(record):
        yield tensors


@contextlib.contextmanager
def recorded_launches():
    """Yields a list that receives (kernel name, arguments) for every launch."""
    launches, kernels = [], DIRECT.kernels

    class Recorder:
        def __getattr__(self, name):
            def launch(*args):
                launches.append((name, args))
                return getattr(kernels, name)(*args)

            return launch

    with mock.patch.object(DIRECT, "kernels", Recorder()):
        yield launches


def arguments_of(launch):
    """The arguments of one of `recorded_launches`, by name."""
    kernel, arguments = launch
    return dict(zip((row[0] for row in _C.KERNELS[kernel]), arguments, strict=True))
