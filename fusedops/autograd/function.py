"""What the autograd Functions share."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedops import _torch
from fusedops.arrays.dlpack import NO_DTENSORS, is_dtensor_type
from fusedops.arrays.torch import DIRECT, backend_of, is_recording
from fusedops.autograd import checkpoint_tags, recorded

# What `cast_with_masters` made of a Function's parameters. In a tuple they get no gradient, but are still part of the
# graph once saved, so that a second derivative raises.
Casts = tuple[Any, ...] | None


class Sharding(NamedTuple):
    """How a Function runs on DTensors: the names of its leading arguments, by role and in their order."""

    op: str
    activations: tuple[str, ...]
    parameters: tuple[str, ...] = ()
    tables: tuple[str, ...] = ()
    elementwise: bool = False  # Otherwise it works along the last dimension.
    heads_option: int = 0  # the place of `unsqueeze_dim` among the arguments after these


class Function(torch.autograd.Function):
    sharding: ClassVar[Sharding | None] = None  # None: it refuses DTensors
    apply_in_c: ClassVar[Callable[..., Any]]
    describe: ClassVar[Callable[[], tuple[str, Sharding | None]]]  # Dynamo can call this, but cannot read attributes.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.apply_in_c = super(torch.autograd.Function, cls).apply  # type: ignore[misc]
        if cls.forward.__code__.co_flags & inspect.CO_VARARGS:
            # Where no gradient is needed, Dynamo leaves ctx out if the arguments happen to number the parameters.
            cls.forward.__signature__ = inspect.Signature()  # type: ignore[attr-defined]
        description = cls.__module__.rpartition(".")[2], cls.sharding
        cls.describe = staticmethod(lambda: description)

    @classmethod
    def apply(cls, *arguments: Any, **options: Any) -> Any:
        if _has_dtensor(arguments) and not options:
            return _on_shards(cls, arguments)
        outputs = super().apply(*arguments, **options)
        is_recorded = _torch.has_function_mode() and is_recording()
        return recorded.guarded(outputs, (*arguments, *options.values())) if is_recorded else outputs


# The types of argument that are known not to be DTensors.
_plain_types: set[type] = set()


def call(function: type[Function], *arguments: Any) -> Any:
    """`function.apply`, without the Python half of it, which only tracers need and which costs as much as a launch."""
    if is_dynamo_compiling():
        if _has_dtensor(arguments):
            return _on_shards(function, arguments)
        if checkpoint_tags.are_lost():
            checkpoint_tags.pass_on()
        outputs = function.apply(*_distinct(arguments))
        return recorded.guarded(outputs, arguments) if recorded.is_exporting() else outputs
    if not _plain_types.issuperset(map(type, arguments)):
        if _has_dtensor(arguments):
            return _on_shards(function, arguments)
        _plain_types.update(map(type, arguments))
    if _torch.in_func_transform() or _torch.has_function_mode():  # Every recorder has such a mode.
        return function.apply(*arguments)
    try:
        return function.apply_in_c(*arguments)
    except (IndexError, RuntimeError) as error:
        if torch.jit.is_tracing():  # It takes each size for a tensor, and loses those within an argument.
            raise RuntimeError(f"torch.jit.trace cannot record fusedops' {function.describe()[0]}") from error
        raise


def _has_dtensor(arguments: Sequence[Any]) -> bool:
    return any([is_dtensor_type(type(each)) for each in arguments if isinstance(each, Tensor)])


def _on_shards(function: type[Function], arguments: Sequence[Any]) -> Any:
    from fusedops.autograd import dtensors

    name, sharding = function.describe()
    if sharding is None:
        raise TypeError(f"{name}: an argument is a DTensor; {NO_DTENSORS}")
    return dtensors.apply(functools.partial(call, function), sharding, arguments)


def _distinct(arguments: Sequence[Any]) -> list[Any]:
    """Dynamo drops one of the gradients of a tensor that a Function is given twice, so the second becomes a view."""
    distinct: list[Any] = []
    for argument in arguments:
        repeated = isinstance(argument, Tensor) and any(argument is earlier for earlier in distinct)
        distinct.append(argument.view_as(argument) if repeated else argument)
    return distinct


def fp32_under_cuda_autocast(x: Tensor) -> torch.dtype | None:
    """The result dtype of ops whose eager form CUDA's autocast runs in fp32."""
    return torch.float32 if isinstance(x, Tensor) and x.is_cuda and torch.is_autocast_enabled("cuda") else None


