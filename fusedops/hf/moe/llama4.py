"""Llama 4's MoE block. Stock runs every token through every expert; this runs each through those that it chose."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fusedops.hf.core import Patch, ProbeCache, UnrecognisedError, probe, unsupported_gemm
from fusedops.hf.linear.guard import LinearGuard
from fusedops.hf.moe import gate, speed
from fusedops.hf.moe import probe as moe_probe
from fusedops.hf.moe.experts import expert_counts
from fusedops.hf.moe.probe import HIDDEN, TOKENS, WIDTH
from fusedops.nn import zero
from fusedops.nn.llama4 import routed_experts
from fusedops.nn.plain import is_observed
from fusedops.ops.gemm import Gate

LLAMA4_CHILDREN = {"router", "experts", "shared_expert"}


class Llama4Patch(Patch):
    kind = "moe"
    fp8_weights = ("experts.gate_up", "experts.down")

    def __init__(self, module: Any, cache: ProbeCache) -> None:
        self.input_name = probe.input_name(module)
        experts, router = module.experts, module.router
        if not hasattr(experts, "gate_up_proj"):
            raise UnrecognisedError(f"its experts are a {type(experts).__name__}, with no `gate_up_proj`")
        with zero.hooks_hidden(zero.hooked(module.children())):
            found = gate.gate_of(experts, gated=False)
        if isinstance(found, str):
            raise UnrecognisedError(found)
        key = (*map(probe.fingerprint, (module, experts, router)), found)
        read = cache.once(key, lambda: _probe_block(module, found.activation))
        super().__init__(module, cache.counter, LinearGuard(module, read["block"]))
        # The experts' forward is bypassed, and the router's is trusted to score no more than `top_k` of them.
        self.children = tuple((name, LinearGuard(getattr(module, name), read[name])) for name in ("experts", "router"))

    @classmethod
    def recognise(cls, module: nn.Module, cache: ProbeCache) -> Patch | None:
        return cls(module, cache) if module._modules.keys() == LLAMA4_CHILDREN else None

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if zero.is_started() and zero.must_enter(module):
            return zero.run_block(self.run, module, args, kwargs)
        if isinstance(call := self._prepare(module, args[0]), str):
            return self.fall_back(call, module, args, kwargs)
        self.counter.count_fused()
        return _compute(module, *call, self.fp8)

    @staticmethod
    def gemm_counts(module: Any) -> list[int]:
        return expert_counts(module.experts.down_proj)

    def _prepare(self, module: Any, x: Any) -> tuple[Tensor, Tensor, Tensor, str] | str:
        """x, the two weights and the activation's name, or the reason to fall back."""
        for name, guard in self.children:
            child = module._modules[name]
            if type(child).forward is not guard.forward:
                return f"`{name}` was replaced or wrapped after patching"
            if reason := guard.changed(child):
                return reason
        experts = module.experts
        if is_observed(experts):
            return "the experts have hooks, or a forward of their own"
        gate_up, down = experts.gate_up_proj, experts.down_proj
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


def _compute(block: Any, x: Tensor, gate_up: Tensor, down: Tensor, activation: str, fp8: Any = None) -> Any:
    x = x.reshape(-1, gate_up.shape[-1])
    scores, logits = block.router(x)
    # Every score that the router did not choose is 0, so this finds its choice, however it broke ties.
    # A hook may give any expert a score, so then all of them run, as in the stock block.
    is_hooked = isinstance(block.router, nn.Module) and is_observed(block.router)
    scores, index = scores.topk(scores.shape[1] if is_hooked else block.router.top_k, dim=1)
    arguments, shared = (x, gate_up, down, index, scores), block.shared_expert(x)
    if fp8 is not None:
        return fp8.experts(*arguments, gate=Gate(activation), scales_input=True, addend=shared), logits
    return routed_experts(*arguments, activation=activation, addend=shared), logits


@zero.torch_linear()
def _probe_block(module: Any, activation: str) -> dict[str, set[str]]:
    """Probes the block, its router and its experts together. Returns the settings that each reads."""
    count = module.router.top_k + 2
    sizes = moe_probe.sizes(count)
    read: dict[str, set[str]] = {"block": set(), "experts": set(), "router": {"top_k"}}

    def children(training: bool, weight: Tensor, shared: Tensor) -> dict[str, Any]:
        members = {**sizes, "weight": weight, "bias": None}
        router: Any = probe.stock_forward(module.router, members, read["router"], training)
        router.top_k = module.router.top_k
        return {"router": router, "shared_expert": lambda x: torch.tanh(x) @ shared}

    def stock(training: bool, x: Tensor, gate_up: Tensor, down: Tensor, *others: Tensor) -> Any:
        members = {**sizes, **gate.activation_member(module.experts), "gate_up_proj": gate_up, "down_proj": down}
        experts = probe.stock_forward(module.experts, members, read["experts"], training)
        members = {**sizes, **children(training, *others), "experts": experts}
        with moe_probe.RoutingOperations():
            return probe.stock_forward(module, members, read["block"], training)(x)

    def ours(training: bool, x: Tensor, gate_up: Tensor, down: Tensor, *others: Tensor) -> Any:
        return _compute(SimpleNamespace(**children(training, *others)), x, gate_up.mT, down.mT, activation)

    weights = (count, HIDDEN, 2 * WIDTH), (count, WIDTH, HIDDEN), (count, HIDDEN), (HIDDEN, HIDDEN)
    if not moe_probe.agree(ours, stock, moe_probe.inputs((2, TOKENS, HIDDEN), *weights)):
        raise UnrecognisedError("it is not a shared expert plus the chosen experts of a scaled input")
    return read
