"""Llama 4's MoE block. Stock runs every token through every expert; this runs each through those that it chose."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fusedops.hf.core import probe
from fusedops.hf.core.guard import Guard
from fusedops.hf.core.inputs import unsupported_gemm
from fusedops.hf.core.patch import Patch, ProbeCache
from fusedops.hf.core.probe import UnrecognisedError
from fusedops.hf.moe import gate, speed
from fusedops.hf.moe import probe as moe_probe
from fusedops.hf.moe.experts import expert_counts
from fusedops.hf.moe.probe import HIDDEN, TOKENS, WIDTH
from fusedops.nn.llama4 import routed_experts
from fusedops.nn.plain import is_observed
from fusedops.ops.gemm import Gate

_CHILDREN = {"router", "experts", "shared_expert"}


def has_llama4_children(module: nn.Module) -> bool:
    return module._modules.keys() == _CHILDREN


class Llama4Patch(Patch):
    kind = "moe"
    fp8_weights = ("experts.gate_up", "experts.down")

    def __init__(self, module: Any, cache: ProbeCache) -> None:
        self.input_name = probe.input_name(module)
        experts, router = module.experts, module.router
        if not hasattr(experts, "gate_up_proj"):
            raise UnrecognisedError(f"its experts are a {type(experts).__name__}, with no `gate_up_proj`")
        found = gate.gate_of(experts, gated=False)
        if isinstance(found, str):
            raise UnrecognisedError(found)
        key = (*map(probe.fingerprint, (module, experts, router)), found)
        read = cache.once(key, lambda: _examine(module, found.activation))
        super().__init__(module, cache.counter, Guard(module, read["block"]))
        # The experts' forward is bypassed, and the router's is trusted to score no more than `top_k` of them.
        self.children = ("experts", Guard(experts, read["experts"])), ("router", Guard(router, read["router"]))

    @classmethod
    def recognise(cls, module: nn.Module, cache: ProbeCache) -> Patch | None:
        return cls(module, cache) if has_llama4_children(module) else None

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self._prepare(module, args, kwargs)
        if isinstance(call, str):
            return self.fall_back(call, module, args, kwargs)
        self.counter.count_fused()
        return _compute(module.router, module.router.top_k, module.shared_expert, *call, self.fp8)

    @staticmethod
    def gemm_counts(module: Any) -> list[int]:
        return expert_counts(module.experts.down_proj)

    def _prepare(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor, Tensor, str] | str:
        if len(args) + len(kwargs) != 1 or (kwargs and self.input_name not in kwargs):
            return "the call has further arguments"
        for name, guard in self.children:
            child = module._modules[name]
            if type(child).forward is not guard.forward:
                return f"`{name}` was replaced or wrapped after patching"
            if reason := guard.changed(child):
                return reason
        experts = module.experts
        if is_observed(experts):
            return "the experts have hooks, or a forward of their own"
        x, gate_up, down = args[0] if args else kwargs[self.input_name], experts.gate_up_proj, experts.down_proj
        if reason := unsupported_gemm(x, gate_up, down):
            return reason
        if gate_up.ndim != 3 or down.ndim != 3:
            return "the weights are not gathered"
        found = gate.gate_of(experts, gated=False)
        if isinstance(found, str):
            return found
        weights, count, tokens = (gate_up.mT, down.mT), down.shape[0], x.numel() // down.shape[-1]
        reason = speed.slower_reason(tokens * module.router.top_k, count, weights, "bmm", stock_rows=tokens * count)
        return reason if reason and self.fp8 is None else (x, *weights, found.activation)


def _compute(
    router: Callable[..., Any],
    top_k: int,
    shared_expert: Callable[..., Tensor],
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str,
    fp8: Any = None,
) -> tuple[Tensor, Tensor]:
    x = x.reshape(-1, gate_up.shape[-1])
    scores, logits = router(x)
    # Every score that the router did not choose is 0, so this finds its choice, however it broke ties.
    scores, index = scores.topk(top_k, dim=1)
    arguments, shared = (x, gate_up, down, index, scores), shared_expert(x)
    if fp8 is not None:
        return fp8.experts(*arguments, gate=Gate(activation), scales_input=True, addend=shared), logits
    return routed_experts(*arguments, activation=activation, addend=shared), logits


def _examine(module: Any, activation: str) -> dict[str, set[str]]:
    """The block, its router and its experts together. Returns the settings that each reads."""
    top_k = module.router.top_k
    count = top_k + 2
    sizes = moe_probe.sizes(count)
    read: dict[str, set[str]] = {"block": set(), "experts": set(), "router": {"top_k"}}

    def children(training: bool, routing: Tensor, shared: Tensor) -> dict[str, Any]:
        members = {**sizes, "weight": routing, "bias": None}
        router = functools.partial(
            probe.call_stand_in, module.router, members=members, read=read["router"], training=training
        )
        return {"router": router, "shared_expert": lambda x: torch.tanh(x) @ shared}

    def stock(training: bool, x: Tensor, gate_up: Tensor, down: Tensor, *others: Tensor) -> Any:
        members = {**sizes, **gate.activation_member(module.experts), "gate_up_proj": gate_up, "down_proj": down}
        experts = functools.partial(
            probe.call_stand_in, module.experts, members=members, read=read["experts"], training=training
        )
        members = {**sizes, **children(training, *others), "experts": experts}
        with moe_probe.RoutingOperations():
            return probe.call_stand_in(module, x, members, read["block"], training)

    def ours(training: bool, x: Tensor, gate_up: Tensor, down: Tensor, *others: Tensor) -> Any:
        router, shared_expert = children(training, *others).values()
        return _compute(router, top_k, shared_expert, x, gate_up.mT, down.mT, activation)

    weights = (count, HIDDEN, 2 * WIDTH), (count, WIDTH, HIDDEN), (count, HIDDEN), (HIDDEN, HIDDEN)
    if not moe_probe.agree(ours, stock, moe_probe.inputs((2, TOKENS, HIDDEN), *weights)):
        raise UnrecognisedError("it is not a shared expert plus the chosen experts of a scaled input")
    return read
