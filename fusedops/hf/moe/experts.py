"""Modules of transformers' experts interface, reached by `patch` or by `experts_implementation="fusedops"`."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedops import _torch, registration
from fusedops.functional.linear import moe_experts
from fusedops.hf.core import Patch, ProbeCache, UnrecognisedError, patch_of, probe, unsupported, unsupported_gemm
from fusedops.hf.core.parallel import InnerPatch
from fusedops.hf.linear.guard import LinearGuard
from fusedops.hf.linear.lora import is_wrapper
from fusedops.hf.moe import frozen, gate, speed
from fusedops.hf.moe import probe as moe_probe
from fusedops.hf.moe.probe import HIDDEN, TOKENS, WIDTH
from fusedops.hf.report import JoinCounter
from fusedops.nn import zero
from fusedops.ops.frozen_experts import Experts
from fusedops.ops.gemm import Gate
from fusedops.ops.moe_experts import default_plan

_FLAGS = {"has_gate", "has_bias", "is_transposed"}
_KEYWORDS = (("hidden_states",), ("top_k_index", "router_indices"), ("top_k_weights", "routing_weights"))
_NORMED = "each expert is followed by a norm"


def in_interface(module: nn.Module) -> bool:
    return vars(module).keys() >= _FLAGS


def expert_counts(weight: Tensor) -> list[int]:
    """All the experts, which a call sees under FSDP, and this rank's, which it sees under expert parallelism."""
    return [probe.full_shape(weight)[0], *([weight.to_local().shape[0]] if hasattr(weight, "to_local") else [])]


class ExpertsPatch(InnerPatch):
    kind = "moe"
    fp8_weights = ("gate_up", "down")

    def __init__(self, module: nn.Module, cache: ProbeCache) -> None:
        if getattr(module, "has_post_expert_norm", False):  # Older releases have no such flag.
            raise UnrecognisedError(_NORMED)
        with zero.hooks_hidden(zero.hooked(module.children())):
            found = gate.gate_of(module, bool(module.has_gate))
        if isinstance(found, str):
            raise UnrecognisedError(found)
        read = cache.once((probe.fingerprint(module), found), lambda: _probe_experts(module, found))
        super().__init__(module, cache.counter, LinearGuard(module, read, [inspect.unwrap(type(module).forward)]))

    @classmethod
    def recognise(cls, module: nn.Module, cache: ProbeCache) -> Patch | None:
        return cls(module, cache) if in_interface(module) else None

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if zero.is_started() and zero.must_enter(module):
            return zero.run_block(self.run, module, args, kwargs)
        y = self.serve(module, args, kwargs)
        return self.fall_back(y, module, args, kwargs) if isinstance(y, str) else y

    def serve(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], adapters: frozen.Adapters | None = None
    ) -> Tensor | str:
        """The result, or why the kernels cannot give it."""
        implementation = module.config._experts_implementation
        call = _other_implementation(implementation) or _prepare(module, args, kwargs, adapters)
        if isinstance(call, str):
            return call
        x, index, scores, weights, found = call
        if isinstance(weights, Experts):
            reason = None if self.fp8 is None else frozen.IN_FP8
        elif self.fp8 is None and implementation != registration.NAME:
            reason = speed.slower_reason(index.numel(), weights[0].shape[0], weights[:2], implementation)
        else:
            reason = None
        if reason:
            return reason
        self.counter.count_fused()
        return _compute(x, index, scores, weights, found, self.fp8)

    @staticmethod
    def gemm_counts(module: Any) -> list[int]:
        return expert_counts(module.down_proj)


