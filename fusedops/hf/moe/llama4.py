"""Llama 4's MoE block. Stock runs every token through every expert; this runs each through those that it chose."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedops.hf.core import Patch, ProbeCache, UnrecognisedError, probe, unsupported_gemm
from fusedops.hf.linear.guard import LinearGuard
from fusedops.hf.linear.lora import base_of, is_wrapper
from fusedops.hf.moe import frozen, gate, speed
from fusedops.hf.moe import probe as moe_probe
from fusedops.hf.moe.experts import expert_counts
from fusedops.hf.moe.probe import HIDDEN, TOKENS, WIDTH
from fusedops.hf.report import JoinCounter
from fusedops.nn import zero
from fusedops.nn.llama4 import routed_experts
from fusedops.nn.plain import is_observed
from fusedops.ops.frozen_experts import Experts
from fusedops.ops.gemm import Gate
from fusedops.ops.moe_experts import default_plan

LLAMA4_CHILDREN = {"router", "experts", "shared_expert"}


class Llama4Patch(Patch):
    kind = "moe"
    fp8_weights = ("experts.gate_up", "experts.down")
    joins: JoinCounter

    def __init__(self, module: Any, cache: ProbeCache) -> None:
        self.input_name = probe.input_name(module)
        experts, router = base_of(module.experts), module.router
        if not hasattr(experts, "gate_up_proj"):
            raise UnrecognisedError(f"its experts are a {type(experts).__name__}, with no `gate_up_proj`")
        with zero.hooks_hidden(zero.hooked(module.children())):
            found = gate.gate_of(experts, gated=False)
        if isinstance(found, str):
            raise UnrecognisedError(found)
        key = (*map(probe.fingerprint, (module, experts, router)), found)
        read = cache.once(key, lambda: _probe_block(module, experts, found.activation))
        super().__init__(module, cache.counter, LinearGuard(module, read["block"]))
        # The experts' forward is bypassed, and the router's is trusted to score no more than `top_k` of them.
        self.children = tuple(
            (name, LinearGuard(x, read[name])) for name, x in (("experts", experts), ("router", router))
        )

    @classmethod
    def recognise(cls, module: nn.Module, cache: ProbeCache) -> Patch | None:
        return cls(module, cache) if module._modules.keys() == LLAMA4_CHILDREN else None

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if zero.is_started() and zero.must_enter(module):
            return zero.run_block(self.run, module, args, kwargs)
        is_adapted = is_wrapper(module.experts) and not is_dynamo_compiling()
        found = frozen.unwrapped(module.experts) if is_adapted else (module.experts, None)
        if isinstance(call := found if isinstance(found, str) else self._prepare(module, args[0], *found), str):
            if is_adapted:
                self.joins.count_apart(frozen.KIND, call)
            return self.fall_back(call, module, args, kwargs)
        if is_adapted:
            self.joins.count(frozen.KIND, True)
        self.counter.count_fused()
        return _compute(module, *call, self.fp8)

    @staticmethod
    def gemm_counts(module: Any) -> list[int]:
        return expert_counts(base_of(module.experts).down_proj)

    def _prepare(self, module: Any, x: Any, experts: Any, adapters: Any) -> tuple[Tensor, Any, str] | str:
        """x, the weights and the activation's name, or the reason to fall back."""
        for (name, guard), child in zip(self.children, (experts, module.router), strict=True):
            if type(child).forward is not guard.forward:
                return f"`{name}` was replaced or wrapped after patching"
            if reason := guard.changed(child):
                return reason
        if is_observed(experts):
            return "the experts have hooks, or a forward of their own"
        found = gate.gate_of(experts, gated=False)
        if isinstance(found, str):
            return found
        gate_up, down = experts.gate_up_proj, experts.down_proj
        if frozen.applies((gate_up, down), adapters):
            plan = default_plan(Gate(found.activation))._replace(scales_input=True)
            stored = {"gate_up_proj": gate_up, "down_proj": down}
            read = frozen.read(x, stored, adapters, True, plan) if self.fp8 is None else frozen.IN_FP8
            return read if isinstance(read, str) else (x, read, found.activation)
        if reason := unsupported_gemm(x, gate_up, down):
            return reason
        if gate_up.ndim != 3 or down.ndim != 3:
            return "the weights are not gathered"
        weights, count, tokens = (gate_up.mT, down.mT), down.shape[0], x.numel() // down.shape[-1]
        reason = speed.slower_reason(tokens * module.router.top_k, count, weights, "bmm", stock_rows=tokens * count)
        return reason if reason and self.fp8 is None else (x, weights, found.activation)


def _compute(block: Any, x: Tensor, weights: Any, activation: str, fp8: Any = None) -> Any:
    """`weights` are gate and up and then down, or `Experts`."""
    x = x.reshape(-1, weights.up.weight.shape[1] if isinstance(weights, Experts) else weights[0].shape[-1])
    scores, logits = block.router(x)
    # Every score that the router did not choose is 0, so this finds its choice, however it broke ties.
    # A hook may give any expert a score, so then all of them run, as in the stock block.
    is_hooked = isinstance(block.router, nn.Module) and is_observed(block.router)
    scores, index = scores.topk(scores.shape[1] if is_hooked else block.router.top_k, dim=1)
    shared = block.shared_expert(x)
    if isinstance(weights, Experts):
        return frozen.compute(x, index, scores, weights, shared), logits
    arguments = x, *weights, index, scores
    if fp8 is not None:
        return fp8.experts(*arguments, gate=Gate(activation), scales_input=True, addend=shared), logits
    return routed_experts(*arguments, activation=activation, addend=shared), logits


@zero.torch_linear()
def _probe_block(module: Any, own_experts: Any, activation: str) -> dict[str, set[str]]:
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
        members = {**sizes, **gate.activation_member(own_experts), "gate_up_proj": gate_up, "down_proj": down}
        experts = probe.stock_forward(own_experts, members, read["experts"], training)
        members = {**sizes, **children(training, *others), "experts": experts}
        with moe_probe.RoutingOperations():
            return probe.stock_forward(module, members, read["block"], training)(x)

    def ours(training: bool, x: Tensor, gate_up: Tensor, down: Tensor, *others: Tensor) -> Any:
        return _compute(SimpleNamespace(**children(training, *others)), x, (gate_up.mT, down.mT), activation)

    weights = (count, HIDDEN, 2 * WIDTH), (count, WIDTH, HIDDEN), (count, HIDDEN), (HIDDEN, HIDDEN)
    if not moe_probe.agree(ours, stock, moe_probe.inputs((2, TOKENS, HIDDEN), *weights)):
        raise UnrecognisedError("it is not a shared expert plus the chosen experts of a scaled input")
    return read
