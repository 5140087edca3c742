"""Finding which form of the RoPE kernel, if any, computes a function like `apply_rotary_pos_emb`."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedops.autograd.function import call
from fusedops.autograd.rope import RoPEFunction, detach_without_grad

from . import probe
from .guards import DTYPES
from .probe import UnrecognisedError

_SHAPING = {"shape", "size", "dim", "ndim", "unsqueeze", "getitem", "chunk", "split", "cat", "concat", "stack"}
_OPERATIONS = probe.ARITHMETIC | probe.CASTS | _SHAPING | {"flatten", "view", "reshape", "repeat_interleave"}
_HEAD_DIM = 32


class Form(NamedTuple):
    interleaved: bool
    # "whole": a column a channel. "spread": the first half's columns serve a pair each (GLM).
    # "half": a column a pair, and no second half (gpt-oss).
    tables: str


_FORMS = (Form(False, "whole"), Form(True, "whole"), Form(True, "spread"), Form(False, "half"))


def apply(form: Form, in_fp32: bool, dim: int, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return call(RoPEFunction, q, k, *detach_without_grad(*whole_tables(form, cos, sin)), dim, form.interleaved, in_fp32)


def whole_tables(form: Form, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """With a column for each channel, as the kernels read them."""
    if form.tables == "spread":
        cos, sin = (table[..., : table.shape[-1] // 2].repeat_interleave(2, dim=-1) for table in (cos, sin))
    elif form.tables == "half":
        cos, sin = torch.cat((cos, cos), dim=-1), torch.cat((sin, sin), dim=-1)
    return cos, sin


class Finding(NamedTuple):
    form: Form
    names: tuple[str, ...]  # of the function's arguments
    understood: frozenset[str]  # those that a fused call may pass
    default_dim: int
    # (q's dtype, the tables', partial) -> compute_in_fp32. A case that is missing falls back.
    cases: dict[tuple[torch.dtype, torch.dtype, bool], bool]


def examine(function: Callable[..., Any]) -> Finding:
    parameters = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
    names = tuple(parameters)
    if names[2:4] != ("cos", "sin") or any(parameters[name].default is inspect.Parameter.empty for name in names[4:]):
        raise UnrecognisedError("its arguments are not (q, k, cos, sin)")

    def stock(*inputs: Tensor, **options: Any) -> Any:
        copies = [tensor.clone() for tensor in inputs]
        with probe.OnlyOperations(_OPERATIONS):
            result = function(*copies, **options)
        if not all(map(torch.equal, copies, inputs)):
            raise UnrecognisedError("it overwrites its inputs")
        return result

    for form, dim in itertools.product(_FORMS, (1, 2)):
        if _same_formula(stock, form, dim):
            break
    else:
        raise UnrecognisedError("it is not a rotation of halves or of neighbouring channels")

    understood = set(names[:4])
    if all(_same_formula(functools.partial(stock, unsqueeze_dim=other), form, other) for other in (1, 2)):
        understood.add("unsqueeze_dim")
    if _same_formula(functools.partial(stock, position_ids=object()), form, dim):  # transformers 4 ignores it
        understood.add("position_ids")

    cases = {}
    for partial in (False, True):
        if _same_formula(stock, form, dim, partial):
            for dtype, table_dtype in itertools.product(DTYPES, DTYPES):
                inputs = _inputs(form, dim, partial, dtype, table_dtype)
                expected = stock(*inputs)
                for in_fp32 in (False, True):
                    if all(map(probe.rounds_alike, apply(form, in_fp32, dim, *inputs), expected)):
                        cases[dtype, table_dtype, partial] = in_fp32
                        break
    return Finding(form, names, frozenset(understood), dim, cases)


def _inputs(form: Form, dim: int, partial: bool, dtype: torch.dtype, table_dtype: torch.dtype) -> list[Tensor]:
    q, k = probe.noise((2, 4, 5, _HEAD_DIM), 0), probe.noise((2, 3, 5, _HEAD_DIM), 1)
    if dim == 2:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    rotated = 12 if partial else _HEAD_DIM
    # Unlike real tables these repeat no column, which shows which ones the function reads.
    shape = (2, 5, rotated // 2 if form.tables == "half" else rotated)
    return [q.to(dtype), k.to(dtype), probe.noise(shape, 2).to(table_dtype), probe.noise(shape, 3).to(table_dtype)]


def _same_formula(stock: Callable[..., Any], form: Form, dim: int, partial: bool = False) -> bool:
    q, k, cos, sin = _inputs(form, dim, partial, torch.float32, torch.float32)
    try:
        expected = probe.with_gradients(lambda q, k: stock(q, k, cos, sin), q, k)
    except (RuntimeError, TypeError, IndexError, ValueError, AttributeError):  # it was written for other inputs
        return False
    return probe.close(probe.with_gradients(lambda q, k: apply(form, False, dim, q, k, cos, sin), q, k), expected)
