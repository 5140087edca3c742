"""What the probes of MoE blocks share: small sizes, the operations that routing needs, and the comparison."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.hf.core import probe
from fusedops.hf.moe import gate

TOKENS, HIDDEN, WIDTH = 12, 16, 8

_GEMMS = {"linear", "matmul", "mm", "bmm"}
_SHAPES = {"view", "reshape", "permute", "transpose", "squeeze", "unsqueeze", "repeat", "dim", "len", "numel", "device"}
_ROUTING = {"softmax", "topk", "idiv", "one_hot", "greater", "gt", "eq", "nonzero", "where", "scatter", "index_add"}
_BUFFERS = {"zeros", "zeros_like", "full_like", "empty_like"}
_LOOPS = {"sum", "set_grad_enabled", "unbind", "item", "bool", "index"}


class RoutingOperations(probe.OnlyOperations):
    """Notes the dtypes of GEMMs, and gives a router's jitter the same values every time."""

    def __init__(self) -> None:
        super().__init__(gate.OPERATIONS | _GEMMS | _SHAPES | _ROUTING | _BUFFERS | _LOOPS)
        self.gemm_dtypes: set[torch.dtype] = set()

    def apply(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name == "uniform":
            return func(*args, **kwargs, generator=torch.Generator().manual_seed(0))
        if name in _GEMMS:
            self.gemm_dtypes.add(args[0].dtype)
        return super().apply(name, func, args, kwargs)


def sizes(experts: int) -> dict[str, int]:
    """Settings for a `StandIn`. They need no guard, since the kernels take their sizes from the tensors."""
    return {"num_experts": experts, "hidden_size": HIDDEN, "hidden_dim": HIDDEN}


def inputs(*shapes: Sequence[int]) -> list[Tensor]:
    return [0.5 * probe.noise(shape, seed) for seed, shape in enumerate(shapes)]


def agree(ours: Callable[..., Any], stock: Callable[..., Any], tensors: Sequence[Tensor]) -> bool:
    """Whether both give the same results and gradients. Their first argument is the `training` flag."""

    def results(function: Callable[..., Any], training: bool) -> list[Tensor]:
        return probe.with_gradients(lambda *leaves: function(training, *(leaf.clone() for leaf in leaves)), *tensors)

    # Compared flat: `close` scales by rows, and a gradient's row may cancel to nothing but rounding error.
    for training in (True, False):
        expected, found = results(stock, training), results(ours, training)
        same_shapes = [each.shape for each in found] == [each.shape for each in expected]
        if not (same_shapes and probe.close([*map(torch.flatten, found)], [*map(torch.flatten, expected)])):
            return False
    return True
