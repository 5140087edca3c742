"""Frozen layers with adapters, for plain tensors and no tracer. Dense weights and biases have x's dtype.

A forward only allocates its results, and the large GEMMs come after it has returned and its tensors are saved. As in
gated_mlp.py, a checkpoint's second pass can then stop before a layer's last one.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.arrays.torch import DIRECT
from fusedops.autograd.function import Function, copy_to_save, first_order, mark_outputs
from fusedops.ops import lora
from fusedops.ops.dense import as_matrix
from fusedops.ops.four_bit import FourBit
from fusedops.ops.gated_activation import forward_packed as packed_activation
from fusedops.ops.gemm import Gate
from fusedops.ops.lora import Factors, Layer

_NO_FACTORS = (None,) * len(Factors._fields)


def split_weights(layers: Sequence[Layer]) -> tuple[list[Layer], list[Tensor | None]]:
    """The layers without their dense weights, and those, which go through autograd's hooks and checks."""
    dense: list[Any] = [None if type(layer.weight) is FourBit else layer.weight for layer in layers]
    return [layer if w is None else Layer(None, *layer[1:]) for layer, w in zip(layers, dense, strict=True)], dense


def join_weights(layers: Sequence[Layer], dense: Sequence[Tensor | None]) -> list[Layer]:
    return [layer if w is None else Layer(w, *layer[1:]) for layer, w in zip(layers, dense, strict=True)]


def draw_seeds(like: Tensor, wanted: Sequence[Any]) -> Tensor:
    """A row for each, drawn alone so that an adapter's mask does not depend on which others are fused with it."""
    seeds = (like.new_empty if all(wanted) else like.new_zeros)((len(wanted), 1), dtype=torch.int64)
    for seed, is_wanted in zip(seeds.unbind(), wanted, strict=True):
        if is_wanted:
            seed.random_()
    return seeds


class _Call:
    """What a Function and its caller share. fp32 adapters of bf16 layers keep their precision, except in autocast."""

    def __init__(self, x: Tensor, layers: Sequence[Layer], gate: Any = None, copies_x: bool = False) -> None:
        splits = x.dtype is torch.bfloat16 and not torch.is_autocast_enabled(x.device.type)
        self.layout = lora.layout_of(layers, torch.float32 if splits else None)
        self.x, self.layers, self.gate, self.copies_x = x, layers, gate, copies_x
        self.leading = x.shape[:-1]
        self.matrices = [matrix for part in self.layout.parts for matrix in part.adapter[:2]]
        self.factors: Factors | None = None
        self.results: Sequence[Tensor] = ()  # as matrices, for the caller to fill

    def begin(self, ctx: Any, saved: Tensor | None) -> None:
        """The adapters are not saved, since backward reads their slots, so they may be updated before it."""
        self.x, layout = DIRECT.dense_rows(as_matrix(self.x)), self.layout
        if layout.parts:
            seeds = draw_seeds(self.x, [part.adapter.dropout for part in layout.parts]) if layout.drops else None
            self.factors = lora.factors_of(DIRECT, self.x, layout, seeds)
        ctx.layers, weights = split_weights(self.layers)
        weights = weights if ctx.needs_input_grad[1] else [None] * len(weights)
        ctx.save_for_backward(saved, *(self.factors or _NO_FACTORS), *weights)
        ctx.layout, ctx.gate, ctx.matrices = layout, self.gate, self.matrices


def _restore(ctx: Any, dys: Sequence[Tensor | None]) -> tuple[Any, list[Layer], Factors | None, Tensor | None]:
    """What `begin` saved, and the gradient of `low` where that is needed."""
    saved, a, b, low, seeds, *weights = ctx.saved_tensors
    factors, needed = None if a is None else Factors(a, b, low, seeds), ctx.needs_input_grad
    dlow = lora.low_gradient(DIRECT, dys, ctx.layout, factors) if factors and (needed[1] or any(needed[2::2])) else None
    return saved, join_weights(ctx.layers, weights), factors, dlow


