"""Frozen linear layers of one x, with adapters: y = x @ weight.T + bias + the sum of scale * dropout(x) @ a.T @ b.T.

The adapters' matrices are multiplied as the slots of csrc/ops/lora.h, so no large matrix is ever widened to fp32. All
the slots lie side by side, so that one GEMM reads x for all the adapters. Every array here is a matrix.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fusedops import _C
from fusedops.arrays import Array, Backend
from fusedops.arrays.backend import ALL
from fusedops.ops import dense, gated_mlp, gemm
from fusedops.ops.four_bit import FourBit, decoded
from fusedops.ops.gated_activation import forward_packed as packed_activation
from fusedops.ops.gemm import NO_UPDATE, Gate, Update
from fusedops.ops.routing import gather_rows

PACKET = 8  # 16-bit values. Slots start at multiples of it, as TMA needs.
NONE = slice(0)


class Adapter(NamedTuple):
    a: Array
    b: Array
    scale: float
    dropout: float = 0.0


class Layer(NamedTuple):
    """A 4-bit weight's dtype, which is the bias's too, may be narrower than an fp32 x."""

    weight: Array | FourBit
    bias: Array | None = None
    adapters: Sequence[Adapter] = ()
    backward_dtype: Any = None  # If given, backward rounds a 4-bit weight's values to it first.


class Part(NamedTuple):
    """An adapter's place among the slots."""

    adapter: Adapter
    layer: int
    rank: int  # padded with zeros
    columns: slice
    scale: float  # dropout's included


class Layout(NamedTuple):
    parts: list[Part]
    outputs: list[slice]  # each layer's, among those of all
    columns: list[slice]  # of each layer's parts
    drops: bool


class Factors(NamedTuple):
    """Slots, which are all that backward needs of the adapters."""

    a: Array  # [columns, inputs]
    b: Array  # [outputs, columns]
    low: Array  # [rows, columns]: scale * dropout(x) @ a.T
    seeds: Any  # of each part's mask, if any part has dropout


