"""The array libraries, a file for each, and the way from an array to its library's `Backend`."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast

import numpy as np

from fusedops.arrays import cupy, numpy, strided
from fusedops.arrays.backend import Array, Backend, promoted
from fusedops.arrays.dlpack import is_jax_type, is_tensor_type

__all__ = ["Array", "Backend", "backend_of", "for_any_array", "is_torch", "promoted"]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def is_torch(array: Array) -> bool:
    return is_tensor_type(type(array))


def backend_of(array: Array, name: str = "the input") -> Backend:
    if is_tensor_type(type(array)):
        import fusedops.arrays.torch as adapter

        return adapter.backend_of(array, name)
    if isinstance(array, np.ndarray):
        return numpy.BACKEND
    if isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return cupy.BACKEND
    if isinstance(array, strided.Strided):
        return strided.BACKEND
    if is_jax_type(type(array)):  # Those of a call on JAX arrays arrive as `Strided`.
        raise TypeError(f"{name} is a JAX array among arrays of a different library")
    if not (hasattr(array, "__dlpack__") and hasattr(array, "__array_namespace__")):
        raise TypeError(f"{name} must be an array, not {type(array).__name__}")
    namespace = array.__array_namespace__()

    def empty(like: Array, shape: Any, dtype: Any = None) -> Array:
        return namespace.empty(shape, dtype=like.dtype if dtype is None else dtype, device=like.device)

    dtypes = namespace.float32, namespace.int32, namespace.uint8
    return Backend(lambda like, dtype=None: empty(like, like.shape, dtype), empty, *dtypes)


class Op(Protocol[_Arguments, _Result]):
    on: Callable[Concatenate[Backend, _Arguments], _Result]  # for callers that have the back end already

    def __call__(self, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result: ...


def for_any_array(
    op: str, *deciding: str
) -> Callable[[Callable[Concatenate[Backend, _Arguments], _Result]], Op[_Arguments, _Result]]:
    """Makes a public function of one that takes a back end first: that of the first `deciding` argument that is given.

    This is the one place where JAX's arrays, which are immutable, are exchanged for views.
    """

    def decorate(function: Any) -> Any:
        whole = inspect.signature(function)
        signature = whole.replace(parameters=list(whole.parameters.values())[1:])
        places = tuple((list(signature.parameters).index(name), name) for name in deciding)

        @functools.wraps(function)
        def public(*args: Any, **kwargs: Any) -> Any:
            for place, name in places:
                if (array := args[place] if place < len(args) else kwargs.get(name)) is not None:
                    break
            if not is_jax_type(type(array)):
                return function(backend_of(array, f"{op}: {name}"), *args, **kwargs)
            from fusedops.arrays import jax

            return jax.call(op, function, signature.bind(*args, **kwargs).arguments)

        vars(public).update(on=function, __signature__=signature)
        return public

    return cast(Any, decorate)
