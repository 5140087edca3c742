"""DelayedScaling's scales and amax histories, and the format that they are saved in."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fusedops.arrays import Backend
from fusedops.arrays.torch import is_capturing
from fusedops.fp8.recipe import DelayedScaling, Format
from fusedops.ops import fp8

INPUT, WEIGHT, GRADIENT = ROLES = range(3)

VERSION = 1
KEYS = ("version", "recipe", "scales", "amax_history")
# Saved by index, so these may only be appended to.
_FORMATS = (Format.E4M3, Format.HYBRID)
_RULES = ("max", "most_recent")


def format_of(fp8_format: Format, role: int) -> str:
    return fp8_format.value[1 if role == GRADIENT else 0]


class _Warmth:
    """Finds out that some scales have all been set, without waiting for the GPU."""

    known = False
    _polls = 0
    _seen: Tensor | None = None

    def poll(self, scales: Tensor) -> bool:
        self._polls += 1
        # At the 2nd, 4th, 8th... cast, since an expert may stay idle for good.
        if self._polls > 1 and self._polls.bit_count() == 1 and not is_capturing(scales):
            if self._seen is None:
                with torch.inference_mode(False):
                    self._seen = torch.zeros(len(scales), dtype=scales.dtype, device="cpu", pin_memory=scales.is_cuda)
            # The copy may land at any time: a scale that has been set is never 0 again.
            self.known = all(self._seen.copy_(scales, non_blocking=True).tolist())
        return self.known


class DelayedState:
    """Only kernels and `load` write to it, and in place, so a captured CUDA graph stays valid.

    A scale is cold, and held as 0, until an amax sets it. Meanwhile each cast takes its scale from its own values.
    """

    def __init__(self, recipe: DelayedScaling, gemms: int, device: torch.device) -> None:
        self.recipe = recipe
        self.waiting: dict[int, Tensor] = {}  # by role: an amax that is yet to be reduced across ranks
        with torch.inference_mode(False):  # The state outlives an evaluation that makes it.
            self.scales = torch.zeros(len(ROLES), gemms, dtype=torch.float32, device=device)
            self.history = self.scales.new_zeros(len(ROLES), gemms, recipe.amax_history_len)
            self.scales_of, self._history_of = self.scales.unbind(), self.history.unbind()
            self.amax_of = torch.zeros_like(self.scales).unbind()
        self._warmth = [_Warmth() for _ in ROLES]

    def is_warm(self, backend: Backend, role: int) -> bool:
        """True only if none of the role's scales is cold. False costs a cast one idle launch, and changes no result."""
        warmth = self._warmth[role]
        return warmth.known or (not backend.traced and warmth.poll(self.scales_of[role]))

    def is_known_warm(self, role: int) -> bool:
        """Whether `is_warm` has already found it so."""
        return self._warmth[role].known

    def advance(self, backend: Backend, role: int, amax: Tensor, inverse_scales: Tensor | None = None) -> None:
        """Moves a cast's amax into the history. If it is not finite, that cast's `inverse_scales` become NaN."""
        settings = format_of(self.recipe.fp8_format, role), self.recipe.amax_compute_algo, self.recipe.margin
        fp8.update_scales(backend, amax, self._history_of[role], self.scales_of[role], *settings, inverse_scales)

    def load(self, scales: Tensor, history: Tensor) -> "DelayedState":
        self.waiting.clear()
        self.scales.copy_(scales.detach())
        self.history.copy_(history.detach())
        self.scales.masked_fill_((self.scales == 1) & ~self.history.any(-1), 0)  # Files hold a cold scale as 1.
        self._warmth = [_Warmth() for _ in ROLES]
        return self

    def to(self, device: torch.device) -> "DelayedState":
        return DelayedState(self.recipe, self.scales.shape[1], device).load(self.scales, self.history)

    def state_dict(self) -> dict[str, Tensor]:
        recipe = self.recipe
        options = recipe.margin, _FORMATS.index(recipe.fp8_format), _RULES.index(recipe.amax_compute_algo)
        tensors = torch.tensor(VERSION, device="cpu"), torch.tensor(options, device="cpu")
        scales = self.scales.masked_fill(self.scales == 0, 1)
        return dict(zip(KEYS, (*tensors, scales, self.history.clone()), strict=True))


def saved_recipe(state: Mapping[str, Tensor], gemms: int) -> DelayedScaling:
    """The recipe that made `state`, which is checked on the way."""
    version = state.get("version")
    if not isinstance(version, Tensor) or version.tolist() != VERSION:
        found = version.tolist() if isinstance(version, Tensor) else version
        raise ValueError(f"the FP8 state has format version {found!r}, but this fusedops reads only version {VERSION}")
    if set(state) != set(KEYS) or not all(isinstance(value, Tensor) for value in state.values()):
        raise ValueError(f"the FP8 state must hold the tensors {sorted(KEYS)}, but it holds {sorted(state)}")

    scales, history = state["scales"], state["amax_history"]
    if scales.shape != (len(ROLES), gemms) or history.shape[:-1] != scales.shape:
        raise ValueError(
            f"the FP8 state has scales of shape {list(scales.shape)} and an amax_history of {list(history.shape)}, "
            f"but this layer needs [3, {gemms}] and [3, {gemms}, length]"
        )
    if scales.dtype != torch.float32 or history.dtype != torch.float32:
        raise ValueError(f"the FP8 state must be torch.float32, but it has {scales.dtype} and {history.dtype}")
    match state["recipe"].tolist():
        case [int(margin), int(fp8_format), int(rule)] if 0 <= fp8_format < len(_FORMATS) and 0 <= rule < len(_RULES):
            return DelayedScaling(
                margin=margin,
                fp8_format=_FORMATS[fp8_format],
                amax_history_len=history.shape[-1],
                amax_compute_algo=_RULES[rule],
            )
        case unknown:
            raise ValueError(f"the FP8 state has the recipe {unknown}, which this fusedops does not know")
