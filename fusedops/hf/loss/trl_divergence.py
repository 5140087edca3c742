"""TRL's distillation trainer takes both heads and their divergence from one function, which it has no hook to replace.

So the method that calls it is rebuilt for the patched trainer, over a private copy of its globals.
"""

import inspect
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from fusedops.arrays.dlpack import is_dtensor_type
from fusedops.functional.losses import linear_divergence
from fusedops.hf.core import Guard, UnrecognisedError, probe, unsupported
from fusedops.hf.report import CallCounter
from fusedops.hf.rewrite.rebuild import with_globals
from fusedops.nn import zero

METHOD = "_compute_loss"
_FUNCTION = "_chunked_divergence_loss"


def distils(kind: type) -> bool:
    return any(_calls_function(vars(base).get(METHOD)) for base in kind.__mro__)


def _calls_function(method: Any) -> bool:
    return isinstance(method, FunctionType) and _FUNCTION in inspect.unwrap(method).__code__.co_names


class FusedDivergence:
    """Runs in place of that method of a trainer's class."""

    def __init__(self, kind: Any, counter: CallCounter) -> None:
        self.method, self.counter, self.refusal = getattr(kind, METHOD), counter, None
        try:
            with probe.neutral_state(), probe.failures_as_unrecognised():
                if not _calls_function(self.method):
                    raise UnrecognisedError(f"{kind.__name__} overrides `{METHOD}`")
                body = inspect.unwrap(self.method)
                self.function = body.__globals__[_FUNCTION]
                _require_formula(self.function)
                self.guard = Guard(None, replaced=[self.function], rebuilt=body)
                self.rebuilt = with_globals(self.method, {_FUNCTION: self.divergence})
        except UnrecognisedError as reason:
            self.refusal = f"TRL's divergence is not recognised: {reason}"

    def __call__(self, trainer: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
        is_replaced = getattr(stock, "__func__", None) is not self.method
        if reason := self.refusal or (f"`{METHOD}` was replaced" if is_replaced else self.guard.changed()):
            self.counter.count_fallback(reason)
            return stock(*args, **kwargs)
        return self.rebuilt(trainer, *args, **kwargs)

    def divergence(self, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        arrays = [each for each in given if isinstance(each, Tensor) and each.ndim and each.is_floating_point()]
        if any(hasattr(each, zero.MARK) or is_dtensor_type(type(each)) for each in arrays):
            reason: str | None = "the heads are sharded, and TRL's divergence gathers them"
        else:
            reason = unsupported(*arrays)
        if reason:
            self.counter.count_fallback(reason)
            return self.function(*args, **kwargs)
        self.counter.count_fused()
        return _divergence(*args, **kwargs)


def _divergence(
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Any = None,
    student_lm_head_bias: Tensor | None = None,
    teacher_lm_head_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_final_logit_softcapping: float | None = None,
    temperature: float = 1.0,
    vocab_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the sum of the student's entropy and the number of tokens. The parameters are named as TRL's are."""
    weight, bias = _head(student_hidden_states, student_lm_head_weight, student_lm_head_bias, vocab_size)
    teacher_weight, teacher_bias = _head(
        teacher_hidden_states, teacher_lm_head_weight, teacher_lm_head_bias, len(weight)
    )
    mask = completion_mask != 0
    total, entropy = linear_divergence(
        student_hidden_states,
        weight,
        teacher_hidden_states,
        teacher_weight,
        mask,
        beta=beta,
        temperature=temperature,
        reduction="sum",
        bias=bias,
        softcap=student_final_logit_softcapping,
        logit_scale=student_logit_scale,
        teacher_bias=teacher_bias,
        teacher_softcap=teacher_final_logit_softcapping,
        teacher_logit_scale=teacher_logit_scale,
        return_entropy=True,
    )
    tokens = mask.sum()
    count = tokens.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    return total / (count.to(total.device) if isinstance(count, Tensor) else count), entropy.sum(), tokens


def _head(hidden: Tensor, weight: Tensor, bias: Tensor | None, classes: int | None) -> list[Any]:
    """Its first `classes` rows, in the dtype of `hidden` unless autocast will choose one."""
    parts = [each if each is None or classes is None else each[:classes] for each in (weight, bias)]
    if torch.is_autocast_enabled(hidden.device.type):
        return parts
    return [None if each is None else each.to(hidden.dtype) for each in parts]


def _require_formula(function: Any) -> None:
    names = inspect.signature(function).parameters
    if list(names) != list(inspect.signature(_divergence).parameters)[: len(names)]:
        raise UnrecognisedError("it has other parameters")
    shapes = (2, 3, 4), (7, 4), (7,), (2, 3, 5), (7, 5), (7,)
    *student, hidden, weight, bias = (probe.noise(shape, seed) for seed, shape in enumerate(shapes))
    mask = torch.tensor([[1, 1, 0], [0, 1, 1]])

    def results(run: Any, beta: float, count: int | None) -> list[Tensor]:
        def loss(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
            found[:] = run(
                *(x, hidden, w, weight, mask, beta, count, b, bias, 0.5, 1.5, 3.0, 2.0, 0.7, 6)[: len(names)]
            )
            return found[0]

        found: list[Tensor] = []
        return [*probe.with_gradients(loss, *student), *found[1:]]

    for case in ((0.0, None), (0.3, 9), (1.0, None)):
        if not probe.close(results(_divergence, *case), results(function, *case)):
            raise UnrecognisedError("it computes something else")