def call_experts(counter: JoinCounter, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a rewritten forward: module(*args, **kwargs), where PEFT may have wrapped the experts."""
    if not is_wrapper(module) or is_dynamo_compiling():
        return module(*args, **kwargs)
    y: Any = frozen.unwrapped(module)
    if not isinstance(y, str):
        experts, adapters = y
        patch, y = patch_of(experts), "its experts have hooks, or have changed since they were patched"
        if isinstance(patch, ExpertsPatch) and patch.is_whole_call(experts):
            y = patch.serve(experts, args, kwargs, adapters)
    if isinstance(y, str):
        counter.count_apart(frozen.KIND, y)
        return module(*args, **kwargs)
    counter.count(frozen.KIND, True)
    return y


@torch.compiler.assume_constant_result
def _other_implementation(name: str | None) -> str | None:
    """Those that transformers ships compute what the class's own loop does. One that the user registered need not."""
    registry = getattr(sys.modules.get(registration.EXPERTS), "ALL_EXPERTS_FUNCTIONS", {})
    package = getattr(registry[name], "__module__", "").partition(".")[0] if name in registry else "transformers"
    if package in ("transformers", "fusedops"):
        return None
    return f"the experts' implementation `{name}` is not one of transformers'"


def selected_forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """The forward for `experts_implementation="fusedops"`. The user chose it, so it raises rather than fall back."""
    if zero.is_started() and zero.must_enter(module):
        return zero.run_block(selected_forward, module, args, kwargs)
    call = _prepare(module, args, kwargs)
    if isinstance(call, str):
        raise ValueError(f'experts_implementation="{registration.NAME}" cannot run {type(module).__name__}: {call}')
    return _compute(*call)


def _weight_names(module: nn.Module) -> list[str]:
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return [*names, f"{names[0]}_bias", f"{names[1]}_bias"] if module.has_bias else names


def _as_kernels_take(module: nn.Module, stored: list[Tensor]) -> tuple[Tensor, ...]:
    return (stored[0].mT, stored[1].mT, *stored[2:]) if module.is_transposed else tuple(stored)


def _prepare(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], adapters: frozen.Adapters | None = None
) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor, ...] | Experts, Gate] | str:
    """The arguments of `_compute`, or why it cannot serve this call."""
    named = [kwargs[name] for names in _KEYWORDS[len(args) :] for name in names if name in kwargs]
    if len(args) + len(named) != 3 or len(named) != len(kwargs):
        return "the call has other arguments"
    if getattr(module, "has_post_expert_norm", False):
        return _NORMED
    x, index, scores = *args, *named
    # Read at every call, and once: sharding puts other tensors under these names, and a parametrization computes them.
    names = _weight_names(module)
    stored = [getattr(module, name) for name in names]
    is_frozen = frozen.applies(stored, adapters)
    reason = unsupported(x, scores) if is_frozen else unsupported(x, scores, stored[0]) or unsupported_gemm(*stored)
    if reason:
        return reason
    if type(index) is not Tensor or x.ndim != 2 or index.ndim != 2 or index.shape != scores.shape:
        return "the routing is not a [tokens, top k] pair of plain tensors"
    if stored[0].ndim != 3 or stored[1].ndim != 3:
        return "the weights are not gathered"
    found = gate.gate_of(module, bool(module.has_gate))
    if isinstance(found, str):
        return found
    if not is_frozen:
        return x, index, scores, _as_kernels_take(module, stored), found
    by_name = dict(zip(names, stored, strict=True))
    experts = frozen.read(x, by_name, adapters, bool(module.is_transposed), default_plan(found))
    return experts if isinstance(experts, str) else (x, index, scores, experts, found)


def _compute(
    x: Tensor, index: Tensor, scores: Tensor, weights: tuple[Tensor, ...] | Experts, found: Gate, fp8: Any = None
) -> Tensor:
    if isinstance(weights, Experts):
        return frozen.compute(x, index, scores, weights)
    gate_up, down = weights[:2]
    biases: dict[str, Any] = {"gate_up_bias": weights[2], "down_bias": weights[3]} if len(weights) == 4 else {}
    # As transformers' default: the GEMMs have the weights' dtype, and the result has the input's.
    as_it_is = x.dtype == gate_up.dtype or torch.is_autocast_enabled(x.device.type)
    tokens = x if as_it_is else x.to(gate_up.dtype)
    if fp8 is not None:
        y = fp8.experts(tokens, gate_up, down, index, scores, **biases, gate=found)
    else:
        y = moe_experts(tokens, gate_up, down, index, scores, **biases, **found._asdict())
    return y if y.dtype == x.dtype else y.to(x.dtype)


@zero.torch_linear()
def _probe_experts(module: nn.Module, found: Gate) -> set[str]:
    """Checks that the class's own loop computes what its `_FLAGS` declare. Returns the settings that it reads."""
    if (count := len(probe.forward_parameters(module))) != 3:
        raise UnrecognisedError(f"its forward takes {count} arguments, not 3")
    experts, columns = 4, WIDTH if found.layout == "ungated" else 2 * WIDTH
    matrices = [(columns, HIDDEN), (HIDDEN, WIDTH)]
    names = _weight_names(module)
    shapes: list[tuple[int, ...]] = [(experts, *(shape[::-1] if module.is_transposed else shape)) for shape in matrices]
    shapes += [(experts, columns), (experts, HIDDEN)]
    tensors = moe_probe.inputs((TOKENS, HIDDEN), (TOKENS, 2), *shapes[: len(names)])
    index = probe.noise((TOKENS, experts), 9).topk(2).indices
    read, operations = set(_FLAGS), moe_probe.RoutingOperations()

    def apply_gate(pre: Tensor) -> Tensor:
        with _torch.no_function_modes():  # A clamp is allowed here, and nowhere else.
            return gate.apply(found, pre)

    def stock(training: bool, x: Tensor, scores: Tensor, *stored: Tensor) -> Tensor:
        members = {**moe_probe.sizes(experts), **gate.activation_member(module), "_apply_gate": apply_gate}
        stand_in = probe.StandIn(module, members | dict(zip(names, stored, strict=True)), read, training)
        with operations:
            return inspect.unwrap(type(module).forward)(stand_in, x, index, scores)

    def ours(training: bool, x: Tensor, scores: Tensor, *stored: Tensor) -> Tensor:
        return _compute(x, index, scores, _as_kernels_take(module, list(stored)), found)

    if not moe_probe.agree(ours, stock, tensors):
        raise UnrecognisedError("its forward is not the weighted sum of its experts")
    operations.gemm_dtypes.clear()
    stock(True, *(tensor.bfloat16() for tensor in tensors))
    if torch.float32 in operations.gemm_dtypes and any(p.dtype != torch.float32 for p in module.parameters()):
        raise UnrecognisedError("it multiplies 16-bit weights in fp32")
    return read
