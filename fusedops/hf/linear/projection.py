"""The projections of attention and MLP blocks, which run in FP8, and the linear layers that must not.

Where a layer stands decides this, not what it computes: a head, a router and a projection are all one nn.Linear.
"""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from fusedops import _torch
from fusedops.arrays.dlpack import is_dtensor_type
from fusedops.hf.core import UnrecognisedError, unsupported_gemm
from fusedops.hf.core.parallel import InnerPatch
from fusedops.hf.core.patch import FORWARD_REPLACED
from fusedops.hf.linear.guard import LinearGuard
from fusedops.hf.mlp.patch import MLPPatch
from fusedops.hf.report import CallCounter
from fusedops.nn.plain import has_linear_forward

_ATTENTION = re.compile(r"Attention|Attn")
_CHILDREN = ({"q_proj", "k_proj", "v_proj"}, {"fc1", "fc2"})
_HEAD = re.compile(r"(.*_)?head|score|classifier|embed_out")
_LINEAR = re.compile(r"Linear(?!Att)|Conv1D")
_ELSEWHERE = "it is not a projection of an attention or MLP block"


class ProjectionPatch(InnerPatch):
    kind = "fp8"
    fp8_weights = ("weight",)
    input_name = "input"

    def __init__(self, module: nn.Module, counter: CallCounter) -> None:
        if reason := _torch.missing(_torch.FP8):
            raise UnrecognisedError(reason)
        if not has_linear_forward(module):
            raise UnrecognisedError("its forward is not that of torch.nn.Linear")
        super().__init__(module, counter, LinearGuard(module))
        if not self.has_stock_forward():
            raise UnrecognisedError(FORWARD_REPLACED)

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x, weight, bias = args[0], module.weight, module.bias
        biases = [] if bias is None else [bias]
        if reason := unsupported_gemm(x, weight, *biases):
            y = self._on_shards(x, weight, biases) if is_dtensor_type(type(weight)) else None
            return self.fall_back(reason, module, args, kwargs) if y is None else y
        return self.fp8.linear(x, weight, biases)

    def _on_shards(self, x: Any, weight: Any, biases: list[Any]) -> Tensor | None:
        """The result, if tensor parallelism has placed the operands so that each rank has a GEMM of its own."""
        from fusedops.autograd.dtensor_linear import is_local_gemm, local_gemm

        if not is_local_gemm(x, weight, biases) or unsupported_gemm(*map(_torch.local_tensor, (x, weight, *biases))):
            return None
        return local_gemm(self.fp8.linear, x, weight, biases)


def linear_layers(
    module: nn.Module, seen: set[nn.Module], name: str = "", reason: str | None = _ELSEWHERE, within: str | None = None
) -> Iterator[tuple[str, nn.Module, str | None]]:
    """Each linear layer's name, itself, and None if it is a projection, or else why it keeps its precision.

    In the recursion `reason` is that for `module` itself, and `within` that for everything in it too.
    """
    if module in seen:
        return
    seen.add(module)
    children = dict(module.named_children())
    wraps = any(key in children for key in (*_torch.WRAPPED, "base_layer"))
    if not wraps and (isinstance(module, nn.Linear) or (not children and _LINEAR.search(type(module).__name__))):
        yield name, module, within or reason
        return
    own = reason if wraps else None if _has_projections(module) else _ELSEWHERE
    for key, child in children.items():
        yield from linear_layers(child, seen, f"{name}.{key}".lstrip("."), own, within or _role(module, key, child))


def _has_projections(block: nn.Module) -> bool:
    if _ATTENTION.search(type(block).__name__):
        return not isinstance(block, nn.MultiheadAttention)  # which reads its projection's weight without calling it
    if _has_experts(block):  # MoE blocks may be named as MLPs are.
        return False
    return MLPPatch.resembles(block) or any(names <= block._modules.keys() for names in _CHILDREN)


def _has_experts(block: nn.Module) -> bool:
    return any("expert" in key for key in block._modules)


def _role(parent: nn.Module, key: str, child: nn.Module) -> str | None:
    type_name = type(child).__name__
    if "base_layer" in parent._modules and key != "base_layer":
        return "it is part of an adapter"
    if "router" in key or "Router" in type_name or ("gate" in key and _has_experts(parent)):
        return "it is a router, or the gate of a shared expert"
    if _HEAD.fullmatch(key) or type_name.endswith("Head"):
        return "it is the model's head"
    return None
