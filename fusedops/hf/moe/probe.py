"""What the probes of MoE blocks share: small sizes, the operations that routing needs, and the comparison."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedops.hf.core import probe
from fusedops.hf.core.probe import UnrecognisedError
from fusedops.hf.moe import gate

TOKENS, HIDDEN, WIDTH = 12, 16, 8

_PRODUCTS = {"linear", "matmul", "mm", "bmm"}
_SHAPES = {"view", "reshape", "permute", "transpose", "squeeze", "unsqueeze", "repeat", "dim", "len", "numel", "device"}
_ROUTING = {"softmax", "topk", "idiv", "one_hot", "greater", "gt", "eq", "nonzero", "where", "scatter", "index_add"}
_BUFFERS = {"zeros", "zeros_like", "full_like", "empty_like"}
_LOOPS = {"sum", "set_grad_enabled", "unbind", "item", "bool", "index"}


class RoutingOperations(probe.OnlyOperations):
    """Notes the dtypes of products, and gives a router's jitter the same values every time."""

    def __init__(self) -> None:
        super().__init__(gate.OPERATIONS | _PRODUCTS | _SHAPES | _ROUTING | _BUFFERS | _LOOPS)
        self.product_dtypes: set[torch.dtype] = set()

    def apply(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name == "uniform":
            return func(*args, **kwargs, generator=torch.Generator().manual_seed(0))
        if name in _PRODUCTS:
            self.product_dtypes.add(args[0].dtype)
        return super().apply(name, func, args, kwargs)


def sizes(experts: int) -> dict[str, int]:
    """For a stand-in. The kernels take sizes from the tensors, which parallelism may shard at any time."""
    return {"num_experts": experts, "hidden_size": HIDDEN, "hidden_dim": HIDDEN}


def inputs(*shapes: Sequence[int]) -> list[Tensor]:
    return [0.5 * probe.noise(shape, seed) for seed, shape in enumerate(shapes)]


def argument_names(module: nn.Module, count: int) -> tuple[str, ...]:
    names = tuple(each.name for each in probe.forward_parameters(module))
    if len(names) != count:
        raise UnrecognisedError(f"its forward takes {len(names)} arguments, not {count}")
    return names


def agree(ours: Callable[..., Any], stock: Callable[..., Any], tensors: Sequence[Tensor]) -> bool:
    """Whether both give the same results and gradients, in training and in evaluation, their first argument."""

    def results(function: Callable[..., Any], training: bool) -> list[Tensor]:
        return probe.with_gradients(lambda *leaves: function(training, *(leaf.clone() for leaf in leaves)), *tensors)

    # Flat, since a row of a gradient can be nothing but the rounding left by a cancellation.
    for training in (True, False):
        expected, found = results(stock, training), results(ours, training)
        if [each.shape for each in found] != [each.shape for each in expected]:
            return False
        if not probe.close([each.flatten() for each in found], [each.flatten() for each in expected]):
            return False
    return True
