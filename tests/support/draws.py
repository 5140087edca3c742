"""Seeded draws of shapes, dtypes and memory layouts, for the property tests."""

import math
import random

import torch

from tests.support.accuracy import as_tuple
from tests.support.ops import DTYPES, check

# Around each size at which a row changes how it is spread over threads, real models' widths, and beyond 16384.
VECTOR_WIDTHS = (8, 16, 24, 64, 72, 128, 136, 256, 264, 512, 576, 1024, 1032, 2048, 2880, 4096, 5120, 8192, 8200)
VECTOR_WIDTHS += (12288, 16384, 16392, 20000)
RAGGED_WIDTHS = (9, 12, 31, 33, 41, 123, 255, 431, 1025, 4100, 16385)

# The accuracy test compares two errors, which says little of a handful of values.
_FEWEST_ELEMENTS = 256


class Draw(random.Random):
    """The choices of one seed. Two seeds in three keep to what the fast CUDA kernels take."""

    def __new__(cls, seed, device):
        return super().__new__(cls, seed)

    def __init__(self, seed, device):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.device = device
        self.fast = seed % 3 != 2
        self.dtype = DTYPES[seed // 3 % 3]
        # On the GPU, enough rows for every persistent block to take several.
        self.most_elements = 2**23 if device == "cuda" else 2**17

    def chance(self, probability):
        return self.random() < probability

    def other_dtype(self):
        """Mostly the draw's own dtype."""
        return self.choice(DTYPES) if self.chance(0.3) else self.dtype

    def width(self):
        return self.choice(VECTOR_WIDTHS if self.fast or self.chance(0.4) else RAGGED_WIDTHS)

    def count(self, elements_each):
        """How many rows of so many elements: log-uniform, with the two ends favoured."""
        fewest = -(-_FEWEST_ELEMENTS // elements_each)
        most = max(fewest, self.most_elements // elements_each)
        share = min(max(self.uniform(-0.15, 1.2), 0), self.uniform(0.95, 1))
        return round(fewest * (most / fewest) ** share)

    def shape(self):
        """Up to four leading dimensions and a width."""
        width = self.width()
        rows = self.count(width)
        if rows == 1 and self.chance(0.5):
            return (width,)
        leading = []
        for _ in range(self.choice((0, 0, 1, 1, 2, 3))):
            leading.append(self.randint(1, min(rows, 5)))
            rows = -(-rows // leading[-1])
        leading.insert(self.randint(0, len(leading)), rows)
        return (*leading, width)

    def tensor(self, shape, dtype=None, *, trainable=True):
        """N(0, 1) values in a random layout. Whatever lies around and between them is NaN."""
        rank = len(shape)
        order, steps, stored = list(range(rank)), [1] * rank, list(shape)
        quantum = 8 if self.fast else 1  # Elements in 16 bytes, for the narrowest dtype.
        free = range(rank - 1 if self.fast else rank)  # The dimensions that may be rearranged.
        if free and self.chance(0.3):
            order[: len(free)] = self.sample(free, len(free))
        if free and self.chance(0.2):
            steps[self.choice(free)] = self.randint(2, 3)
        if free and self.chance(0.15):
            stored[self.choice(free)] = 1

        strides, extent = [0] * rank, 1
        for dim in reversed(order):
            strides[dim] = extent * steps[dim]
            extent = strides[dim] * stored[dim]
            if dim == order[-1] and self.chance(0.3):
                extent += quantum * self.randint(1, 5)
        offset = quantum * self.choice((0, 0, 1, 3))

        storage = torch.full((offset + extent + 8,), math.nan, dtype=dtype or self.dtype, device=self.device)
        view = storage.as_strided(stored, strides, offset)
        view.copy_(torch.randn(stored, device=self.device))
        return view.expand(shape).detach().requires_grad_(trainable)

    def parameter(self, shape, *, optional=False):
        return None if optional and self.chance(0.15) else self.tensor(shape, self.other_dtype())

    def check(self, op, inputs, **options):
        """`check`, with incoming gradients in random layouts too."""
        with torch.no_grad():
            outputs = as_tuple(op.reference(*inputs.values(), **options))
        grads = [self.tensor(output.shape, output.dtype, trainable=False) for output in outputs]
        for name, tensor in (*inputs.items(), *(("grad", grad) for grad in grads)):  # pytest shows this on failure.
            if tensor is not None:
                print(name, tensor.dtype, tuple(tensor.shape), tensor.stride(), "+", tensor.storage_offset())
        print(options)
        return check(op, inputs, grads, **options)
