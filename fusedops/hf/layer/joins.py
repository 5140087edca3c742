"""What a rewritten forward calls. Each helper runs its blocks as one op if it can, or else as they were written."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedops import _C, _torch
from fusedops.autograd.add_rms_norm import AddRMSNormFunction
from fusedops.autograd.function import call
from fusedops.autograd.norm_rope import NormRoPEFunction
from fusedops.autograd.residual_norm import ResidualNormFunction
from fusedops.autograd.rope import detach_without_grad
from fusedops.hf.attention import rope_forms
from fusedops.hf.attention.interface import attend_and_project
from fusedops.hf.attention.rope import FusedRotation
from fusedops.hf.core import patch_of, unsupported
from fusedops.hf.layer import narrowing, norm_cast, qkv_rope
from fusedops.hf.layer.narrowing import Lookup, Reader
from fusedops.hf.linear import dense, weights
from fusedops.hf.moe.experts import call_experts
from fusedops.hf.norm import probe as norm_probe
from fusedops.hf.norm.patch import NormCall, NormPatch
from fusedops.hf.report import JoinCounter

# A tensor, and the norm that it has yet to go through, if any.
Deferred = tuple[Any, NormCall | None]


class Joins:
    def __init__(self, counter: JoinCounter, in_fp8: bool = False) -> None:
        self.counter, self.in_fp8 = counter, in_fp8
        self.linear = functools.partial(dense.project, counter)
        self.qkv_rope = functools.partial(qkv_rope.run, counter)
        self.experts = functools.partial(call_experts, counter)
        self.attend = attend_and_project

    def add_norm(self, a: Any, b: Any, module: Any, reader: Reader | None = None) -> tuple[Any, Any]:
        """(module(a + b), a + b), for a sum that is never written to or handed on."""
        wide, other = (b, a) if isinstance(b, Tensor) and b.dtype == torch.float32 else (a, b)
        norm = _norm_call(module, wide, other)
        # Two 16-bit dtypes and odd strides would get the slow kernel, and a sum laid out otherwise than torch's.
        if (
            norm is not None
            and wide.dtype in (other.dtype, torch.float32)
            and a.shape == b.shape
            and a.is_contiguous()
            and b.is_contiguous()
        ):
            self.counter.count("add_norm", True, norm.counter)
            if self.in_fp8 and (coded := norm_cast.plan(reader, norm, wide, other)) is not None:
                self.counter.count("fp8_norm", True)
                return coded, coded.norm(wide, other, norm.weight, norm.formula[1:])
            dtype = narrowing.norm_dtype(reader, wide) if _torch.is_any_autocast_enabled() else None
            return call(AddRMSNormFunction, a, b, norm.weight, *norm.formula[1:], dtype)
        return self.residual_norm(a + b, module, reader, "add_norm")

    def residual_norm(
        self, x: Any, module: Any, reader: Reader | None = None, kind: str = "residual_norm"
    ) -> tuple[Any, Any]:
        """(module(x), x). As one op, its backward adds the two gradients of x without a further kernel."""
        is_trained = isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()
        if (norm := _norm_call(module, x) if is_trained else None) is None:
            self.counter.count(kind, False)
            return module(x), x
        self.counter.count(kind, True, norm.counter)
        copy = norm.needs_copy and kind != "add_norm"  # Nothing else can write to that one's sum.
        if self.in_fp8 and (coded := norm_cast.plan(reader, norm, x)) is not None:
            self.counter.count("fp8_norm", True)
            return coded, coded.norm(x, None, norm.weight, norm.formula[1:], copy)
        dtype = narrowing.norm_dtype(reader, x) if _torch.is_any_autocast_enabled() else None
        return call(ResidualNormFunction, x, norm.weight, *norm.formula[1:], copy, dtype)[:2]

    def defer_norm(self, module: Any, x: Any, projection: Any) -> Deferred:
        """Puts module(x) off for `norm_rope`, if it can. In four dimensions a norm commutes with `transpose(1, 2)`.

        `projection` is the child that x has come straight from, if any. If that is a plain one, no hook has seen x.
        """
        norm = _norm_call(module, x)
        if norm is None or x.ndim != 4:
            return module(x), None
        return x.clone() if norm.needs_copy and isinstance(weights.read(projection), str) else x, norm

    def norm_rope(
        self,
        rotation: FusedRotation,
        lookup: Lookup | None,
        for_q: Deferred,
        for_k: Deferred,
        q: Any,
        k: Any,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """rotation(q, k, ...), after the norms that `defer_norm` put off."""
        q_norm, k_norm = for_q[1], for_k[1]
        if q_norm is not None and k_norm is not None:
            joined = _norm_rope(rotation, lookup, q_norm, k_norm, *rotation.bind((q, k, *args), kwargs))
            if joined is not None:
                self.counter.count("norm_rope", True, q_norm.counter, k_norm.counter, rotation.counter)
                return joined
        self.counter.count("norm_rope", False)
        return rotation(_apply_deferred(q_norm, q), _apply_deferred(k_norm, k), *args, **kwargs)

    def project(self, x: Any, *projections: Any) -> Sequence[Tensor] | None:
        """Each projection of x, or None to have the forward call them itself."""
        outputs = dense.project_together(self.counter, x, projections)
        self.counter.count("qkv", outputs is not None)
        return outputs


def _norm_call(module: Any, x: Any, *others: Any) -> NormCall | None:
    """What module(x) would do, if that is nothing but to launch our RMSNorm."""
    patch = patch_of(module) if isinstance(module, nn.Module) else None
    if not isinstance(patch, NormPatch) or not patch.is_whole_call(module):
        return None
    norm = patch.serve(module, x, *others)
    if isinstance(norm, str) or norm.formula.op != "rms_norm" or (patch.contiguous and not x.is_contiguous()):
        return None
    return norm


def _apply_deferred(norm: NormCall | None, x: Any) -> Any:
    if norm is None:
        return x
    norm.counter.count_fused()
    return norm_probe.apply(norm.formula, x, norm.weight)


def _norm_rope(
    rotation: FusedRotation,
    lookup: Lookup | None,
    q_norm: NormCall,
    k_norm: NormCall,
    inputs: tuple[Any, ...] | None,
    dim: int,
) -> tuple[Tensor, Tensor] | None:
    if inputs is None or q_norm.formula != k_norm.formula or rotation.form.moves_channels or unsupported(*inputs):
        return None
    q, k, cos, sin = inputs
    q_weight, k_weight = q_norm.weight, k_norm.weight
    if q.dtype != k.dtype or q.shape[3] > _C.NORM_ROPE_MOST_CHANNELS:
        return None
    if getattr(q_weight, "dtype", None) != getattr(k_weight, "dtype", None):
        return None
    in_fp32 = rotation.case(dim, q_norm.dtype, k_norm.dtype, q.shape, k.shape, cos, sin)
    if isinstance(in_fp32, str):
        return None
    tables = detach_without_grad(*rope_forms.whole_tables(rotation.form, in_fp32, cos, sin))
    dtype = None
    is_wide = torch.float32 in (q_norm.dtype, cos.dtype)
    if is_wide and _torch.is_any_autocast_enabled() and narrowing.rotation_dtype(lookup, q) == q.dtype:
        dtype, in_fp32 = q.dtype, True
    options = *q_norm.formula[1:], dim, rotation.form.interleaved, in_fp32, dtype
    return call(NormRoPEFunction, q, k, q_weight, k_weight, *tables, *options)
