"""Frozen linear layers of one x, with adapters: y = x @ weight.T + bias + the sum of scale * dropout(x) @ a.T @ b.T.

The adapters' matrices are multiplied as the slots of csrc/ops/lora.h, so no large matrix is ever widened to fp32. All
the slots lie side by side, so that one GEMM reads x for all the adapters. Every array here is a matrix.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fusedops import _C
from fusedops.arrays import Array, Backend
from fusedops.ops import dense, gated_mlp, gemm
from fusedops.ops.four_bit import FourBit, decoded
from fusedops.ops.gated_activation import forward_packed as packed_activation
from fusedops.ops.gemm import NO_UPDATE, Gate, Update
from fusedops.ops.routing import gather_rows

PACKET = 8  # 16-bit values. Slots start at multiples of it, as TMA needs.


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
        yield slice(None), x
        return
    dropped = backend.empty(x, x.shape)
    for index, part in enumerate(layout.parts):
        backend.kernels.dropout(x, seeds[index : index + 1], dropped, part.adapter.dropout, False)
        yield part.columns, dropped


def _low_slots(backend: Backend, terms: Array, like: Array, parts: Sequence[Part]) -> Array:
    slots = backend.empty(like, terms.shape)
    for part in parts:
        backend.kernels.lora_slots(terms[:, part.columns], slots[:, part.columns], part.rank, part.scale, False)
    return slots


def factors_of(backend: Backend, x: Array, layout: Layout, seeds: Any) -> Factors:
    width = layout.columns[-1].stop
    a, b = backend.empty(x, (width, x.shape[1])), backend.empty(x, (layout.outputs[-1].stop, width))
    if len(layout.outputs) > 1:
        b[:] = 0  # One GEMM can then serve several layers.
    for adapter, layer, rank, columns, _ in layout.parts:
        backend.kernels.lora_slots(adapter.a.T, a[columns].T, rank, 1.0, True)
        backend.kernels.lora_slots(adapter.b, b[layout.outputs[layer], columns], rank, 1.0, True)
    terms = backend.empty(x, (x.shape[0], width), backend.float32)
    for columns, inputs in _inputs(backend, x, layout, seeds):
        dense.gemm(backend, inputs, a[columns], terms[:, columns])
    return Factors(a, b, _low_slots(backend, terms, x, layout.parts), seeds)


def _multiply(
    backend: Backend, x: Array, weight: Array, bias: Array | None, update: Update, y: Array, accumulate: bool = False
) -> None:
    room, tf32 = dense.scratch(backend, x, math.prod(y.shape))
    if weight.dtype != x.dtype:
        x = gather_rows(backend, x, None, None, weight.dtype)
    elif update is not NO_UPDATE and not accumulate:
        backend.kernels.lora_gemm(x, weight, bias, *update, y, room, tf32)
        return
    backend.kernels.dense_gemm(x, weight, bias, y, room, accumulate, tf32)
    if update is not NO_UPDATE:
        backend.kernels.dense_gemm(*update, None, y, room, True, tf32)


def forward(
    backend: Backend, x: Array, layers: Sequence[Layer], layout: Layout, factors: Factors | None, ys: Sequence[Array]
) -> None:
    for layer, outputs, columns, y in zip(layers, layout.outputs, layout.columns, ys, strict=True):
        update = (factors.low[:, columns], factors.b[outputs, columns]) if factors and layer.adapters else NO_UPDATE
        _multiply(backend, x, decoded(backend, layer.weight), layer.bias, update, y)


def forward_up(
    backend: Backend, x: Array, layers: Sequence[Layer], layout: Layout, factors: Factors | None, pre: Array, gate: Gate
) -> Array:
    """Fills `pre` from gate and up, or from one layer that packs both, and returns their activation."""
    layers = [layer._replace(weight=decoded(backend, layer.weight)) for layer in layers]
    weight, up_weight = layers[0].weight, layers[1].weight if len(layers) > 1 else None
    if all([layer.bias is None for layer in layers]) and gated_mlp.uses_epilogue(backend, x, weight, up_weight):
        update = NO_UPDATE if factors is None else (factors.low, factors.b)
        return gemm.gate_forward(backend, x, weight, None, gate, up_weight=up_weight, update=update, pre=pre)[1]
    forward(backend, x, layers, layout, factors, [pre[:, outputs] for outputs in layout.outputs])
    return packed_activation.on(backend, pre, gate.activation)


def low_gradient(backend: Backend, dys: Sequence[Array | None], layout: Layout, factors: Factors) -> Array:
    """The gradient of dropout(x) @ a.T, as slots."""
    terms = backend.empty(factors.low, factors.low.shape, backend.float32)
    for dy, outputs, columns in zip(dys, layout.outputs, layout.columns, strict=True):
        if dy is None:
            terms[:, columns] = 0
        elif columns.start < columns.stop:
            dense.gemm(backend, dy, factors.b[outputs, columns].T, terms[:, columns])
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
    update, accumulate = NO_UPDATE if factors is None or layout.drops else (dlow, factors.a.T), False
    for dy, layer in zip(dys, layers, strict=True):
        if dy is not None:
            _multiply(backend, dy, _backward_weight(backend, layer).T, None, update, dx, accumulate)
            update, accumulate = NO_UPDATE, True
    if factors is not None and layout.drops:
        unmasked = backend.empty(dx, dx.shape)
        for index, part in enumerate(layout.parts):
            dense.gemm(backend, dlow[:, part.columns], factors.a[part.columns].T, unmasked)
            backend.kernels.dropout(unmasked, factors.seeds[index : index + 1], dx, part.adapter.dropout, True)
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
    if x is not None:
        a_terms = backend.empty(x, (x.shape[1], dlow.shape[1]), backend.float32)
        for columns, inputs in _inputs(backend, x, layout, factors.seeds):
            dense.gemm(backend, inputs.T, dlow[:, columns].T, a_terms[:, columns])
    for index, (adapter, layer, rank, columns, _) in enumerate(layout.parts):
        if (dy := dys[layer]) is None:
            continue
        if needed[2 * index]:
            gradients[2 * index] = da = backend.empty_like(adapter.a)
            backend.kernels.lora_slots(a_terms[:, columns], da.T, rank, 1.0, False)
        if needed[2 * index + 1]:
            terms = backend.empty(dy, (dy.shape[1], columns.stop - columns.start), backend.float32)
            dense.gemm(backend, dy.T, factors.low[:, columns].T, terms)
            gradients[2 * index + 1] = db = backend.empty_like(adapter.b)
            backend.kernels.lora_slots(terms, db, rank, 1.0, False)
    return gradients
