"""Finding which form of the RoPE kernel, if any, computes a function like `apply_rotary_pos_emb`."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedops.hf.attention.rope_forms import FORMS, Form, apply
from fusedops.hf.core import DTYPES, UnrecognisedError, probe

_SHAPING = {"shape", "size", "dim", "ndim", "unsqueeze", "getitem", "chunk", "split", "cat", "concat", "stack"}
_RESHAPING = {"flatten", "unflatten", "view", "reshape", "transpose", "repeat_interleave"}
_COMPLEX = {"view_as_complex", "view_as_real", "device"}
_OPERATIONS = probe.ARITHMETIC | probe.CASTS | _SHAPING | _RESHAPING | _COMPLEX
_WRONG_INPUTS = (RuntimeError, TypeError, IndexError, ValueError, AttributeError, AssertionError)
_HEAD_DIM = 32


class Signature(NamedTuple):
    """What a function calls its tensors."""

    q: str
    k: str | None  # None: it rotates one tensor a call
    tables: tuple[str, ...]  # cos and sin, or one of complex numbers


class Rotation:
    """What a function like `apply_rotary_pos_emb` computes, and for which calls. Raises if no kernel does that."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
        self.names = tuple(parameters)
        required = [name for name in self.names if parameters[name].default is inspect.Parameter.empty]
        self.signature = q, k, tables = _signature(self.names, required)
        for form, dim in itertools.product(FORMS, (1, 2)):
            if (prober := _Prober(function, self.signature, form, dim, k is not None)).agrees():
                break
        else:
            raise UnrecognisedError("it is not a rotation of halves or of neighbouring channels")

        widths = [False]  # whether only part of a head is rotated
        for form in (prober.form, prober.form._replace(trailing=True)):
            if prober._replace(form=form).agrees(partial=True):
                prober, widths = prober._replace(form=form), [False, True]
                break
        self.form, self.default_dim = prober.form, dim

        understood = {q, *tables} | ({k} if k else set())
        if all(prober._replace(dim=other).agrees(unsqueeze_dim=other) for other in (1, 2)):
            understood.add("unsqueeze_dim")
        if prober.agrees(position_ids=object()):  # transformers 4 ignores it
            understood.add("position_ids")
        self.understood = frozenset(understood)  # the arguments that a fused call may pass

        self.cases = {}  # (q's dtype, the tables', partial) -> compute_in_fp32. A case that is missing falls back.
        table_dtypes = DTYPES if len(tables) == 2 else [torch.float32]
        for partial, dtype, table_dtype in itertools.product(widths, DTYPES, table_dtypes):
            if (in_fp32 := prober.rounding(partial, dtype, table_dtype)) is not None:
                self.cases[dtype, table_dtype, partial] = in_fp32
        self.may_lack_k = all(prober._replace(has_k=False).agrees(partial) for partial in widths)
        # Vision towers pass q and k as [tokens, heads, channels].
        self.may_lack_batch = dim == 2 and all(prober._replace(has_batch=False).agrees(partial) for partial in widths)


def _signature(names: tuple[str, ...], required: list[str]) -> Signature:
    if set(names[2:4]) == {"cos", "sin"} and len(required) <= 4:
        return Signature(names[0], names[1], ("cos", "sin"))
    if set(names[1:3]) == {"cos", "sin"} and len(required) <= 3:
        return Signature(names[0], None, ("cos", "sin"))
    if len(required) == 3:
        return Signature(names[0], names[1], (names[2],))
    raise UnrecognisedError("its arguments are not (q, k, cos, sin), (x, cos, sin) or (q, k, complex table)")


class _Prober(NamedTuple):
    function: Callable[..., Any]
    signature: Signature
    form: Form
    dim: int
    has_k: bool
    has_batch: bool = True

    def agrees(self, partial: bool = False, **options: Any) -> bool:
        """In values and gradients, in fp32."""
        *tensors, cos, sin = self._inputs(partial, torch.float32, torch.float32)
        try:
            expected = probe.with_gradients(lambda *leaves: self._stock(*leaves, cos, sin, **options), *tensors)
        except _WRONG_INPUTS:
            return False
        ours = probe.with_gradients(lambda *leaves: self._ours(False, *leaves, cos, sin), *tensors)
        return probe.close(ours, expected)

    def rounding(self, partial: bool, dtype: torch.dtype, table_dtype: torch.dtype) -> bool | None:
        """The `compute_in_fp32` that rounds as the function does, if either."""
        inputs = self._inputs(partial, dtype, table_dtype)
        expected = self._stock(*inputs)
        for in_fp32 in (False, True):
            ours = self._ours(in_fp32, *inputs)
            if all(map(probe.rounds_alike, ours, expected)) if self.has_k else probe.rounds_alike(ours, expected):
                return in_fp32
        return None

    def _inputs(self, partial: bool, dtype: torch.dtype, table_dtype: torch.dtype) -> list[Tensor]:
        """q, k if there is one, cos and sin."""
        tensors = [probe.noise((2, 4 - seed, 5, _HEAD_DIM), seed).to(dtype) for seed in range(1 + self.has_k)]
        if self.dim == 2:
            tensors = [tensor.transpose(1, 2) for tensor in tensors]
        rotated = 12 if partial else _HEAD_DIM
        # Unlike real tables these repeat no column, which shows which ones the function reads.
        shape = (2, 5, rotated // 2 if self.form.tables == "pairs" else rotated)
        tensors += [probe.noise(shape, seed).to(table_dtype) for seed in (2, 3)]
        return tensors if self.has_batch else [tensor[0] for tensor in tensors]

    def _ours(self, in_fp32: bool, *inputs: Tensor) -> Any:
        q, *others, cos, sin = inputs if self.has_batch else [tensor[None] for tensor in inputs]
        result = apply(self.form, in_fp32, self.dim, q, others[0] if others else None, cos, sin)
        return result if self.has_batch else without_batch(result)

    def _stock(self, *inputs: Tensor, **options: Any) -> Any:
        _, k, tables = self.signature
        if len(tables) == 1:
            inputs = (*inputs[:-2], torch.complex(*inputs[-2:]))

        def call(*copies: Tensor) -> Any:
            first = copies[: -len(tables)] + ((None,) if k is not None and not self.has_k else ())
            return self.function(*first, **dict(zip(tables, copies[-len(tables) :], strict=True)), **options)

        result = probe.call_on_copies(call, inputs, probe.OnlyOperations(_OPERATIONS))
        if isinstance(result, tuple) != self.has_k:
            raise TypeError("it returns other tensors than it is given")
        return result


def without_batch(result: Any) -> Any:
    return (result[0].squeeze(0), result[1].squeeze(0)) if isinstance(result, tuple) else result.squeeze(0)
