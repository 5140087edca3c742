"""When the start of an attention block can run as one node. Any other call runs its blocks, and their joins, apart."""

from typing import Any

import torch
from torch import Tensor

from fusedops import _C, _torch
from fusedops.arrays.torch import DIRECT, backend_of
from fusedops.autograd.function import call, cast_with_masters
from fusedops.autograd.qkv_rope import QKVRoPEFunction
from fusedops.hf.attention import rope_forms
from fusedops.hf.attention.rope import FusedRotation
from fusedops.hf.core import patch_of
from fusedops.hf.layer import narrowing
from fusedops.hf.linear import dense
from fusedops.hf.norm.patch import NormPatch
from fusedops.hf.report import JoinCounter


def run(
    counter: JoinCounter,
    rotation: FusedRotation,
    x: Any,
    shape: Any,
    tables: Any,
    projections: Any,
    norms: Any,
    lookup: narrowing.Lookup | None,
) -> tuple[Tensor, Tensor, Tensor] | None:
    """The rotated q and k, and v; or None. `shape` splits a projection into heads. `norms` are q's and k's, or ()."""
    if type(x) is not Tensor or backend_of(x) is not DIRECT or x.is_nested:
        return None
    dtype, autocast = x.dtype, None
    if _torch.is_any_autocast_enabled():  # The node gives autocast's dtype, where the block's own q and k may be fp32.
        if (narrow := narrowing.rotation_dtype(lookup, x)) is None:
            return None
        dtype, autocast = narrow, x.device.type
    if type(shape) is not tuple or x.ndim != 3 or shape[:-1] != (*x.shape[:2], -1) or not x.numel():
        return None
    if type(tables) is not tuple or len(tables) != 2 or not rotation.has_usual_order or rotation.default_dim != 1:
        return None
    width, weights, formulas, counters, normed = shape[3], [], set(), [rotation.counter], dtype
    for norm in norms:
        patch = patch_of(norm)
        if type(patch) is not NormPatch or len(patch.shapes) != 1 or not patch.is_whole_call(norm):
            return None
        weight = norm._parameters.get(patch.shapes[0][0])
        case = None if weight is None else patch.cases.get((dtype, weight.dtype, autocast))
        # A norm that does not save its weight would need a copy of it.
        if weight is None or case is None or not (weight.shape == (width,) == patch.shapes[0][1] and case[2][1]):
            return None
        weights.append(weight)
        formulas.add((case[0], weight.dtype))
        normed = case[1]
        counters.append(patch.counter)
    parameters = dense.shared_parameters(x, projections, *tables, *weights)
    if parameters is None or (torch.is_grad_enabled() and not (x.requires_grad and parameters[0].requires_grad)):
        return None
    if not 0 < width <= _C.NORM_ROPE_MOST_CHANNELS or any([each.shape[0] % width for each in parameters[::2]]):
        return None
    heads = shape[0], 1, shape[1], width
    in_fp32 = rotation.case(1, normed, normed, heads, heads, *tables)
    if isinstance(in_fp32, str) or rotation.form.moves_channels:
        return None
    rounds_once = in_fp32 or normed != dtype or tables[0].dtype != dtype
    options: dict[str, Any] = {"interleaved": rotation.form.interleaved, "compute_in_fp32": rounds_once}
    if norms:
        formula = formulas.pop()[0]
        if formulas or formula.op != "rms_norm":
            return None
        options.update(eps=formula.eps, offset=formula.offset, weight_in_fp32=formula.weight_in_fp32)
        counter.count("norm_rope", True)
    counter.count("qkv", True, *counters)
    tables = rope_forms.whole_tables(rotation.form, in_fp32, *tables)
    x, *parameters = cast_with_masters(x, *parameters) if autocast else (x, None, *parameters)
    return call(QKVRoPEFunction, x, *(weights or (None, None)), *tables, width, options, *parameters)
