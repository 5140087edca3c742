"""Runs an op on JAX arrays, which are immutable, have no views, and are computed on a stream that JAX keeps to itself.

The op gets `Strided` views of its inputs, and of new buffers from JAX's allocator that nothing else refers to.
Three steps order its kernels among JAX's own work, and none makes the host wait for the GPU:

1. `from_dlpack` offers a producer a stream, and takes what it imports to be ready once that stream's work is done.
   So the op runs on that stream, in the middle of the import of a token.
2. Exporting an array to the stream makes it wait for JAX's pending work on that array, or on a new buffer's memory.
3. One computation takes the token and every array that the op used, and is donated the results. To JAX, it is what
   read the former and made the latter: so none is read, donated or reused until the kernels are done.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import jax
import numpy as np

from fusedops.arrays.backend import DLPACK_CUDA_DEVICES, Array
from fusedops.arrays.strided import BACKEND, Strided

_DLPACK_CPU = 1
_EAGER_ONLY = "fusedops runs JAX arrays eagerly, not under jit, grad or vmap; fusedops.ops has the backward passes"


@functools.cache
def _allocator(device: Any) -> Callable[..., jax.Array]:
    """A computation's result is always new memory, where `empty` alone might return a constant that is shared."""
    return jax.jit(jax.numpy.empty, static_argnums=(0, 1), out_shardings=jax.sharding.SingleDeviceSharding(device))


@functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
def _hand_over(buffers: Sequence[jax.Array], token: jax.Array, used: Sequence[jax.Array]) -> Any:
    """It copies no buffer. The barrier, and the token as a result, keep JAX from skipping it as trivial."""
    return jax.lax.optimization_barrier((buffers, token))


class _Call:
    """One call of an op: the DLPack producer of its token, and the lender of its memory."""

    def __init__(self, function: Callable[..., Any], arguments: dict[str, Any], device: Any, token: Array) -> None:
        self.function, self.arguments, self.device, self.token = function, arguments, device, token
        self.stream: int | None = None
        self.used: list[jax.Array] = []
        self.results: Any = None
        self.errors: list[BaseException] = []

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.token.__dlpack_device__()

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        self.stream = stream
        try:
            if stream is None and self.__dlpack_device__()[0] != _DLPACK_CPU:
                raise RuntimeError("this version of JAX offers no stream on which to run fusedops' kernels")
            self.results = self.function(**{name: self._borrowed(each) for name, each in self.arguments.items()})
        except BaseException as error:  # Kernels may be pending all the same, so it waits for the hand-over.
            self.errors.append(error)
        return self.token.__dlpack__(stream=stream, **options)

    def _view(self, array: jax.Array, writable: bool) -> Strided:
        self.used.append(array)
        return Strided.over(array, self, len(self.used) - 1, writable)

    def _borrowed(self, argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(self._borrowed, argument))
        if not isinstance(argument, jax.Array):
            return argument
        view = self._view(argument, False)
        return view if view.is_contiguous else self._view(argument.ravel(), False).reshape(argument.shape)

    def empty(self, shape: Sequence[int], dtype: Any) -> Strided:
        return self._view(_allocator(self.device)(tuple(shape), np.dtype(dtype)), True)

    def run(self) -> Any:
        token = jax.dlpack.from_dlpack(self, device=self.device)
        # Views and tracebacks refer to this object, and a cycle would keep the memory until the next collection.
        used, results = dict(enumerate(self.used)), self.results
        self.used, self.results = [], None
        views, structure = jax.tree.flatten(results)
        buffers = [used.pop(view.source) for view in views]
        arrays, _ = _hand_over(buffers, token, list(used.values()))
        if self.errors:
            raise self.errors.pop()
        shaped = [
            array if array.shape == view.shape else array.reshape(view.shape)
            for array, view in zip(arrays, views, strict=True)
        ]
        return jax.tree.unflatten(structure, shaped)


def _device_of(name: str, array: Array) -> Any:
    if isinstance(array, jax.core.Tracer):
        raise TypeError(f"{name} is a JAX tracer; {_EAGER_ONLY}")
    # Keys have no NumPy dtype, and JAX cannot export all of ml_dtypes' narrow ones.
    if not isinstance(array.dtype, np.dtype) or (array.dtype.kind == "V" and array.dtype != jax.numpy.bfloat16):
        raise TypeError(f"{name} has the unsupported dtype {array.dtype}")
    if array.is_deleted():
        raise ValueError(f"{name} has been deleted, or donated to a computation")
    device, *others = array.devices()
    if others:
        raise ValueError(f"{name} is sharded over {1 + len(others)} devices but must be on one")
    if device.platform == "tpu" or array.__dlpack_device__()[0] not in (_DLPACK_CPU, *DLPACK_CUDA_DEVICES):
        place = f"{array.sharding.memory_kind} memory of {device}"
        raise ValueError(f"{name} is in {place} but must be on the CPU or a CUDA GPU")
    return device


def _common_device(op: str, arguments: dict[str, Any]) -> Any:
    for name, argument in list(arguments.items()):
        if isinstance(argument, tuple):
            arguments = arguments | {f"{name}[{place}]": each for place, each in enumerate(argument)}
    devices = {
        name: _device_of(f"{op}: {name}", each) for name, each in arguments.items() if isinstance(each, jax.Array)
    }
    first, device = next(iter(devices.items()))
    for name, argument in arguments.items():
        if name not in devices and hasattr(argument, "__dlpack__"):
            raise TypeError(f"{op}: {name} and {first} are arrays of different libraries")
        if devices.get(name, device) != device:
            raise ValueError(f"{op}: {name} is on device {devices[name]} but {first} is on {device}")
    return device


@functools.cache
def _option_names(function: Callable[..., Any]) -> frozenset[str]:
    def holds_arrays(hint: Any) -> bool:  # A named tuple of arrays counts too.
        if hasattr(hint, "_fields"):
            return all(map(holds_arrays, get_type_hints(hint).values()))
        return hint in (Array, Array | None)

    return frozenset(name for name, hint in get_type_hints(function).items() if not holds_arrays(hint))


def call(op: str, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """`function(backend, **arguments)`, whose results are whole arrays that it allocated, or None."""
    # A flag or a number may be given as an array, and is read by value. A view of it would always be true.
    options = {name: each for name, each in arguments.items() if name in _option_names(function)}
    arguments = {name: each for name, each in arguments.items() if name not in options}
    device = _common_device(op, arguments)
    # JAX's checks for NaN would look at buffers that are yet to be written.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        token = _allocator(device)((1,), np.dtype(np.int32))
        if isinstance(token, jax.core.Tracer):
            raise TypeError(f"{op}: JAX is tracing this call; {_EAGER_ONLY}")
        return _Call(functools.partial(function, BACKEND, **options), arguments, device, token).run()
