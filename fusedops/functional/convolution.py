"""The short convolution of hybrid and state-space models."""

from fusedops import ops
from fusedops.arrays import Array, is_torch


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Array | None = None,
) -> Array:
    """Convolves each channel of x [sequences, positions, channels] with its row of weight [channels, taps].

    The last tap reads the token itself. `activation` is None or "silu". `cu_seqlens` has the boundaries of packed
    documents in the flattened tokens, which no tap crosses.
    """
    if is_torch(x):
        import fusedops.autograd as adapter

        return adapter.causal_conv1d.apply(x, weight, bias, activation, cu_seqlens)
    return ops.causal_conv1d.forward(x, weight, bias, activation=activation, cu_seqlens=cu_seqlens)
