"""y = cap * tanh(x / cap).

`for_any_array` finds the back end of x's library, which allocates the outputs, so the op serves every kind of array.
"""

from fusedops.arrays import Array, Backend, for_any_array


@for_any_array("softcap", "x")
def forward(backend: Backend, x: Array, cap: float) -> Array:
    y = backend.empty_like(x)
    backend.kernels.softcap_forward(x, y, cap)
    return y


@for_any_array("softcap", "x")
def backward(backend: Backend, dy: Array, x: Array, cap: float) -> Array:
    dx = backend.empty_like(x)
    backend.kernels.softcap_backward(x, dy, dx, cap)
    return dx
