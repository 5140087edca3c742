"""The ways to choose FP8 scales, under Transformer Engine's names."""

import enum
from dataclasses import dataclass, field

AMAX_RULES = ("max", "most_recent")


class Format(enum.Enum):
    """The formats of (inputs and weights, gradients)."""

    E4M3 = ("e4m3", "e4m3")
    E5M2 = ("e5m2", "e5m2")  # No recipe takes it: two bits of mantissa are too few for weights.
    HYBRID = ("e4m3", "e5m2")


class Recipe:
    fp8_format: Format

    def __post_init__(self) -> None:
        if self.fp8_format not in (Format.E4M3, Format.HYBRID):
            raise ValueError(
                f"{type(self).__name__}: fp8_format must be Format.E4M3 or Format.HYBRID, not {self.fp8_format}"
            )

    def delayed(self) -> bool:
        return isinstance(self, DelayedScaling)

    def float8_current_scaling(self) -> bool:
        return isinstance(self, Float8CurrentScaling)

    def mxfp8(self) -> bool:
        return isinstance(self, MXFP8BlockScaling)


@dataclass(frozen=True, kw_only=True)
class DelayedScaling(Recipe):
    """A scale for each GEMM's operand, from earlier calls: fp8_max / amax / 2 ** margin.

    amax is the largest magnitude in the last `amax_history_len` calls ("max"), or in the last one ("most_recent").
    With `reduce_amax` it is also the largest on any rank of the `fp8_group`, or else of the layer's `tp_group`.
    """

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"
    reduce_amax: bool = field(default=True, compare=False, repr=False)  # Saved scales serve with it on or off.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.margin, int) or abs(self.margin) > 64:
            raise ValueError(f"DelayedScaling: margin must be an integer from -64 to 64, not {self.margin!r}")
        if not isinstance(self.amax_history_len, int) or self.amax_history_len < 1:
            raise ValueError(
                f"DelayedScaling: amax_history_len must be a positive integer, not {self.amax_history_len!r}"
            )
        if self.amax_compute_algo not in AMAX_RULES:
            raise ValueError(
                f"DelayedScaling: amax_compute_algo must be 'max' or 'most_recent', not {self.amax_compute_algo!r}"
            )


@dataclass(frozen=True, kw_only=True)
class Float8CurrentScaling(Recipe):
    """A scale for each GEMM's operand, from the operand itself: fp8_max / amax. It costs one more read."""

    fp8_format: Format = Format.HYBRID


@dataclass(frozen=True, kw_only=True)
class MXFP8BlockScaling(Recipe):
    """A power-of-two scale for each 32 values along a GEMM's sum. The GEMMs run in wider arithmetic."""

    fp8_format: Format = Format.E4M3


def recipe_or_default(name: str, recipe: Recipe | None) -> Recipe:
    if recipe is None:
        return DelayedScaling()
    if not isinstance(recipe, DelayedScaling | Float8CurrentScaling | MXFP8BlockScaling):
        raise TypeError(f"{name} must be a DelayedScaling, Float8CurrentScaling or MXFP8BlockScaling, not {recipe!r}")
    return recipe
