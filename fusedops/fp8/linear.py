"""A linear layer's three products in FP8."""

from collections.abc import Sequence

from torch import Tensor

from fusedops.fp8.call import Call


def fp8_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor] | None,
    offsets: Tensor | None,
    call: Call,
    *,
    is_first_microbatch: bool | None = None,
    main_grads: bool = False,
) -> Tensor:
    """y[rows of g] = x[rows of g] @ weight[g].T + bias[g], for x of [..., inputs]. `call` is `scaling.begin(x)`.

    The GEMMs of `call`'s `Scaling` are shared evenly among `weights`: each is [batch * outputs, inputs], or
    [batch, outputs, inputs] with any strides, and may be an FP8 parameter. Each bias is [batch * outputs] or
    [batch, outputs]. `offsets` holds each GEMM's end row, and is None for a lone GEMM. Autocast is followed here, so
    pass the parameters themselves. With `main_grads`, each trainable weight's gradient goes to its `main_grad`.
    """
    raise NotImplementedError
