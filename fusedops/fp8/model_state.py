"""The scales of a model that `patch` runs in FP8. They are no part of its own `state_dict`.

{"version": 1, "weights": {name: {"recipe": the recipe's class name, "scaling": `Scaling.state_dict()`}}}
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedops import _torch
from fusedops.fp8 import delayed
from fusedops.fp8.recipe import Recipe
from fusedops.fp8.scaling import Scaling

VERSION = 1
# Where a module that runs in FP8 keeps its `recipe`, its `scalings` by weight, and `gemm_counts(module)`.
ATTRIBUTE = "_fusedops_fp8"


class _Weight(NamedTuple):
    recipe: Recipe
    scaling: Scaling
    gemm_counts: list[int]  # that its scales may be for


def state_dict(model: nn.Module) -> dict[str, Any]:
    """A copy of the scales and amax histories, to save beside the weights. It loads with `weights_only=True`."""
    weights = {
        name: {"recipe": type(weight.recipe).__name__, "scaling": weight.scaling.state_dict()}
        for name, weight in _weights("fp8.state_dict", model).items()
    }
    return {"version": VERSION, "weights": weights}


def load_state_dict(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Into a model patched with the same recipe. Any mismatch raises ValueError, and then nothing has changed."""
    caller = "fp8.load_state_dict"
    weights = _weights(caller, model)
    if not isinstance(state, Mapping):
        raise TypeError(f"{caller}: state must be a mapping, not {type(state).__name__}")
    if "version" in state and (type(state["version"]) is not int or state["version"] != VERSION):
        raise ValueError(
            f"{caller}: state has format version {state['version']!r}, but this fusedops reads only version {VERSION}"
        )
    if state.keys() != {"version", "weights"} or not isinstance(saved := state["weights"], Mapping):
        raise ValueError(f"{caller}: state was not made by fp8.state_dict: it holds {_some(list(state))}")
    faults = [
        f"{label} {_some(names)}"
        for label, names in (
            ("it lacks", [name for name in weights if name not in saved]),
            ("the model does not run in FP8", [name for name in saved if name not in weights]),
        )
        if names
    ]
    if faults:
        raise ValueError(f"{caller}: state is of another model: {'; '.join(faults)}")

    counts = {}
    for name, weight in weights.items():
        try:
            counts[name] = _checked_gemms(weight, saved[name])
        except ValueError as error:
            raise ValueError(f"{caller}: {name}: {error}") from None
    for name, (_, scaling, _) in weights.items():
        if scaling.gemms != counts[name]:
            scaling.reset()
            scaling.gemms = counts[name]
        scaling.load_state_dict(saved[name]["scaling"])


def _weights(caller: str, model: nn.Module) -> dict[str, _Weight]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model must be a torch.nn.Module, not {type(model).__name__}")
    weights = {}
    for name, module in model.named_modules():
        if (block := vars(module).get(ATTRIBUTE)) is not None:
            path = [part for part in name.split(".") if part and part not in _torch.WRAPPED]
            for key, scaling in block.scalings.items():
                weights[".".join([*path, key])] = _Weight(block.recipe, scaling, block.gemm_counts(module))
    if not weights:
        raise ValueError(f"{caller}: no block of this model runs in FP8: call fusedops.patch(model, fp8=recipe) first")
    return weights


def _checked_gemms(weight: _Weight, entry: Any) -> int:
    """How many GEMMs `entry` is for, if it suits `weight`."""
    if not (isinstance(entry, Mapping) and entry.keys() == {"recipe", "scaling"}):
        raise ValueError("its entry must hold a recipe and a scaling")
    scaling, recipe = entry["scaling"], entry["recipe"]
    if not isinstance(scaling, Mapping):
        raise ValueError(f"its scaling must be a mapping, not {type(scaling).__name__}")
    gemms = weight.scaling.gemms
    if scaling:
        scales = scaling.get("scales")
        found = scales.shape[-1] if isinstance(scales, Tensor) and scales.ndim else None
        gemms = found if found in weight.gemm_counts else weight.gemm_counts[0]
        recipe = delayed.saved_recipe(scaling, gemms)
    if recipe != (weight.recipe if scaling else type(weight.recipe).__name__):
        raise ValueError(f"it was saved under {recipe}, but the model is patched with {weight.recipe}")
    return gemms


def _some(names: list[Any]) -> str:
    listed = ", ".join(map(str, names[:3])) or "nothing"
    return listed if len(names) <= 3 else f"{listed} and {len(names) - 3} more"