class _ProjectionsFunction(Function):
    """Each layer's result, or with a gate, one matrix of them side by side."""

    @staticmethod
    def forward(ctx: Any, call: _Call, x: Tensor, *matrices: Tensor) -> tuple[Tensor, ...]:
        needed, layout, ctx.x_shape = ctx.needs_input_grad, call.layout, x.shape
        call.begin(ctx, None if not any(needed[2::2]) else copy_to_save(x) if call.copies_x else x)
        if call.gate is not None:
            return (DIRECT.empty(x, (call.x.shape[0], layout.outputs[-1].stop)),)
        ys = tuple([DIRECT.empty(x, (*call.leading, each.stop - each.start)) for each in layout.outputs])
        call.results = [*map(as_matrix, ys)]
        if len(ys) > 1 and needed[1]:
            ctx.materialize_grads = False
        elif len(ys) > 1:
            trained = {part.layer for at, part in enumerate(layout.parts) if any(needed[2 * at + 2 : 2 * at + 4])}
            mark_outputs(ctx, ys, [layer in trained for layer in range(len(ys))])
        return ys

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        dys: list[Any] = [None if each is None else DIRECT.dense_rows(as_matrix(each)) for each in incoming]
        if all([each is None for each in dys]):
            return first_order(ctx, (), ())
        if ctx.gate is not None:
            dys = [dys[0][:, outputs] for outputs in ctx.layout.outputs]
        (x, layers, factors, dlow), needed = _restore(ctx, dys), ctx.needs_input_grad
        dx, gradients = None, []
        if factors is not None:
            rows = None if x is None else DIRECT.dense_rows(as_matrix(x))
            gradients = lora.adapter_gradients(DIRECT, dys, rows, ctx.layout, factors, dlow, needed[2:])
        if needed[1]:
            dx = DIRECT.empty(next(each for each in dys if each is not None), ctx.x_shape)
            lora.input_gradient(DIRECT, dys, layers, ctx.layout, factors, dlow, as_matrix(dx))
        return first_order(ctx, (None, dx, *gradients), (*incoming, x, *ctx.matrices))


class _DownFunction(Function):
    """The result of an MLP's last layer, as a function of `pre`."""

    @staticmethod
    def forward(ctx: Any, call: _Call, pre: Tensor, *matrices: Tensor) -> Tensor:
        y = DIRECT.empty(pre, (*call.leading, call.layout.outputs[0].stop))
        call.begin(ctx, pre)
        call.results = [as_matrix(y)]
        return y

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Any:
        dy, needed = DIRECT.dense_rows(as_matrix(incoming)), ctx.needs_input_grad
        (pre, (down,), factors, dlow), needs_hidden = _restore(ctx, [dy]), any(needed[2::2])
        dpre, hidden, gradients = None, None, []
        if needed[1]:
            dpre, hidden = lora.pre_gradient(DIRECT, dy, down, ctx.layout, factors, dlow, pre, ctx.gate, needs_hidden)
        if needs_hidden and hidden is None:
            hidden = packed_activation.on(DIRECT, pre, ctx.gate.activation)
        if factors is not None:
            gradients = lora.adapter_gradients(DIRECT, [dy], hidden, ctx.layout, factors, dlow, needed[2:])
        return first_order(ctx, (None, dpre, *gradients), (incoming, pre, *ctx.matrices))


def project(x: Tensor, layers: Sequence[Layer], copies_x: bool = False) -> tuple[Tensor, ...]:
    """Each layer's result. With `copies_x`, x may be written to before backward."""
    call = _Call(x, layers, None, copies_x)
    ys = _ProjectionsFunction.apply_in_c(call, x, *call.matrices)
    lora.forward(DIRECT, call.x, layers, call.layout, call.factors, call.results)
    return ys


def mlp(x: Tensor, layers: Sequence[Layer], activation: str, copies_x: bool = False) -> Tensor:
    """The gated MLP of (gate, up, down) or (gate_up, down)."""
    up = _Call(x, layers[:-1], gate := Gate(activation), copies_x)
    (pre,) = _ProjectionsFunction.apply_in_c(up, x, *up.matrices)
    hidden = lora.forward_up(DIRECT, up.x, up.layers, up.layout, up.factors, pre, gate)
    down = _Call(hidden, layers[-1:], gate)
    down.leading = up.leading
    y = _DownFunction.apply_in_c(down, pre, *down.matrices)
    del pre  # Without a graph, nothing else holds it.
    lora.forward(DIRECT, hidden, down.layers, down.layout, down.factors, down.results)
    return y
