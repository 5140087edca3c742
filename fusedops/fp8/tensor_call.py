"""The two recipes with one scale for each GEMM's operand, whose GEMMs take FP8 codes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops import runtime
from fusedops.arrays import Backend
from fusedops.arrays.torch import backend_of, is_capturing
from fusedops.fp8 import reduction
from fusedops.fp8.call import Call, Kept, Operand, UsedScales, WeightCache, Weights, by_gemm
from fusedops.fp8.delayed import GRADIENT, INPUT, WEIGHT, DelayedState, format_of
from fusedops.fp8.parameter import Fp8Tensor
from fusedops.fp8.recipe import Recipe
from fusedops.fp8.recomputation import never_saved
from fusedops.ops import fp8

Caster = Callable[[Tensor | None, Tensor | None, bool], fp8.Cast]  # of (scales, amax, warm)


@torch.compiler.assume_constant_result
def _has_cublas() -> bool:
    return runtime.cublas_lt() is not None


class TensorCall(Call):
    # The cast and amax of the input, if a norm has made them by `Scaling.next_input_scales`.
    coded_input: tuple[fp8.Cast, Tensor] | None = None

    def __init__(
        self,
        recipe: Recipe,
        gemms: int,
        dtype: torch.dtype,
        cache: WeightCache,
        state: DelayedState | None,  # None for current scaling
        repeatable: bool,
        group: Any = None,  # of the ranks that share the delayed scales
    ) -> None:
        super().__init__(recipe, gemms, dtype, cache)
        self._state, self.repeatable, self._group = state, repeatable, group

    def next_scales(self, role: int) -> Tensor:
        """The delayed scales that `scaled` would give to a cast."""
        assert self._state is not None
        if role in self.used:
            return self.used[role].scales
        if role in self._state.waiting:
            reduction.settle(self._state)
        return self._state.scales_of[role]

    def scaled(self, backend: Backend, role: int, like: Tensor, cast: Caster, remember: bool) -> fp8.Cast:
        if role in self.used:
            scales, inverse_scales, warm = self.used[role]
            repeated = cast(scales, None if warm else torch.zeros_like(scales), warm)
            return repeated._replace(inverse_scales=inverse_scales)
        state = self._state
        if state is None:
            return cast(None, None, False)
        if role in state.waiting:
            reduction.settle(state)
        scales, amax, warm = state.scales_of[role], state.amax_of[role], state.is_warm(backend, role)
        # Cloned before the cast: running out of memory after it would leave its amax uncleared for the next call.
        used = scales.clone() if remember else None
        result = cast(scales, amax, warm)
        if used is not None:  # Cold scales may be loaded under a captured graph.
            self.used[role] = UsedScales(used, result.inverse_scales, warm and not is_capturing(like))
        if self._group is None:
            state.advance(backend, role, amax, result.inverse_scales)
        else:
            reduction.defer(backend, state, role, result.inverse_scales, self._group)
        return result

    def _cast_rows(
        self, role: int, matrix: Tensor, offsets: Tensor | None, gather: Tensor | None, plain: bool, transposed: bool
    ) -> Operand:
        backend, format = backend_of(matrix), format_of(self.recipe.fp8_format, role)
        matrix, layouts = backend.dense_rows(matrix), {"codes": plain, "transposed": transposed}

        def cast(scales: Tensor | None, amax: Tensor | None, warm: bool) -> fp8.Cast:
            return fp8.cast(backend, matrix, offsets, scales, amax, format, gather=gather, warm=warm, **layouts)

        result = self.scaled(backend, role, matrix, cast, self.repeatable and role != GRADIENT)
        return Operand(*result, (matrix if gather is None else gather).shape[0])

    @never_saved
    def cast_shared_input(self, x: Tensor, others: Sequence["TensorCall"], for_weight_gradient: bool) -> Operand:
        """One cast, by this call's scale, for `others` too. Their histories get its amax, as they would apart."""
        backend = backend_of(x)

        def share(result: fp8.Cast, amax: Tensor | None) -> fp8.Cast:
            def hand_in(scales: Tensor | None, into: Tensor | None, warm: bool) -> fp8.Cast:
                if into is not None and amax is not None:
                    into.copy_(amax)
                return result

            for other in others:
                other.scaled(backend, INPUT, x, hand_in, False)
            return result

        if self.coded_input is not None:
            assert self._state is not None
            (result, found), self.coded_input = self.coded_input, None  # The call lives until backward.
            self._state.advance(backend, INPUT, found, share(result, found).inverse_scales)
            return Operand(*result, x.shape[0])
        x = backend.dense_rows(x)

        def cast(scales: Tensor | None, amax: Tensor | None, warm: bool) -> fp8.Cast:
            result = fp8.cast(backend, x, None, scales, amax, transposed=for_weight_gradient, warm=warm)
            return share(result, amax)  # here, as the amax is cleared once this returns

        if INPUT in self.used:
            others = ()  # A recomputation moves no history.
        result = self.scaled(backend, INPUT, x, cast, self.repeatable)
        if INPUT in self.used:
            for other in others:
                other.used[INPUT] = self.used[INPUT]
        return Operand(*result, x.shape[0])

    @never_saved
    def cast_gated_input(self, gate: Tensor, up: Tensor, activation: str, for_weight_gradient: bool) -> Operand:
        """`cast_input` of activation(gate) * up."""
        backend = backend_of(gate)

        def cast(scales: Tensor | None, amax: Tensor | None, warm: bool) -> fp8.Cast:
            return fp8.gate_forward(
                backend, gate, up, activation, scales, amax, transposed=for_weight_gradient, warm=warm
            )

        return Operand(*self.scaled(backend, INPUT, gate, cast, self.repeatable), gate.shape[0])

    def cast_gated_gradients(
        self,
        up_call: "TensorCall",
        dy: Tensor,
        gate: Tensor,
        up: Tensor,
        activation: str,
        plain: bool,
        transposed: bool,
    ) -> list[Operand]:
        """The `cast_gradient` of this call, which made gate, and of `up_call`. dy is that of activation(gate) * up."""
        backend, format = backend_of(dy), format_of(self.recipe.fp8_format, GRADIENT)
        made: list[fp8.Cast] = []

        # One launch needs both calls' scales, so the second call's cast runs within the first's.
        def cast_gate(gate_scales: Tensor | None, gate_amax: Tensor | None, gate_warm: bool) -> fp8.Cast:
            def cast_up(scales: Tensor | None, amax: Tensor | None, warm: bool) -> fp8.Cast:
                scalings = (gate_scales, gate_amax), (scales, amax)
                options = {"codes": plain, "transposed": transposed, "warm": warm and gate_warm}
                dgate, dup = fp8.gate_backward(backend, dy, gate, up, activation, scalings, format, **options)
                made.append(dgate)
                return dup

            made.append(up_call.scaled(backend, GRADIENT, dy, cast_up, False))
            return made[0]

        dgate = self.scaled(backend, GRADIENT, dy, cast_gate, False)
        return [Operand(*dgate, dy.shape[0]), Operand(*made[1], dy.shape[0])]

    @never_saved
    def cast_one_layout(self, weight: Tensor, transposed: bool) -> Operand:
        """For forward, and then `transposed` for backward, with forward's scale. Not for a traced call."""
        return self._cast_weights([weight], not transposed, transposed, True)

    def _cast_weights(self, weights: Sequence[Tensor], plain: bool, transposed: bool, cached: bool) -> Operand:
        batch = self.gemms // len(weights)
        coded = [each for each in weights if isinstance(each, Fp8Tensor) and each.inverse_scales.shape == (batch,)]
        if len(coded) == len(weights):
            codes, scales = [by_gemm(each.codes, batch) for each in coded], [each.inverse_scales for each in coded]
            result = fp8.arrange_codes(backend_of(codes[0]), codes, scales, codes=plain, transposed=transposed)
            return Operand(*result, codes[0].shape[-2])

        values = self._values_of(weights)
        backend = backend_of(values[0])

        def cast(scales: Tensor | None, amax: Tensor | None, warm: bool) -> fp8.Cast:
            return fp8.cast_weight(backend, values, scales, amax, codes=plain, transposed=transposed, warm=warm)

        return Operand(*self.scaled(backend, WEIGHT, values[0], cast, cached or self.repeatable), values[0].shape[-2])

    def gemm(self, x: Operand, weight: Any, offsets: Tensor | None, bias: Weights | None) -> Tensor:
        operands = x.plain, x.inverse_scales, weight.plain, weight.inverse_scales
        return fp8.gemm(backend_of(weight.plain), *operands, offsets, self.dtype, bias, zero_rest=True)

    def input_gradient(self, dy: Operand, weight: Kept, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
        operands = dy.plain, dy.inverse_scales, weight[0], weight[1]
        format = format_of(self.recipe.fp8_format, GRADIENT)
        return fp8.gemm(backend_of(weight[0]), *operands, offsets, dtype, x_format=format, zero_rest=True)

    def add_input_gradient(self, dy: Operand, weight: Kept, dx: Tensor) -> None:
        """For a lone GEMM."""
        backend, operands = backend_of(dx), (dy.plain, dy.inverse_scales, weight[0], weight[1])
        if not dx.is_cuda or (fp8.suits_cublas(weight[0]) and _has_cublas()):
            format = format_of(self.recipe.fp8_format, GRADIENT)
            fp8.gemm(backend, *operands, None, dx.dtype, x_format=format, accumulate=True, out=dx)
        else:
            dx.add_(self.input_gradient(dy, weight, None, dx.dtype))

    def weight_gradient(
        self, dy: Operand, x: Kept, offsets: Tensor | None, out: Weights, *, accumulate: bool = False
    ) -> None:
        operands = dy.transposed, dy.inverse_scales, x[0], x[1]
        format = format_of(self.recipe.fp8_format, GRADIENT)
        fp8.weight_gradient(backend_of(x[0]), *operands, offsets, dy.rows, out, dy_format=format, accumulate=accumulate)
