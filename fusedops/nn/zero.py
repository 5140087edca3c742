"""Everything that fusedops knows of DeepSpeed's ZeRO. It never imports DeepSpeed.

ZeRO-3 hooks each module, to gather its weights around its forward and again around its backward. And from stage 2,
ranks fill their buckets with gradients as those arrive. Only order matches one rank's collectives with another's, yet
a rank's batch or hooks can decide which code a block runs. So a patched block runs in `run_block`, which makes both
orders the same whatever happens inside. ZeRO itself still decides when to gather, prefetch and free.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedops import _torch

MARK = "ds_id"  # ZeRO-3 sets it on each module that it hooks, and on each parameter that it partitions.

_STAGE_3 = "deepspeed.runtime.zero.parameter_offload"
_STAGE_3_OPTIMIZER = "deepspeed.runtime.zero.stage3"  # It reduces a leaf block's gradients in a backward hook.
_PROFILED = "deepspeed.utils.nvtx"  # Its wrappers hide a function's name.
_COMMUNICATION = "deepspeed.comm.comm"
_LINEAR = "deepspeed.runtime.zero.linear"
_OUTPUT_HOOKS = "deepspeed.runtime.utils"

_entered: set[int] = set()  # the ids of the blocks that are within `run_block`
_probing = threading.RLock()


def is_module_hook(hook: Any) -> bool:
    """Whether it is one of those with which ZeRO-3 gathers, frees and reduces. They change no value."""
    home = getattr(hook, "__module__", None)
    if home == _PROFILED:
        return any([is_module_hook(cell.cell_contents) for cell in hook.__closure__])
    return home in (_STAGE_3, _STAGE_3_OPTIMIZER)


def hooked(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Those that ZeRO-3 hooks, among these and within them. Its leaf blocks reduce in their call, so they keep it."""
    found = []
    for module in modules:
        is_hooked = MARK in module.__dict__ and any(map(is_module_hook, _torch.forward_hooks(module)[0].values()))
        if is_hooked and not getattr(module, "_z3_leaf", False):
            found += [module, *hooked(module.children())]
    return found


@torch.compiler.assume_constant_result
def is_started() -> bool:
    """Importing DeepSpeed, as accelerate does whenever it is installed, does not start it."""
    return getattr(sys.modules.get(_COMMUNICATION), "cdb", None) is not None


def must_enter(block: nn.Module) -> bool:
    """Whether this call has yet to go through `run_block`. A compiled graph's gradients arrive together."""
    if is_dynamo_compiling():
        return bool(hooked(block.children()))
    return id(block) not in _entered and (torch.is_grad_enabled() or MARK in block.__dict__)


