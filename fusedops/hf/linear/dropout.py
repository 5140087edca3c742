"""The dropout of an adapter that may be fused. When it is called after all, it draws the mask that the fused op would.

A hook that is there for only one pass of a checkpoint has the layer run apart in that pass. With torch's mask there and
ours in the other, the gradients would be silently wrong.
"""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedops import _torch
from fusedops.arrays.torch import backend_of, is_recording
from fusedops.autograd.lora import draw_seeds
from fusedops.hf.core import Patch, patch_of, unsupported
from fusedops.hf.report import CallCounter
from fusedops.nn.plain import is_from, is_observed
from fusedops.ops.dense import as_matrix


class DropoutPatch(Patch):
    kind = "lora"
    input_name = "input"

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        (x,) = args
        if is_dynamo_compiling() or type(x) is not Tensor or not _drops_plainly(module) or is_recording():
            return type(module).forward(module, x)
        with _torch.no_function_modes():
            mask = x.new_ones(x.shape) if x.ndim and not unsupported(x) else None
            if mask is not None:
                rows = as_matrix(mask)
                backend_of(mask).kernels.dropout(rows, draw_seeds(x, [True])[0], rows, module.p, False)
        return type(module).forward(module, x) if mask is None else x * mask * (module.p < 1 and 1 / (1 - module.p))


def _drops_plainly(dropout: Any) -> bool:
    is_torchs = is_from(nn.Dropout.forward, nn.modules.dropout) and is_from(nn.functional.dropout, nn.functional)
    return dropout.training and 0 < dropout.p <= 1 and not dropout.inplace and is_torchs


def take(dropout: nn.Module) -> None:
    if type(dropout) is nn.Dropout and "forward" not in vars(dropout) and _drops_plainly(dropout):
        DropoutPatch(dropout, CallCounter(DropoutPatch.kind, strict=False)).install()


def rate_of(dropout: nn.Module) -> float | None:
    """None if it has to be called."""
    if type(dropout) is not nn.Dropout:
        return 0.0 if type(dropout) is nn.Identity and not is_observed(dropout) else None
    take(dropout)
    patch = patch_of(dropout)
    if is_observed(dropout) and not (isinstance(patch, DropoutPatch) and patch.is_whole_call(dropout)):
        return None
    return dropout.p if _drops_plainly(dropout) else None if dropout.training and dropout.p else 0.0
