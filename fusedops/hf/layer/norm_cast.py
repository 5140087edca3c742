"""When a norm may write FP8 codes in place of its result: if one FP8 node is all that reads it."""

from typing import Any

from torch import Tensor, nn

from fusedops import _C, _torch
from fusedops.arrays.torch import DIRECT, backend_of
from fusedops.autograd.coded_norm import CodedNorm
from fusedops.hf.core import patch_of
from fusedops.hf.layer.narrowing import Reader
from fusedops.hf.linear import weights
from fusedops.hf.mlp.patch import MLPPatch
from fusedops.hf.norm.patch import NormCall
from fusedops.hf.rewrite.rebuild import RebuiltPatch
from fusedops.nn import zero

JOINS_NORM = True
# The join saves the GPU about a microsecond for 2^20 values, and costs the host a second look at the layers.
LEAST_VALUES = 2**23


def plan(reader: Reader | None, norm: NormCall, x: Any, other: Any = None) -> CodedNorm | None:
    """What to fill in with the norm of x, or of x + other, in x's dtype. None if the norm has to write its values."""
    if not JOINS_NORM or reader is None or type(x) is not Tensor or backend_of(x) is not DIRECT:
        return None
    block, keyword = reader
    if x.numel() < LEAST_VALUES or not isinstance(block, nn.Module):
        return None
    patch = patch_of(block)
    if not isinstance(patch, MLPPatch | RebuiltPatch) or patch.input_readers is None:
        return None
    name, children = patch.input_readers
    if isinstance(patch, MLPPatch):
        layers = patch.projections(block)
    elif len(shared := patch.rebuilt.shared_inputs) == 1 and sorted(children) == sorted(shared[0]):
        # No further call: it would run the norm again, by when a hook may have written to its input or weight.
        layers = [block._modules.get(child) for child in shared[0]]
    else:
        return None
    if (state := weights.fp8_state(layers[0])) is None or keyword not in (None, name):
        return None
    if not patch.is_whole_call(block) or _torch.is_compiled(block) or zero.is_started() or _torch.dispatch_modes():
        return None
    if norm.dtype != x.dtype or not x.is_contiguous() or x.shape[-1] % _C.FP8_ALIGNMENT:
        return None
    if not all([each is None or type(each) in (Tensor, nn.Parameter) for each in (other, norm.weight)]):
        return None
    return state.plan_norm(x, layers, isinstance(patch, MLPPatch))
