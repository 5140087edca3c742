"""What the binding needs to know about each array library. It calls `describe` and `export`."""

import sys
from collections.abc import Callable
from typing import Any

from fusedops import _C, _torch
from fusedops.arrays.backend import DLPACK_CUDA_DEVICES
from fusedops.arrays.strided import Strided

NO_DTENSORS = "only the elementwise ops, norms and RoPE take DTensors: pass its to_local() or full_tensor()"
_LEGACY_DEFAULT_STREAM = 1  # DLPack's name for it, and a valid handle too


def describe(kind: type) -> tuple[Any, Any, Any] | None:
    """A type's DLPack exchange table, its tests for values that DLPack cannot express, and their cure.

    The first and last may be None. Returns None for a type that is not an array.
    """
    if not hasattr(kind, "__dlpack__"):
        return None
    torch, masked = sys.modules.get("torch"), sys.modules.get("numpy.ma")
    if masked is not None and issubclass(kind, masked.MaskedArray):
        raise TypeError("a masked array would lose its mask")
    if is_jax_type(kind):  # Those of a call on JAX arrays arrive as `Strided`.
        raise TypeError("it is a JAX array among arrays of a different library")
    exchange = getattr(kind, "__dlpack_c_exchange_api__", None)
    if torch is None or not issubclass(kind, torch.Tensor):
        return exchange, (), None
    if is_dtensor_type(kind):
        raise TypeError(f"it is a DTensor; {NO_DTENSORS}")
    if is_awaited_type(kind):
        return exchange, (lambda tensor: True,), lambda tensor: _in_memory(tensor.trigger_wait())
    if getattr(kind, "__torch_dispatch__", None) is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"the values of a {kind.__name__} are not those in its memory")
    return exchange, (torch.Tensor.is_neg, _torch.is_zero_tensor), _in_memory


def _in_memory(tensor: Any) -> Any:
    """torch keeps a negation as a flag, and some gradients that are all zeros, such as that of `sgn`, too."""
    return tensor.new_zeros(tensor.shape) if _torch.is_zero_tensor(tensor) else tensor.resolve_neg()


def _untraced(test: Callable[[type], bool]) -> Callable[[type], bool]:
    """`torch.compiler.assume_constant_result`, without torch. Dynamo fails on `sys.modules` if that grows meanwhile."""
    vars(test)["_dynamo_marked_constant"] = True
    return test


@_untraced
def is_tensor_type(kind: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(kind, torch.Tensor)


@_untraced
def is_dtensor_type(kind: type) -> bool:
    """Without importing torch.distributed.tensor, which is slow, and missing from some builds."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return dtensor is not None and issubclass(kind, dtensor)


@_untraced
def is_awaited_type(kind: type) -> bool:
    """A collective's result that may be still on its way, as tensor parallelism leaves activations and gradients."""
    return kind is getattr(sys.modules.get(_torch.COLLECTIVES), "AsyncCollectiveTensor", None)


@_untraced
def is_jax_type(kind: type) -> bool:
    """An array or a tracer."""
    jax = sys.modules.get("jax")
    return jax is not None and issubclass(kind, (jax.Array, jax.core.Tracer))


def export(array: Any, stream: int | None) -> tuple[Any, int]:
    """A DLPack capsule that is ready on `stream`, and that stream. A call's first array gets None, and chooses."""
    options = {}
    if array.__dlpack_device__()[0] in DLPACK_CUDA_DEVICES:
        options["stream"] = stream = stream or _current_stream(array) or _LEGACY_DEFAULT_STREAM
    try:
        capsule = array.__dlpack__(max_version=(1, 3), **options)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = array.__dlpack__(**options)
    return capsule, stream or 0


def _current_stream(array: Any) -> int:
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(array, cupy.ndarray):
        return cupy.cuda.get_current_stream(array.device.id).ptr
    return array.lender.stream if isinstance(array, Strided) else 0


_C.use_producers(describe, export)
