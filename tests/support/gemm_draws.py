"""Seeded calls of the raw matrix kernels. A call is a dict of arguments, named as in the kernel's table."""

import itertools
import math

import torch

from tests.support import references
from tests.support.draws import Draw

# Around the heights of a warpgroup's rows and of a tile, and the depth of a stage.
GROUP_SIZES = (0, 1, 63, 64, 65, 128, 129, 300)
ALIGNED_WIDTHS = (8, 24, 64, 72, 128, 136, 256, 264, 392, 520)
RAGGED_WIDTHS = (3, 17, 33, 123, 130, 257, 515)
ALIGNED_RANKS, RAGGED_RANKS = (8, 16, 64, 72, 200), (1, 3, 16, 67)
LAYOUTS = ("halves", "interleaved", "ungated")
_SETTINGS = {"tile_columns": 0, "cluster": 0, "band": 0, "tf32": False}
_GUARD = 256  # Elements. It keeps the alignment.


class GemmDraw(Draw):
    """Two seeds in three keep to what the Hopper kernel takes. Keywords fix what would otherwise be drawn.

    Whatever a kernel must not use is NaN: the memory around each array, the rows outside the groups, and idle groups'
    weights. Outputs start as all ones, which is a NaN that no arithmetic makes.

    With `updated=True`, a call that can have a low-rank update has one, and is otherwise the same.
    """

    def __new__(cls, seed, device, **fixed):
        return super().__new__(cls, seed, device)

    def __init__(self, seed, device, **fixed):
        super().__init__(seed, device)
        self.fixed = fixed
        self.fast, self.dtype = self.pick("fast", [self.fast]), self.pick("dtype", [self.dtype])
        if self.fast and "dtype" not in fixed and self.dtype == torch.float32 and self.chance(0.6):
            self.dtype = torch.bfloat16
        self.sizes = self.pick("sizes", [self._sizes()])
        self.grouped = self.pick("grouped", [len(self.sizes) != 1 or self.chance(0.3)])
        self.end = sum(self.sizes)
        self.rows = self.end + (self.pick("rest", (0, 0, 5, 140)) if self.grouped else 0)
        widths = ALIGNED_WIDTHS if self.fast or self.chance(0.3) else RAGGED_WIDTHS
        widths = [width for width in widths if width <= 136 or len(self.sizes) < 64]
        self.inputs, self.outputs = self.pick("inputs", widths), self.pick("outputs", widths[1:])

    def pick(self, name, choices=(False, True)):
        drawn = self.choice(choices)
        return self.fixed.get(name, drawn)

    def _sizes(self):
        kind = self.choice(("each", "each", "few", "few", "single", "single", "dozens", "hundreds"))
        if kind == "each":
            return self.sample(GROUP_SIZES, len(GROUP_SIZES))
        if kind == "few":
            return self.sample([*self.choices(GROUP_SIZES, k=2), self.randint(40, 600)], 3)
        if kind == "single":
            return [self.randint(40, 700)]
        sizes = self.choices((0, 0, 1, 2, 7), k=self.randint(33, 47) if kind == "dozens" else 512)
        for size in GROUP_SIZES:
            sizes[self.randrange(len(sizes))] = size
        return sizes

    def empty(self, shape, dtype=None, *, either_order=False):
        """All ones, in a random layout. The fast ones have dense rows, or with `either_order` maybe dense columns."""
        order, quantum = list(reversed(range(len(shape)))), 8 if self.fast else 1
        if len(shape) > 1 and (self.pick("transposed") if either_order else not self.fast and self.chance(0.25)):
            order[:2] = order[1::-1]
        strides, extent = [0] * len(shape), 1 if self.fast or self.chance(0.85) else 2
        for dim in order:
            strides[dim] = extent
            extent = extent * max(shape[dim], 1) + quantum * self.choice((0, 0, 0, 1, 3))
        storage = torch.empty(extent + 2 * _GUARD, dtype=dtype or self.dtype, device=self.device)
        storage.view(torch.uint8).fill_(0xFF)
        return storage.as_strided(shape, strides, _GUARD - quantum * self.choice((0, 0, 1)))

    def place(self, values, dtype=None, **layout):
        return self.empty(values.shape, dtype, **layout).copy_(values)

    def index_dtype(self):
        return self.pick("index_dtype", [torch.int32] * (3 if self.fast else 1) + [torch.int64])

    def offsets(self):
        if not self.grouped:
            return None
        return self.place(torch.tensor(list(itertools.accumulate(self.sizes))), self.index_dtype())

    def _spoiled(self, index, limit):
        dtype = self.index_dtype()
        if self.pick("bad_indices", (False, False, True)) and len(index):
            for bad in (-1, limit, 2**31 - 1 if dtype == torch.int32 else 2**32):
                index[self.randrange(len(index))] = bad
        return self.place(index, dtype)

    def operand(self, width, gathered):
        """A matrix, and its gather or None."""
        count = self.rows // 2 + 3 if gathered else self.rows
        index = torch.randint(count, (self.rows,)) if gathered else torch.arange(count)
        values = torch.full((count, width), math.nan)
        used = index[: self.end].unique()
        values[used] = torch.randn(len(used), width)
        return self.place(values), self._spoiled(index, count) if gathered else None

    def _of_groups(self, *shape):
        """Without offsets, the dimension of the groups may be missing."""
        return (len(self.sizes), *shape) if self.grouped or self.chance(0.5) else shape

    def parameter(self, *shape):
        values = torch.randn(self._of_groups(*shape)) / math.sqrt(max(math.prod(shape[1:]), 1))
        if self.grouped:
            values[torch.tensor(self.sizes) == 0] = math.nan
        return self.place(values, either_order=len(shape) == 2)

    def _update(self, weight, outputs):
        """low_weight is in the weight's order unless they are `crossed`."""
        if not self.fixed.get("updated"):
            return {"low": None, "low_weight": None}
        rank = self.pick("rank", ALIGNED_RANKS if self.fast else RAGGED_RANKS)
        crossed = self.pick("crossed", (False, False, False, True))
        self.fixed = self.fixed | {"transposed": (weight.stride(-2) < weight.stride(-1)) != crossed}
        return {"low": self.operand(rank, False)[0], "low_weight": self.parameter(outputs, rank)}

    def scales(self):
        return self.place(torch.randn(self.rows), torch.float32) if self.pick("scaled", (True, True, False)) else None

    def _sum(self, shape, accumulate, wide):
        out = self.empty(shape, torch.float32 if wide else None, either_order=True)
        return out.copy_(torch.randn(shape)) if accumulate else out

    def _gate(self):
        limit, up_offset = self.pick("clamp", ((math.inf, 0.0), (1.25, 1.0)))
        activation, layout = self.pick("activation", list(references.ACTIVATIONS)), self.pick("layout", LAYOUTS)
        gate = {"activation": activation, "layout": layout, "limit": limit, "up_offset": up_offset}
        return gate, self.outputs * (1 if layout == "ungated" else 2)

    def grouped_gemm(self):
        x, gather = self.operand(self.inputs, self.pick("gathered"))
        scattered = self.pick("scattered")
        y = self.empty((self.rows + 9 * scattered, self.outputs))
        call = {
            "x": x,
            "weight": self.parameter(self.outputs, self.inputs),
            "offsets": self.offsets(),
            "bias": self.parameter(self.outputs) if self.pick("biased") else None,
            "gather": gather,
            "scatter": self._spoiled(torch.randperm(len(y))[: self.rows], len(y)) if scattered else None,
            "y": y,
            "zero_rest": self.pick("zero_rest"),
        }
        return call | self._update(call["weight"], self.outputs) | _SETTINGS

    def grouped_weight_gradient(self):
        gathered = self.pick("gathered") and self.pick("side", ("dy", "x"))
        dy, dy_gather = self.operand(self.outputs, gathered == "dy")
        x, x_gather = self.operand(self.inputs, gathered == "x")
        accumulate = self.pick("accumulate", (False, False, True))
        wide = self.pick("wide", (False, False, True)) or accumulate
        dweight = self._sum(self._of_groups(self.outputs, self.inputs), accumulate, wide)
        operands = {"dy": dy, "x": x, "offsets": self.offsets(), "dy_gather": dy_gather, "x_gather": x_gather}
        return operands | {"dweight": dweight, "accumulate": accumulate} | _SETTINGS

    def grouped_bias_gradient(self):
        dy, gather = self.operand(self.outputs, self.pick("gathered"))
        dbias = self._sum(self._of_groups(self.outputs), False, self.pick("wide"))
        return {"dy": dy, "offsets": self.offsets(), "gather": gather, "scales": self.scales(), "dbias": dbias}

    def grouped_gate_forward(self):
        gate, pre_columns = self._gate()
        x, gather = self.operand(self.inputs, self.pick("gathered"))
        separate = self.pick("separate") and gate["layout"] == "halves"
        if self.fast:  # The two weights then have the same order.
            self.fixed = self.fixed | {"transposed": self.pick("transposed")}
        arrays = {
            "x": x,
            "weight": self.parameter(self.outputs if separate else pre_columns, self.inputs),
            "up_weight": self.parameter(self.outputs, self.inputs) if separate else None,
            "offsets": self.offsets(),
            "bias": self.parameter(pre_columns) if self.pick("biased") else None,
            "gather": gather,
            "pre": self.empty((self.rows, pre_columns)),
            "hidden": self.empty((self.rows, self.outputs)),
        }
        return arrays | self._update(arrays["weight"], pre_columns) | gate | _SETTINGS

    def grouped_gate_backward(self):
        gate, pre_columns = self._gate()
        dy, gather = self.operand(self.inputs, self.pick("gathered"))
        needs_hidden, needs_dscales = (self.pick("all_outputs", (True, True, False)) for _ in range(2))
        arrays = {
            "dy": dy,
            "weight": self.parameter(self.outputs, self.inputs),
            "offsets": self.offsets(),
            "gather": gather,
            "pre": self.operand(pre_columns, False)[0],
            "scales": self.scales(),
            "dpre": self.empty((self.rows, pre_columns)),
            "scaled_hidden": self.empty((self.rows, self.outputs)) if needs_hidden else None,
            "dscales": self.empty((self.rows, -(-self.outputs // 128)), torch.float32) if needs_dscales else None,
        }
        return arrays | self._update(arrays["weight"], self.outputs) | gate | _SETTINGS

    def dense_gemm(self):
        rows = -(-self.rows // 8) * 8 if self.fast else self.rows
        accumulate = self.pick("accumulate", (False, False, True))
        weight = torch.randn(self.outputs, self.inputs) / math.sqrt(max(self.inputs, 1))
        return {
            "x": self.place(torch.randn(rows, self.inputs), either_order=True),
            "weight": self.place(weight, either_order=True),
            "bias": self.place(torch.randn(self.outputs)) if self.pick("biased") else None,
            "y": self._sum((rows, self.outputs), accumulate, self.pick("wide", (False, False, True))),
            "workspace": self.empty((2**18,), torch.float32) if self.pick("workspace", (True, True, False)) else None,
            "accumulate": accumulate,
            "tf32": False,
        }

    def lora_gemm(self):
        """Of a draw with one group and no offsets."""
        self.fixed = self.fixed | {"updated": True}
        weight = self.parameter(self.outputs, self.inputs)
        low, low_weight = self._update(weight, self.outputs).values()
        return {
            "x": self.operand(self.inputs, False)[0],
            "weight": weight[0] if weight.ndim == 3 else weight,
            "bias": self.place(torch.randn(self.outputs)) if self.pick("biased") else None,
            "low": low,
            "low_weight": low_weight[0] if low_weight.ndim == 3 else low_weight,
            "y": self.empty((self.rows, self.outputs)),
            "workspace": self.empty((2**18,), torch.float32) if self.pick("workspace", (True, True, False)) else None,
            "tf32": False,
        }
