"""Calling a block's projections: as our GEMMs where their weights can be read, and else as modules."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedops.arrays.torch import DIRECT, backend_of
from fusedops.autograd.coded_norm import values_of
from fusedops.autograd.dense import LinearFunction
from fusedops.autograd.function import call, cast_with_masters
from fusedops.hf.core import unsupported_gemm
from fusedops.hf.linear import frozen, lora, weights
from fusedops.hf.report import JoinCounter
from fusedops.nn import plain


def project(counter: JoinCounter, layer: Any, x: Any, is_private: bool = False) -> Any:
    """layer(x). If x `is_private`, nothing can write to it."""
    x = values_of(x)
    if type(layer) is nn.Linear:
        # Alone, a GEMM of ours only saves host time, which a tracer or a dispatch mode would not.
        parameters = shared_parameters(x, (layer,)) if type(x) is Tensor and backend_of(x) is DIRECT else None
        return layer(x) if parameters is None else call(LinearFunction, *cast_with_masters(x, *parameters))[0]
    if is_dynamo_compiling() or not (kinds := frozen.kinds_of(layer)):
        return layer(x)
    if not isinstance(outputs := frozen.project(counter, x, (layer,), is_private), str):
        return outputs[0]
    for kind in kinds:
        counter.count_apart(kind, outputs)
    lora.take_dropouts(layer)
    return layer(x)


def project_together(counter: JoinCounter, x: Any, layers: Sequence[Any]) -> Sequence[Tensor] | None:
    """Each layer's result from one autograd node, or None if they have to run one by one."""
    if (parameters := shared_parameters(x, layers)) is not None:
        return call(LinearFunction, *cast_with_masters(x, *parameters))
    if (state := weights.fp8_state(layers[0])) is not None:
        return state.project_together(x, layers)
    if is_dynamo_compiling() or not any(map(frozen.kinds_of, layers)):
        return None
    return None if isinstance(outputs := frozen.project(counter, x, layers), str) else outputs


def shared_parameters(x: Any, layers: Sequence[Any], *others: Any, width: int | None = None) -> list[Any] | None:
    """Each layer's weight and bias in turn, if our GEMMs should project x. `others` must be of their kind too.

    With a `width`, x stands for an input of that width that is yet to be computed.
    """
    if (parameters := plain.dense_parameters(*layers)) is None or not plain.is_plain(x) or x.is_nested or not x.ndim:
        return None
    given, inputs, outputs = parameters[::2], width or x.shape[-1], 0
    for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
        shape = weight.shape
        if len(shape) != 2 or shape[1] != inputs or (bias is not None and bias.shape != shape[:1]):
            return None
        given += [] if bias is None else [bias]
        outputs += shape[0]
    # Together, q, k and v are about half as wide as their layer's MLP.
    return None if not plain.has_enough_work(x, 2 * outputs) or unsupported_gemm(x, *given, *others) else parameters
