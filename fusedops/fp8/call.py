"""One forward call and its backward: the casts and GEMMs that FP8 layers are composed of.

forward:   x8 = call.cast_input(x, offsets, for_weight_gradient=...)
           w8 = call.cast_weights(weights, for_input_gradient=...)
           y = call.gemm(x8, w8, offsets, bias)
           ctx.save_for_backward(*x8.kept, *w8.kept); ctx.call = call
backward:  dy8 = call.cast_gradient(dy, offsets, for_input_gradient=..., for_weight_gradient=...)
           dx = call.input_gradient(dy8, w_kept, offsets, dy.dtype)
           call.weight_gradient(dy8, x_kept, offsets, out)
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.arrays.torch import backend_of, is_capturing
from fusedops.fp8.delayed import GRADIENT, INPUT, WEIGHT
from fusedops.fp8.parameter import Fp8Tensor
from fusedops.fp8.recipe import Recipe
from fusedops.fp8.recomputation import never_saved
from fusedops.ops import fp8

Weights = Tensor | Sequence[Tensor]  # [groups?, outputs, inputs] with any strides, or a list of [batch?, ...] ones
Kept = Sequence[Any]  # `Operand.kept`, as it comes back from `saved_tensors`


class Operand(NamedTuple):
    """A quantised matrix, or stack of them."""

    plain: Tensor | None  # for sums along a row
    transposed: Tensor | None  # for sums along a column
    inverse_scales: Tensor | None
    rows: int

    @property
    def kept(self) -> tuple[Tensor | None, Tensor | None]:
        """What backward needs of an input or a weight."""
        return self.transposed, self.inverse_scales


class UsedScales(NamedTuple):
    """The delayed scales of a cast that may be repeated."""

    scales: Tensor
    inverse_scales: Tensor
    warm: bool  # or else the repeat must find the amax again


@dataclass
class _CachedWeights:
    key: tuple[Any, ...]
    operand: Operand
    scales: UsedScales | None
    captured: bool


class WeightCache:
    """The weights that the first microbatch quantised."""

    entry: _CachedWeights | None = None


def by_gemm(tensor: Tensor, batch: int) -> Tensor:
    """A view of [batch * outputs, inputs] as [batch, outputs, inputs]."""
    return tensor.unflatten(0, (batch, -1)) if tensor.ndim == 2 and batch > 1 else tensor


class Call(ABC):
    """Made by `Scaling.begin`. Each cast is for one use a call, inside an autograd Function. Offsets may be None.

    A checkpoint's recomputation gets the same object again, and its casts then repeat the first ones.
    """

    traced = False  # made for a compiled graph, which keeps no weights between calls

    def __init__(self, recipe: Recipe, gemms: int, dtype: torch.dtype, cache: WeightCache) -> None:
        self.recipe, self.gemms = recipe, gemms
        self.dtype = dtype  # of the result: autocast's, or else the input's
        self.cache = cache
        self.used: dict[int, UsedScales] = {}  # by role
        self._has_cast_weights = False
        # Weak, since a graph that has run keeps its calls for as long as its loss is held.
        self._cached: weakref.ref[_CachedWeights] | None = None

    @never_saved
    def cast_input(
        self, x: Tensor, offsets: Tensor | None, *, gather: Tensor | None = None, for_weight_gradient: bool
    ) -> Operand:
        return self._cast_rows(INPUT, x, offsets, gather, True, for_weight_gradient)

    def cast_gradient(
        self,
        dy: Tensor,
        offsets: Tensor | None,
        *,
        gather: Tensor | None = None,
        for_input_gradient: bool,
        for_weight_gradient: bool,
    ) -> Operand:
        return self._cast_rows(GRADIENT, dy, offsets, gather, for_input_gradient, for_weight_gradient)

    @never_saved
    def cast_weights(
        self, weights: Weights, *, is_first_microbatch: bool | None = None, for_input_gradient: bool
    ) -> Operand:
        """Only `is_first_microbatch=False` reuses the cast of an earlier call, which must have said True or False."""
        weights = [weights] if isinstance(weights, Tensor) else weights
        if self.traced:
            entry = None
        elif self._has_cast_weights:
            entry = None if self._cached is None else self._cached()
        else:
            entry = self._cached_weights(weights, is_first_microbatch, for_input_gradient)
            self._has_cast_weights, self._cached = True, None if entry is None else weakref.ref(entry)
        if entry is None:
            return self._cast_weights(weights, True, for_input_gradient, False)
        if not for_input_gradient:
            return entry.operand._replace(transposed=None)
        if entry.operand.transposed is None:
            entry.operand = entry.operand._replace(transposed=self._late_transposed(entry.operand, weights))
        return entry.operand

    def _late_transposed(self, kept: Operand, weights: Sequence[Tensor]) -> Tensor | None:
        """The layout for dx, if the first microbatch needed none. Made from the cached codes, to fit their scales."""
        if kept.plain is None or kept.inverse_scales is None:
            return self._cast_weights(weights, False, True, False).transposed
        codes = kept.plain[..., : weights[0].shape[-1]]  # without the padding
        return fp8.arrange_codes(backend_of(codes), codes, kept.inverse_scales, codes=False, transposed=True).transposed

    def _cached_weights(self, weights: Sequence[Tensor], first: bool | None, transposed: bool) -> _CachedWeights | None:
        cache, weight = self.cache, weights[0]
        if first is None:
            cache.entry = None
            return None
        key = self.recipe, self.dtype, weight.device, weight.shape, torch.is_inference_mode_enabled()
        if first or cache.entry is None or cache.entry.key != key:
            cache.entry = None  # frees its memory for the next
            operand = self._cast_weights(weights, True, transposed, True)
            cache.entry = _CachedWeights(key, operand, self.used.get(WEIGHT), is_capturing(weight))
        elif is_capturing(weight) and not cache.entry.captured:
            raise RuntimeError(
                "fp8: a CUDA graph with is_first_microbatch=False would reuse one cast of the weights for ever: "
                "capture the call with is_first_microbatch=True first"
            )
        elif cache.entry.scales is not None:
            self.used[WEIGHT] = cache.entry.scales
        return cache.entry

    def _values_of(self, weights: Sequence[Tensor]) -> list[Tensor]:
        batch = self.gemms // len(weights)
        return [by_gemm(each.rounded() if isinstance(each, Fp8Tensor) else each, batch) for each in weights]

    @abstractmethod
    def _cast_rows(
        self, role: int, matrix: Tensor, offsets: Tensor | None, gather: Tensor | None, plain: bool, transposed: bool
    ) -> Operand: ...

    @abstractmethod
    def _cast_weights(self, weights: Sequence[Tensor], plain: bool, transposed: bool, cached: bool) -> Operand: ...

    @abstractmethod
    def gemm(self, x: Operand, weight: Operand, offsets: Tensor | None, bias: Weights | None) -> Tensor:
        """[rows, outputs], in `self.dtype`. Rows past the last group are zeros."""

    @abstractmethod
    def input_gradient(self, dy: Operand, weight: Kept, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
        """[rows, inputs]. Rows past the last group are zeros."""

    @abstractmethod
    def weight_gradient(
        self, dy: Operand, x: Kept, offsets: Tensor | None, out: Weights, *, accumulate: bool = False
    ) -> None:
        """Into `out`, shaped as the weights, of `self.dtype` or fp32; fp32 to `accumulate`."""
