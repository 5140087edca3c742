"""Finding which activation and clamps an experts module applies between its two GEMMs.

With `experts_implementation="fusedops"` there is no call of `patch` in which to probe. So each call lists the settings
that this code could read, as a tuple of constants, and the probe's result is cached under that description. A changed
`limit` is just another key. Under torch.compile the description turns into guards, and equal layers share a graph.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fusedops.functional.elementwise import gated_activation
from fusedops.hf.core import UnrecognisedError, activation, probe
from fusedops.hf.core.guard import Guard, names_in
from fusedops.nn.plain import is_observed
from fusedops.ops.gated_activation import ACTIVATIONS
from fusedops.ops.gemm import Gate

OPERATIONS = activation.OPERATIONS | probe.CASTS | {"chunk", "split", "getitem", "shape", "size"}
_CLAMPS = {"clamp": ("min", "max"), "clip": ("min", "max"), "clamp_min": ("min",), "clamp_max": ("max",)}

Description = tuple[Any, ...]


def gate_of(module: nn.Module, gated: bool) -> Gate | str:
    """What `_apply_gate` computes, or `act_fn` alone if not `gated`. A string says why no kernel does."""
    child = module._modules.get("act_fn")
    if child is not None and is_observed(child):
        return "the activation has hooks, or a forward of its own"
    experts = _describe(module, "_apply_gate" if gated else "act_fn")
    finding = _find(experts, None if child is None else _describe(child, "forward"))
    return finding if isinstance(finding, str) else Gate(*finding)


def apply(gate: Gate, pre: Tensor) -> Tensor:
    """The formula of `gate`, for probes."""
    if gate.layout == "ungated":
        return gated_activation(pre, None, gate.activation)
    first, up = pre.chunk(2, dim=-1) if gate.layout == "halves" else (pre[..., ::2], pre[..., 1::2])
    up = up.clamp(-gate.limit, gate.limit) + gate.up_offset
    return gated_activation(first.clamp(max=gate.limit), up, gate.activation)


def activation_member(module: nn.Module, training: bool = True) -> dict[str, Any]:
    """For a `StandIn` of `module`. An `act_fn` that is a function needs no entry: it is a setting."""
    child: Any = module._modules.get("act_fn")

    def activate(x: Tensor, *others: Any) -> Any:
        if others:
            raise UnrecognisedError("its activation takes several inputs")
        return probe.stock_forward(child, {}, set(), training)(x)

    return {} if child is None else {"act_fn": activate}


def _describe(module: nn.Module, entry: str) -> Description:
    """(class, entry, the instance's attributes, the class's), as far as `entry` could come to read them."""
    # PEFT parametrizes the experts afresh for each call, and that makes a new subclass every time.
    owner = type(module).__bases__[0] if "parametrizations" in module._modules else type(module)
    own, inherited = [], []
    for name in _names(owner, entry, getattr(owner, entry, None)).split():
        if name in module.__dict__:
            own.append((name, _constant(getattr(module, name))))
        elif name in module._modules or name in module._parameters or name in module._buffers:
            own.append((name, object))
        else:
            inherited.append((name, _constant(getattr(owner, name, None))))
    return owner, entry, tuple(own), tuple(inherited)


@torch.compiler.assume_constant_result
def _names(owner: type, entry: str, method: Any) -> str:
    return _names_once(owner, entry, method)


@functools.lru_cache(maxsize=1024)
def _names_once(owner: type, entry: str, method: Any) -> str:
    """Every name in `entry`'s code and in the methods that it names: Dynamo cannot list a module's attributes."""
    names = [entry]
    for name in names:
        for base in owner.__mro__[: owner.__mro__.index(nn.Module)]:
            member = vars(base).get(name)
            function = inspect.unwrap(getattr(member, "fget", member))  # type: ignore[arg-type]
            if isinstance(function, FunctionType):
                names += sorted(frozenset.union(*names_in(function.__code__)).difference(names))
    return " ".join(name for name in names if not hasattr(nn.Module, name) or name == entry)


def _constant(value: Any) -> Any:
    """`object` stands for whatever could change without being replaced; a `StandIn` refuses to read it."""
    if isinstance(value, (int, float)):
        return guard_scalar(value) if is_dynamo_compiling() else value
    if value is None or isinstance(value, (str, FunctionType, BuiltinFunctionType)):
        return value
    if isinstance(value, functools.partial) and not value.args:
        return value.func, tuple([(name, _constant(each)) for name, each in value.keywords.items()])
    return object


def _blank(description: Description) -> nn.Module:
    """A module with just the described settings."""
    owner, _, settings, _ = description
    module = owner.__new__(owner)
    nn.Module.__init__(module)
    for name, value in settings:
        vars(module)[name] = functools.partial(value[0], **dict(value[1])) if isinstance(value, tuple) else value
    return module


_findings: dict[Description, tuple[tuple[Any, ...] | str, list[Guard]]] = {}


@torch.compiler.assume_constant_result
def _find(experts: Description, child: Description | None) -> tuple[Any, ...] | str:
    finding, guards = _findings.get((experts, child), (None, []))
    if finding is not None and not any([guard.changed() for guard in guards]):
        return finding
    guards = []
    # We may be inside a forward. A new thread escapes its thread-local modes, such as checkpointing's hooks.
    with ThreadPoolExecutor(1) as pool:
        try:
            finding = tuple(pool.submit(_probe_gate, experts, child, guards).result())
        except UnrecognisedError as reason:
            finding = f"its gate has no kernel: {reason}"
    if len(_findings) >= 1024:  # A limit that follows a schedule makes a new description at every step.
        _findings.clear()
    _findings[experts, child] = finding, guards
    return finding


def _probe_gate(experts: Description, child: Description | None, guards: list[Guard]) -> Gate:
    """Adds to `guards` those of the code that the finding depends on."""
    module, gated = _blank(experts), experts[1] == "_apply_gate"
    guards.append(Guard(module, dict(experts[2]), [getattr(type(module), experts[1], None)]))
    if child is not None:
        module._modules["act_fn"] = _blank(child)
        guards.append(Guard(module._modules["act_fn"], dict(child[2])))

    def name(training: bool) -> Gate:
        stand_in = probe.StandIn(module, activation_member(module, training), set(), training)
        return _name(getattr(stand_in, experts[1]), gated)

    with probe.neutral_state(), probe.failures_as_unrecognised():
        return probe.in_both_modes(name)


class _NotingClamps(probe.OnlyOperations):
    """Records the bounds of clamps. Results alone would miss a distant bound, and give no near one exactly."""

    def __init__(self) -> None:
        super().__init__(OPERATIONS | _CLAMPS.keys())
        self.bounds: set[float] = set()

    def apply(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        for index, keyword in enumerate(_CLAMPS.get(name, ()), 1):
            bound = args[index] if index < len(args) else kwargs.get(keyword)
            if isinstance(bound, Tensor):
                raise UnrecognisedError("it clamps to a tensor")
            if bound is not None and bound != 0 and math.isfinite(bound):  # ReLU may be written as a clamp
                self.bounds.add(abs(float(bound)))
        return super().apply(name, func, args, kwargs)


def _name(function: Callable[[Tensor], Tensor], gated: bool) -> Gate:
    mode = _NotingClamps()
    stock = functools.partial(activation.restricted, function, mode)
    pre = probe.noise((8, 512), 0)
    stock(pre)
    if len(mode.bounds) > 1:
        raise UnrecognisedError(f"it clamps at several limits, {sorted(mode.bounds)}")
    limit = min(mode.bounds, default=math.inf)
    reach = min(mode.bounds, default=1.0)
    pre = pre * torch.tensor([0.1, 1, 2, 4, 10, 40, reach, 4 * reach], dtype=torch.float32)[:, None]
    expected = probe.with_gradients(stock, pre)

    forms = [*itertools.product(("halves", "interleaved"), [limit], (0.0, 1.0))] if gated else [("ungated",)]
    for name, form in itertools.product(ACTIVATIONS, forms):
        gate = Gate(name, *form)  # type: ignore[arg-type]
        if probe.close(probe.with_gradients(functools.partial(apply, gate), pre), expected):
            return gate
    what = "not a plain or clamped gate with one of" if gated else "none of"
    raise UnrecognisedError(f"it is {what} {', '.join(ACTIVATIONS)}")
