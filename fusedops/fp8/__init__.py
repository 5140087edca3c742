"""FP8 training, with Transformer Engine's names."""

import fusedops.autograd  # noqa: F401 (before its modules: see there)
from fusedops.fp8.context import fp8_autocast, fp8_model_init, is_fp8_available, is_mxfp8_available, reset
from fusedops.fp8.linear import fp8_linear
from fusedops.fp8.model_state import load_state_dict, state_dict
from fusedops.fp8.parameter import Fp8Tensor
from fusedops.fp8.recipe import DelayedScaling, Float8CurrentScaling, Format, MXFP8BlockScaling, Recipe
from fusedops.fp8.scaling import ScaledModule, Scaling

__all__ = [
    "DelayedScaling",
    "Float8CurrentScaling",
    "Format",
    "Fp8Tensor",
    "MXFP8BlockScaling",
    "Recipe",
    "ScaledModule",
    "Scaling",
    "fp8_autocast",
    "fp8_linear",
    "fp8_model_init",
    "is_fp8_available",
    "is_mxfp8_available",
    "load_state_dict",
    "reset",
    "state_dict",
]
