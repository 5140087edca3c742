"""torch's memory, and two ways to the kernels: straight in, or through the dispatcher, where tracers can see them."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import SAC_IGNORED_OPS

from fusedops import _C, _torch
from fusedops.arrays.backend import Backend
from fusedops.arrays.dlpack import NO_DTENSORS, is_dtensor_type

if not hasattr(Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"fusedops needs torch 2.11 or later, but this is torch {torch.__version__}")

_SCHEMA_TYPES = {
    "in": "Tensor",
    "optional_in": "Tensor?",
    "out": "Tensor(a{}!)",
    "optional_out": "Tensor(a{}!)?",
    "in_out": "Tensor(a{}!)",
    "optional_in_out": "Tensor(a{}!)?",
    "list_in": "Tensor[]",
    "optional_list_in": "Tensor[]",
    "list_out": "Tensor(a{}!)[]",
    "real": "float",
    "integer": "SymInt",
    "integers": "SymInt[]",
    "flag": "bool",
    "choice": "str",
}

_library = torch.library.Library("fusedops", "DEF")
for _kernel, _table in _C.KERNELS.items():
    _arguments = (f"{_SCHEMA_TYPES[role].format(index)} {name}" for index, (name, role, _, _) in enumerate(_table))
    _library.define(f"{_kernel}({', '.join(_arguments)}) -> ()", tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(_kernel, getattr(_C, _kernel), "CompositeExplicitAutograd")
    # Outputs are passed in, so there are no shapes to infer.
    torch.library.register_fake(f"fusedops::{_kernel}", lambda *arguments: None, lib=_library)
    # Selective checkpointing replays a saved op's result instead of running it, which would leave ours unwritten.
    SAC_IGNORED_OPS.add(getattr(torch.ops.fusedops, _kernel).default)


def _as_list(arrays: Any) -> list[Tensor]:
    if not isinstance(arrays, (list, tuple)):
        return [] if arrays is None else [arrays]
    if not arrays or not isinstance(arrays[0], (list, tuple)):
        return list(arrays)
    parts, batch, transposed = arrays
    views = [torch.unflatten(part, 0, (batch, -1)) for part in parts]
    return [view.mT for view in views] if transposed else views


def _dispatched(kernel: str) -> Callable[..., None]:
    """A schema takes only a plain list where the binding has several forms; see csrc/kernel.h."""
    op = getattr(torch.ops.fusedops, kernel)
    are_lists = tuple("list" in role for _, role, _, _ in _C.KERNELS[kernel])

    def with_lists(*arguments: Any) -> None:
        op(*[_as_list(each) if is_list else each for each, is_list in zip(arguments, are_lists, strict=True)])

    return with_lists if any(are_lists) else op


def _empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    # torch parses these two forms faster than a positional shape or a dtype of None.
    return like.new_empty(size=shape) if dtype is None else like.new_empty(size=shape, dtype=dtype)


def _are_halves(first: Tensor, second: Any) -> bool:
    if first.is_contiguous() or not isinstance(second, Tensor) or first.stride() != second.stride():
        return False
    return second.data_ptr() - first.data_ptr() == first.shape[-1] * first.stride(-1) * first.element_size()


def _dense_rows(x: Tensor) -> Tensor:
    if x.ndim != 2 or x.is_contiguous():
        return x.contiguous()
    row, column = x.stride()
    return x if column == 1 and row and row % 8 == x.storage_offset() % 8 == 0 else x.contiguous()


capability = functools.cache(torch.cuda.get_device_capability)


@torch.compiler.assume_constant_result
def is_hopper(device: torch.device) -> bool:
    return capability(device) == (9, 0)


@torch.compiler.assume_constant_result
def runs_hopper_kernels(device: torch.device) -> bool:
    return capability(device) == (9, 0) and not _C.get_portable()


@torch.compiler.assume_constant_result
def needs_one_graph() -> bool:
    """Whether the trace in progress forbids graph breaks."""
    return bool(
        _torch.missing(_torch.COMPILE) or _torch.tracer_type.current_tx().one_graph or _torch.errors_on_graph_break()
    )


def is_capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is being captured on the current stream of the tensor's device."""
    if not tensor.is_cuda:
        return False
    if tensor.get_device() == torch.cuda.current_device():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(tensor.device):
        return torch.cuda.is_current_stream_capturing()


def _suit_hopper(weights: Sequence[Tensor], have_addresses: bool = True) -> bool:
    first = weights[0]
    (rows, columns), strides = first.shape, first.stride()
    for weight in weights:
        if weight.stride() != strides or (have_addresses and weight.data_ptr() % 16):
            return False
    return min(strides) == 1 and rows % 8 == columns % 8 == max(strides) % 8 == 0 and runs_hopper_kernels(first.device)


@torch.compiler.assume_constant_result  # Dynamo guards on this setting by itself
def _allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


DIRECT = Backend(
    torch.empty_like,
    _empty,
    torch.float32,
    torch.int32,
    torch.uint8,
    are_halves=_are_halves,
    allows_tf32=_allows_tf32,
    in_transform=lambda: _torch.in_func_transform(),
    on_gpu=operator.attrgetter("is_cuda"),
    dense_rows=_dense_rows,
    suit_hopper=_suit_hopper,
)
DISPATCHED = replace(
    DIRECT,
    are_halves=lambda first, second: False,  # Traced tensors have no addresses.
    on_gpu=lambda tensor: tensor.is_cuda,  # Dynamo cannot trace an attrgetter.
    dense_rows=lambda matrix: matrix.contiguous(),  # A tracer does not know the strides that a gradient will have.
    suit_hopper=lambda weights: _suit_hopper(weights, have_addresses=False),
    kernels=SimpleNamespace(**{kernel: _dispatched(kernel) for kernel in _C.KERNELS}),
    traced=True,
)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_recording() -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


def _modes_must_see_kernels() -> bool:
    """The mode of `allow_mutation_on_saved_tensors` fails on an output that is left out, and need not see any kernel.

    It copies a saved tensor that is about to be written to, and no kernel writes to one.
    """
    return _torch.dispatch_modes() > 1 or type(_torch.top_dispatch_mode()).__module__ != "torch.autograd.graph"


def backend_of(tensor: Tensor, name: str = "fusedops: an input") -> Backend:
    if type(tensor) not in PLAIN_TYPES:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be an array, not {type(tensor).__name__}")
        if is_dtensor_type(type(tensor)):
            raise TypeError(f"{name} is a DTensor; {NO_DTENSORS}")
        return DISPATCHED
    if is_dynamo_compiling() or (_torch.dispatch_modes() and _modes_must_see_kernels()):
        return DISPATCHED
    # Neither `jit.trace` nor `make_fx(pre_dispatch=True)` has a mode on that stack.
    return DISPATCHED if _torch.is_jit_tracing() or (_torch.has_function_mode() and is_recording()) else DIRECT