@torch.compiler.disable(reason="ZeRO-3 gathers weights here")
def run_block(run: Callable[..., Any], block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`run(block, args, kwargs)`, which may read the block's weights or call its children: ZeRO sees the same.

    ZeRO-3 takes it for the forward of all of them at once. As in a module's call, an exception skips the later hooks: a
    checkpoint's early stop relies on the weights staying.
    """
    modules = list(dict.fromkeys(hooked(block.children())))
    owners = [each for each in modules if _has_weights(each)]
    inputs = [*args, *kwargs.values()]
    # The block's backward ends at its first activation. The other inputs may be masks or caches.
    at = next((at for at, each in enumerate(inputs) if isinstance(each, Tensor) and each.is_floating_point()), None)
    first = () if at is None else (inputs[at],)
    for module in owners:
        for hook in filter(is_module_hook, _torch.forward_hooks(module)[0].values()):
            first = hook(module, first) or first
    if at is not None:
        inputs[at] = _ordering_gradients(block, *first)
    _entered.add(id(block))
    try:
        with hooks_hidden(modules):
            output = run(block, tuple(inputs[: len(args)]), dict(zip(kwargs, inputs[len(args) :], strict=True)))
    finally:
        _entered.discard(id(block))
    for module in reversed(owners):
        for hook in filter(is_module_hook, _torch.forward_hooks(module)[1].values()):
            output = output if (changed := hook(module, first, output)) is None else changed
    return output


class _Turn(torch.autograd.Function):
    """Passes x on. Autograd accumulates the parameter's gradient only once this node has run too, and then at once."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, parameter: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, dx: Tensor | None) -> Any:
        return dx, None


def _ordering_gradients(block: nn.Module, x: Tensor) -> Tensor:
    """x, behind a chain of nodes that gives ZeRO the block's gradients at its end, in a fixed order."""
    parameters = list(filter(is_reduced_on_arrival, block.parameters())) if torch.is_grad_enabled() else []
    for parameter in parameters if len(parameters) > 1 else ():
        x = _Turn.apply(x, parameter)
    return x


def is_reduced_on_arrival(parameter: Tensor) -> bool:
    """Whether ZeRO may put its gradient in a bucket as soon as that arrives."""
    hooks = (_torch.gradient_hooks(parameter) or {}).values() if parameter.requires_grad else ()
    return any(str(getattr(hook, "__module__", "")).startswith("deepspeed.") for hook in hooks)


def _has_weights(module: nn.Module) -> bool:
    """Its own, or others' that ZeRO gathers for it."""
    return any(each is not None for each in module._parameters.values()) or bool(vars(module).get("_external_params"))


@contextmanager
def hooks_hidden(modules: list[nn.Module]) -> Iterator[None]:
    """ZeRO-3's, on these modules. The tables are edited in place, since other hooks' handles refer to them."""
    tables = [(table, dict(table)) for module in modules for table in _torch.forward_hooks(module)]
    hidden = [(table, key, hook) for table, hooks in tables for key, hook in hooks.items() if is_module_hook(hook)]
    for table, key, _ in hidden:
        del table[key]
    try:
        yield
    finally:
        for table, key, hook in hidden:
            table[key] = hook
        for table, hooks in tables:
            for key in filter(table.__contains__, reversed(hooks)):
                table.move_to_end(key, last=False)


def kept_for_backward(parameter: Any) -> Any:
    """For a gathered parameter that is read outside its module's call: a view, which keeps what ZeRO-3 lets go of."""
    return parameter.view_as(parameter) if hasattr(parameter, MARK) else parameter


def is_linear(function: Any) -> bool:
    """Whether it is what ZeRO-3 puts in the place of `F.linear` for good, which computes the same."""
    return function is getattr(sys.modules.get(_LINEAR), "zero3_linear_wrap", None)


@contextmanager
def torch_linear() -> Iterator[None]:
    """Gives `F.linear` back while a block is probed, so that it is recognised alike before and after ZeRO-3 starts."""
    if _LINEAR not in sys.modules or _torch.linear is None:
        yield
        return
    with _probing:
        current = nn.functional.linear
        nn.functional.linear = _torch.linear if is_linear(current) else current
        try:
            yield
        finally:
            nn.functional.linear = current


def is_marking_output(caller: FrameType) -> bool:
    """Whether ZeRO-3 is detaching a module's output, for the node that gathers its weights in backward."""
    return caller.f_globals.get("__name__") == _STAGE_3


def is_marker(node: Any) -> bool:
    """Whether it is that node, which passes its gradient on."""
    return getattr(_torch.function_of(node), "__module__", None) == _STAGE_3


def is_hooking_outputs(caller: FrameType) -> bool:
    """Whether the engine, at any stage, is looking for the model's outputs that have a gradient."""
    return caller.f_globals.get("__name__") == _OUTPUT_HOOKS and caller.f_code.co_name == "_traverse_and_register_hooks"


def is_output_hook(hook: Any) -> bool:
    """Whether it is the hook that it gives those. That starts its backward pass, and may divide by a constant."""
    return getattr(hook, "__module__", None) == _OUTPUT_HOOKS and "OutputBackwardHookManager" in hook.__qualname__
