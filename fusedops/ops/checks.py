"""An op of several kernels refuses bad input before its first launch, by a table of its own arguments in csrc/cpu."""

from typing import Any

from fusedops import _C
from fusedops.arrays import Array, Backend

# By table: the binding's validator, and each array's (position, name, role, dtype letter, dimensions).
_VALIDATORS = {table: getattr(_C, table) for table in _C.CHECKS}
_ARRAYS = {table: tuple((at, *row) for at, row in enumerate(rows) if row[2]) for table, rows in _C.CHECKS.items()}


def check(backend: Backend, table: str, *arguments: Any) -> None:
    """`table` is the op's name, with "_backward" after it for that pass."""
    if not (backend.traced or backend.in_transform()):
        return _VALIDATORS[table](*arguments)
    # The binding cannot read a tracer's arrays. Their shapes and dtypes are compared here, and the kernels do the rest.
    op, agreed = table.removesuffix("_backward"), {"f": ("its declaration", backend.float32)}
    for at, name, role, letter, pattern in _ARRAYS[table]:
        if (array := arguments[at]) is None and role == "optional_in":
            continue
        shape, dims = shape_of(f"{op}: {name}", array), pattern.split()
        sizes = (list(shape[:-1]), shape[-1]) if dims[0] == "..." and shape else shape
        if len(sizes) != len(dims):
            raise ValueError(f"{op}: {name} has shape {list(shape)} but must be [{pattern}]")
        for dim, size in zip(dims, sizes, strict=True):
            first, expected = agreed.setdefault(dim, (name, size))
            if size != expected:
                raise ValueError(f"{op}: {name} has {size} {dim} but {first} has {expected}")
        first, dtype = agreed.setdefault(letter, (name, array.dtype))
        if letter != "i" and array.dtype != dtype:
            raise TypeError(f"{op}: {name} has dtype {array.dtype} but {first} has {dtype}")


def shape_of(name: str, array: Array) -> tuple[int, ...]:
    if not hasattr(array, "shape"):
        raise TypeError(f"{name} must be an array, not {type(array).__name__}")
    return tuple(array.shape)


def check_shape(name: str, array: Array, shape: tuple[int, ...], other: str) -> None:
    """For what a table cannot say."""
    if shape_of(name, array) != shape:
        raise ValueError(f"{name} has shape {list(array.shape)} but must be {list(shape)}, to match {other}")
