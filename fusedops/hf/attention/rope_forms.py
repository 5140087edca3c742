"""The ways in which models write a rotation, each brought to the one kernel by views and small copies."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.autograd.function import call
from fusedops.autograd.rope import RoPEFunction, RoPEOneFunction, detach_without_grad


class Form(NamedTuple):
    interleaved: bool
    # "whole": a column a channel. "pairs": a column a pair (gpt-oss, GPT-J).
    # "first half": as wide as "whole", but its first half serves as "pairs" (GLM, DeepSeek-V3).
    tables: str
    regrouped: bool = False  # Neighbours are first moved into halves, and stay there (DeepSeek-V3).
    backwards: bool = False  # by the negative angle (NanoChat)
    trailing: bool = False  # Narrow tables rotate a head's last channels (DeepSeek-V4).

    @property
    def moves_channels(self) -> bool:
        return self.regrouped or self.trailing


# The commonest first. Whether one is `trailing` shows only with narrow tables.
FORMS = (
    Form(False, "whole"),
    Form(True, "whole"),
    Form(True, "first half"),
    Form(False, "pairs"),
    Form(True, "pairs"),
    Form(False, "whole", regrouped=True),
    Form(False, "first half", regrouped=True),
    Form(False, "whole", backwards=True),
)


def apply(form: Form, in_fp32: bool, dim: int, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> Any:
    """q and k rotated, or q alone if there is no k. `dim` is that of the heads."""
    cos, sin = detach_without_grad(*whole_tables(form, in_fp32, cos, sin))
    if form.regrouped:
        q, k = _regroup(q), None if k is None else _regroup(k)
    if form.trailing and cos.shape[-1] < q.shape[-1]:
        options = cos, sin, dim, form.interleaved, in_fp32
        return _rotate_last(q, *options) if k is None else (_rotate_last(q, *options), _rotate_last(k, *options))
    if k is None:
        return call(RoPEOneFunction, q, cos, sin, dim, form.interleaved, in_fp32)
    return call(RoPEFunction, q, k, cos, sin, dim, form.interleaved, in_fp32)


def whole_tables(form: Form, in_fp32: bool, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """With a column for each channel, as the kernels read them."""
    if form.tables != "whole":
        cos, sin = _widen(form, cos), _widen(form, sin)
    elif in_fp32 and cos.dtype != torch.float32 and torch.is_grad_enabled():
        cos, sin = cos.clone(), sin.clone()  # The model saves fp32 casts, so these may be written to.
    return cos, -sin if form.backwards else sin


def _widen(form: Form, table: Tensor) -> Tensor:
    if form.tables == "first half":
        table = table[..., : table.shape[-1] // 2]
    return table.repeat_interleave(2, dim=-1) if form.interleaved else torch.cat((table, table), dim=-1)


def _regroup(x: Tensor) -> Tensor:
    return x.unflatten(-1, (x.shape[-1] // 2, 2)).transpose(-1, -2).contiguous().flatten(-2)


def _rotate_last(x: Tensor, cos: Tensor, *options: Any) -> Tensor:
    kept, rotated = x.split((x.shape[-1] - cos.shape[-1], cos.shape[-1]), dim=-1)
    return torch.cat((kept, call(RoPEOneFunction, rotated, cos, *options)), dim=-1)
