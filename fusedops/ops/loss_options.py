"""What the losses share: their options, their labels, and the reduction over tokens."""

from numbers import Integral, Real
from typing import Any, NamedTuple

from fusedops.arrays import Array, Backend
from fusedops.ops.checks import check_shape

REDUCTIONS = ("mean", "sum", "none")

# The kernels take fp32, in which a smaller cap would become 0, and so mean none.
_SMALLEST, _LARGEST = 2.0**-126, 2.0**127


class Options(NamedTuple):
    """In the order of the kernels' last arguments. `make_options` checks them."""

    ignore_index: int = -100
    label_smoothing: float = 0.0
    softcap: float = 0.0  # 0 for none
    logit_scale: float = 1.0
    z_loss: float = 0.0


class DivergenceOptions(NamedTuple):
    """Likewise, from `make_divergence_options`. The caps and the scales have been divided by the temperature."""

    beta: float = 0.5
    complement: float = 0.5  # 1 - beta
    softcap: float = 0.0
    logit_scale: float = 1.0
    teacher_softcap: float = 0.0
    teacher_logit_scale: float = 1.0


DEFAULT, DEFAULT_DIVERGENCE = Options(), DivergenceOptions()


def _number(op: str, name: str, value: Any, least: float, most: float, wanted: str) -> float:
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{op}: {name} must be a number, not {type(value).__name__}")
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(f"{op}: {name} is too large") from None
    if not least <= number <= most:
        raise ValueError(f"{op}: {name} is {value} but must be {wanted}")
    return number


def _cap_and_scale(op: str, side: str, softcap: float | None, logit_scale: float) -> tuple[float, float]:
    wanted = "positive and finite, or None"
    cap = 0.0 if softcap is None else _number(op, side + "softcap", softcap, _SMALLEST, _LARGEST, wanted)
    return cap, _number(op, side + "logit_scale", logit_scale, -_LARGEST, _LARGEST, "finite")


def make_options(
    op: str,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
) -> Options:
    """Checks a loss's keywords in the name of `op`. No kernel takes `reduction`, so the result does not hold it."""
    check_reduction(op, reduction)
    if not isinstance(ignore_index, (int, Integral)) or isinstance(ignore_index, bool):
        raise TypeError(f"{op}: ignore_index must be an integer, not {type(ignore_index).__name__}")
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"{op}: ignore_index is {ignore_index} but must fit in 64 bits")
    return Options(
        int(ignore_index),
        _number(op, "label_smoothing", label_smoothing, 0.0, 1.0, "between 0 and 1"),
        *_cap_and_scale(op, "", softcap, logit_scale),
        _number(op, "z_loss", z_loss, 0.0, _LARGEST, "finite and not negative"),
    )


def make_divergence_options(
    beta: float = 0.5,
    temperature: float = 1.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
) -> DivergenceOptions:
    op = "linear_divergence"
    beta = _number(op, "beta", beta, 0.0, 1.0, "between 0 and 1")
    if 0.0 < beta < _SMALLEST:  # It must not round to 0, which is another divergence.
        beta = _SMALLEST
    temperature = _number(op, "temperature", temperature, _SMALLEST, _LARGEST, "positive and finite")
    sides = _cap_and_scale(op, "", softcap, logit_scale)
    maps = (*sides, *_cap_and_scale(op, "teacher_", teacher_softcap, teacher_logit_scale))
    for each in maps:
        if each != 0.0 and not _SMALLEST <= abs(each) / temperature <= _LARGEST:
            raise ValueError(f"{op}: a cap or a scale of {each} over a temperature of {temperature} is beyond fp32")
    return DivergenceOptions(beta, 1.0 - beta, *[each / temperature for each in maps])


def check_reduction(op: str, reduction: str) -> None:
    if not isinstance(reduction, str) or reduction not in REDUCTIONS:
        raise ValueError(f"{op}: reduction is {reduction!r} but must be 'mean', 'sum' or 'none'")


def check_chunk_tokens(op: str, chunk_tokens: int | None) -> None:
    if chunk_tokens is None:
        return
    if not isinstance(chunk_tokens, (int, Integral)) or isinstance(chunk_tokens, bool):
        raise TypeError(f"{op}: chunk_tokens must be an integer or None, not {type(chunk_tokens).__name__}")
    if chunk_tokens < 1:
        raise ValueError(f"{op}: chunk_tokens is {chunk_tokens} but must be at least 1")


def check_labels(op: str, labels: Array, rows: Array, rows_name: str) -> None:
    """There is one label for each of the `rows`. Their dtype and device are left for the binding to check."""
    if rows.ndim == 0:
        raise ValueError(f"{op}: {rows_name} has shape [] but must have at least one dimension")
    check_shape(f"{op}: labels", labels, tuple(rows.shape[:-1]), rows_name)


def by_token(array: Array | None) -> Array | None:
    """One dimension, as the kernels take it. For a contiguous array this is a view."""
    if array is None or array.ndim == 1:
        return array
    return array.reshape(-1) if hasattr(array, "reshape") else array.__array_namespace__().reshape(array, (-1,))


def token_results(
    backend: Backend, like: Array, labels: Array, return_entropy: bool, return_predicted: bool
) -> tuple[Array, Array | None, Array | None]:
    """Room for (losses, entropy, predicted), in the labels' shape. Predictions have the labels' dtype too."""
    shape = labels.shape
    return (
        backend.empty(like, shape, backend.float32),
        backend.empty(like, shape, backend.float32) if return_entropy else None,
        backend.empty(like, shape, labels.dtype) if return_predicted else None,
    )


def reduce(
    backend: Backend, losses: Array, labels: Array, options: Options, reduction: str
) -> tuple[Array, Array | None]:
    """(loss, divisor). Only a mean has a divisor: the number of tokens that count, or 1 if there are none."""
    if reduction == "none":
        return losses, None
    total = backend.empty(losses, ())
    divisor = backend.empty(losses, ()) if reduction == "mean" else None
    backend.kernels.reduce_losses(by_token(losses), by_token(labels), total, divisor, options.ignore_index)
    return total, divisor