def layout_of(layers: Sequence[Layer], split_dtype: Any = None) -> Layout:
    """Adapters of `split_dtype` take four slots, and others are rounded to one."""
    parts, outputs, columns, height, width, drops = [], [], [], 0, 0, False
    for index, layer in enumerate(layers):
        first = width
        for adapter in layer.adapters:
            slots = _C.LORA_SLOTS if adapter.b.dtype == split_dtype else 1
            size, kept = -(-adapter.b.shape[-1] * slots // PACKET) * PACKET, 1 - adapter.dropout
            parts.append(Part(adapter, index, size // slots, slice(width, width + size), kept and adapter.scale / kept))
            width, drops = width + size, drops or adapter.dropout > 0
        columns.append(slice(first, width))
        outputs.append(slice(height, height := height + layer.weight.shape[0]))
    return Layout(parts, outputs, columns, drops)


def _inputs(backend: Backend, x: Array, layout: Layout, seeds: Any) -> Iterator[tuple[slice, Array]]:
    """Columns of the slots, and what their adapters see of x. Each matrix is overwritten by the next."""
    if not layout.drops:
        yield ALL, x
        return
    dropped = backend.empty(x, x.shape)
    for part, seed in zip(layout.parts, seeds, strict=True):
        backend.kernels.dropout(x, seed, dropped, part.adapter.dropout, False)
        yield part.columns, dropped


def _low_slots(backend: Backend, terms: Array, like: Array, parts: Sequence[Part]) -> Array:
    slots, window = backend.empty(like, terms.shape), backend.window
    calls = [
        (window(terms, ALL, columns, False), window(slots, ALL, columns, False), rank, scale, False)
        for _, _, rank, columns, scale in parts
    ]
    backend.launch_each("lora_slots", calls)
    return slots


def factors_of(backend: Backend, x: Array, layout: Layout, seeds: Any) -> Factors:
    (rows, inputs), width, window, calls = x.shape, layout.columns[-1].stop, backend.window, []
    a, b = backend.empty(x, (width, inputs)), backend.empty(x, (layout.outputs[-1].stop, width))
    for adapter, layer, rank, columns, _ in layout.parts:
        calls.append((window(adapter.a, ALL, ALL, True), window(a, columns, ALL, True), rank, 1.0, True))
        calls.append((adapter.b, window(b, layout.outputs[layer], columns, False), rank, 1.0, True))
    if len(layout.outputs) == 2:  # With zeros for the other's adapters, one GEMM can serve gate and up.
        for outputs, others in zip(layout.outputs, layout.columns[::-1], strict=True):
            calls.append((window(b, outputs, NONE, False), window(b, outputs, others, False), width, 1.0, False))
    backend.launch_each("lora_slots", calls)
    terms, (room, tf32) = backend.empty(x, (rows, width), backend.float32), dense.scratch(backend, x, rows * width)
    for columns, seen in _inputs(backend, x, layout, seeds):
        own = window(a, columns, ALL, False), None, window(terms, ALL, columns, False)
        backend.kernels.dense_gemm(seen, *own, room, False, tf32)
    return Factors(a, b, _low_slots(backend, terms, x, layout.parts), seeds)


def _multiply(
    backend: Backend,
    x: Array,
    weight: Array,
    transposed: bool,
    bias: Array | None,
    update: Update,
    y: Array,
    accumulate: bool,
    scratch: tuple[Array | None, bool],
) -> None:
    (room, tf32), is_narrower = scratch, weight.dtype != x.dtype
    if is_narrower:
        x = gather_rows(backend, x, None, None, weight.dtype)
    weight = backend.window(weight, ALL, ALL, transposed)
    if update is not NO_UPDATE and not accumulate and not is_narrower:
        backend.kernels.lora_gemm(x, weight, bias, *update, y, room, tf32)
        return
    backend.kernels.dense_gemm(x, weight, bias, y, room, accumulate, tf32)
    if update is not NO_UPDATE:
        backend.kernels.dense_gemm(*update, None, y, room, True, tf32)


def forward(
    backend: Backend, x: Array, layers: Sequence[Layer], layout: Layout, factors: Factors | None, ys: Sequence[Array]
) -> None:
    scratch, window = dense.scratch(backend, x, x.shape[0] * layout.outputs[-1].stop), backend.window
    for layer, outputs, columns, y in zip(layers, layout.outputs, layout.columns, ys, strict=True):
        update = NO_UPDATE
        if factors and layer.adapters:
            update = window(factors.low, ALL, columns, False), window(factors.b, outputs, columns, False)
        _multiply(backend, x, decoded(backend, layer.weight), False, layer.bias, update, y, False, scratch)


def forward_up(
    backend: Backend, x: Array, layers: Sequence[Layer], layout: Layout, factors: Factors | None, pre: Array, gate: Gate
) -> Array:
    """Fills `pre` from gate and up, or from one layer that packs both, and returns their activation."""
    weights = [decoded(backend, layer.weight) for layer in layers]
    weight, up_weight = weights[0], weights[1] if len(layers) > 1 else None
    if layers[0].bias is None and layers[-1].bias is None and gated_mlp.uses_epilogue(backend, x, weight, up_weight):
        update = NO_UPDATE if factors is None else (factors.low, factors.b)
        return gemm.gate_forward(backend, x, weight, None, gate, up_weight=up_weight, update=update, pre=pre)[1]
    layers = [Layer(each, *layer[1:]) for each, layer in zip(weights, layers, strict=True)]
    forward(backend, x, layers, layout, factors, [backend.window(pre, ALL, each, False) for each in layout.outputs])
    return packed_activation.on(backend, pre, gate.activation)


def low_gradient(backend: Backend, dys: Sequence[Array | None], layout: Layout, factors: Factors) -> Array:
    """The gradient of dropout(x) @ a.T, as slots."""
    (rows, width), window = factors.low.shape, backend.window
    terms = backend.empty(factors.low, (rows, width), backend.float32)
    room, tf32 = dense.scratch(backend, factors.low, rows * width)
    for dy, outputs, columns in zip(dys, layout.outputs, layout.columns, strict=True):
        if dy is None:
            terms[:, columns] = 0
        elif columns.start < columns.stop:
            own = window(factors.b, outputs, columns, True), None, window(terms, ALL, columns, False)
            backend.kernels.dense_gemm(dy, *own, room, False, tf32)
    return _low_slots(backend, terms, factors.low, layout.parts)


def _backward_weight(backend: Backend, layer: Layer) -> Array:
    if layer.backward_dtype is None:
        return decoded(backend, layer.weight)
    rounded = decoded(backend, layer.weight._replace(dtype=layer.backward_dtype))
    return gather_rows(backend, rounded, None, None, layer.weight.dtype)


def input_gradient(
    backend: Backend,
    dys: Sequence[Array | None],
    layers: Sequence[Layer],
    layout: Layout,
    factors: Factors | None,
    dlow: Any,
    dx: Array,
) -> Array:
    scratch, window, accumulate = dense.scratch(backend, dx, math.prod(dx.shape)), backend.window, False
    update = NO_UPDATE if factors is None or layout.drops else (dlow, window(factors.a, ALL, ALL, True))
    for dy, layer in zip(dys, layers, strict=True):
        if dy is not None:
            _multiply(backend, dy, _backward_weight(backend, layer), True, None, update, dx, accumulate, scratch)
            update, accumulate = NO_UPDATE, True
    if factors is not None and layout.drops:
        unmasked, (room, tf32) = backend.empty(dx, dx.shape), scratch
        for part, seed in zip(layout.parts, factors.seeds, strict=True):
            own = window(dlow, ALL, part.columns, False), window(factors.a, part.columns, ALL, True)
            backend.kernels.dense_gemm(*own, None, unmasked, room, False, tf32)
            backend.kernels.dropout(unmasked, seed, dx, part.adapter.dropout, True)
    return dx


def pre_gradient(
    backend: Backend,
    dy: Array,
    down: Layer,
    layout: Layout,
    factors: Factors | None,
    dlow: Any,
    pre: Array,
    gate: Gate,
    needs_hidden: bool,
) -> tuple[Array, Array | None]:
    """For a layer whose x is the activation of `pre`: (dpre, that x if it comes for free)."""
    down = Layer(_backward_weight(backend, down))
    if not layout.drops and gated_mlp.uses_epilogue(backend, dy, down.weight):
        update = NO_UPDATE if factors is None else (dlow, factors.a.T)
        return gemm.gate_backward(backend, dy, down.weight, None, pre, gate, (needs_hidden, False), update=update)[:2]
    dhidden = backend.empty(pre, (pre.shape[0], pre.shape[1] // 2))
    input_gradient(backend, [dy], [down], layout, factors, dlow, dhidden)
    dpre = backend.empty_like(pre)
    backend.kernels.packed_activation_backward(pre, dhidden, dpre, gate.activation)
    return dpre, None


def adapter_gradients(
    backend: Backend,
    dys: Sequence[Array | None],
    x: Array | None,
    layout: Layout,
    factors: Factors,
    dlow: Any,
    needed: Sequence[bool],
) -> list[Array | None]:
    """Each part's da and db in turn. Only a da needs x and dlow."""
    gradients: list[Array | None] = [None] * len(needed)
    (width, inputs), window, calls = factors.a.shape, backend.window, []
    terms = backend.empty(factors.a, (inputs + layout.outputs[-1].stop, width), backend.float32)  # da's, then db's
    (room, tf32), a_rows = dense.scratch(backend, factors.a, math.prod(terms.shape)), slice(inputs)

    def add_up(long: Array, short: Array, rows: slice, columns: slice) -> None:
        operands = window(long, ALL, ALL, True), window(short, ALL, columns, True)
        backend.kernels.dense_gemm(*operands, None, window(terms, rows, columns, False), room, False, tf32)

    for columns, seen in () if x is None else _inputs(backend, x, layout, factors.seeds):
        add_up(seen, dlow, a_rows, columns)
    for index, (adapter, layer, rank, columns, _) in enumerate(layout.parts):
        if (dy := dys[layer]) is None:
            continue
        if needed[2 * index]:
            gradients[2 * index] = da = backend.empty_like(adapter.a)
            calls.append((window(terms, a_rows, columns, False), window(da, ALL, ALL, True), rank, 1.0, False))
        if needed[2 * index + 1]:
            b_rows = slice(inputs + layout.outputs[layer].start, inputs + layout.outputs[layer].stop)
            add_up(dy, factors.low, b_rows, columns)
            gradients[2 * index + 1] = db = backend.empty_like(adapter.b)
            calls.append((window(terms, b_rows, columns, False), db, rank, 1.0, False))
    backend.launch_each("lora_slots", calls)
    return gradients