def cast_for_gemm(*operands: Any) -> tuple[Any, ...]:
    """Autocast's rule for GEMMs, on the first operand's device. The casts are differentiable."""
    if not _torch.is_any_autocast_enabled() or not torch.is_autocast_enabled(device_type := operands[0].device.type):
        return operands
    dtype = torch.get_autocast_dtype(device_type)
    return tuple(each.to(dtype) if _is_cast(each) else each for each in operands)


def cast_with_masters(x: Any, *parameters: Any) -> tuple[Any, ...]:
    """`cast_for_gemm` as (x, casts, *parameters), for a Function that can write its parameters' gradients in fp32.

    If it should, the parameters come back as they are, to take those gradients, and its GEMMs read `casts`. Otherwise
    they come back cast, and `casts` is None. That includes fp16, whose overflows `GradScaler` counts on.
    """
    if not _torch.is_any_autocast_enabled():
        return x, None, *parameters
    x, *casts = cast_for_gemm(x, *parameters)
    if type(x) is Tensor and x.dtype == torch.bfloat16 and backend_of(x) is DIRECT:
        pairs = [(each, cast) for each, cast in zip(parameters, casts, strict=True) if each is not None]
        if all(
            [type(each) in (Tensor, nn.Parameter) and each.dtype == torch.float32 != cast.dtype for each, cast in pairs]
        ):
            return x, tuple(casts), *parameters
    return x, None, *casts


def _is_cast(operand: Any) -> bool:
    return isinstance(operand, Tensor) and operand.is_floating_point() and operand.dtype != torch.float64


def snapshot(tensor: Any, *others: Any) -> Any:
    """A copy of `tensor` if an op on these will be differentiated, so that the caller may write to the original.

    It is for an input that our backward reads but the eager op would not save. Copy-on-write would not do: reading such
    a tensor through DLPack copies it, a write moves it, and CUDA's allocator ignores `record_stream` on it.
    """
    if tensor is None or not torch.is_grad_enabled():
        return tensor
    return tensor.clone() if any([getattr(each, "requires_grad", False) for each in (tensor, *others)]) else tensor


def copy_to_save(tensor: Tensor) -> Tensor:
    """`snapshot` for a Function's forward. A checkpoint's first pass discards what is saved, and so needs none."""
    return tensor if backend_of(tensor) is DIRECT and _torch.discards_saved() else tensor.clone()


def unwatched(*tensors: Tensor | None) -> list[Tensor | None]:
    """What to save of inputs whose values backward will not read. Autograd then lets the caller write to them."""
    return [each if each is None or is_dynamo_compiling() else each.data for each in tensors]


def gemm_operands(ctx: Any, x: Tensor, weight: Tensor) -> list[Tensor | None]:
    """What to save of a GEMM of the first two arguments: each is read only for the other's gradient."""
    needed = ctx.needs_input_grad
    return [x if needed[1] else unwatched(x)[0], weight if needed[0] else unwatched(weight)[0]]


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        raise RuntimeError("fusedops does not compute a second derivative: its ops can be differentiated only once")


def first_order(ctx: Any, gradients: tuple[Tensor | None, ...], sources: Sequence[Tensor | None]) -> Any:
    """A backward's result: the gradients of the leading arguments, which depend on `sources`, and None for the rest.

    Under `create_graph` they raise when differentiated. torch's `once_differentiable` would not do: it lets them pass
    for constants when the incoming gradient is one.
    """
    if torch.is_grad_enabled():
        gradients = tuple(None if each is None else _NoSecondDerivative.apply(each, *sources) for each in gradients)
    return gradients + (None,) * (len(ctx.needs_input_grad) - len(gradients))


def mark_outputs(ctx: Any, outputs: Sequence[Tensor | None], differentiable: Sequence[bool]) -> None:
    """For several outputs: one that is frozen or unused gets None in backward, instead of zeros to work through."""
    if is_dynamo_compiling():
        return
    ctx.materialize_grads = False
    if not all(differentiable):
        constants = []
        for output, flag in zip(outputs, differentiable, strict=True):  # A comprehension would cost a Python call.
            if output is not None and not flag:
                constants.append(output)
        ctx.mark_non_differentiable(*constants)
