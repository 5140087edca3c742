"""transformers 4's MoE block (Mixtral, Qwen3-MoE, OLMoE): a softmax router, then a loop over a list of MLPs.

The weights are stacked for one pass at a time. Where that costs more than it saves, or an expert must be called as a
module, the block's own loop runs, over experts that are patched as MLPs. In FP8 they are stacked whatever it costs, so
that the number of tokens never decides which scales a call uses.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from fusedops import _torch
from fusedops.arrays.torch import is_capturing, needs_one_graph
from fusedops.autograd.stacked_experts import stack_down, stack_gate_up, stacked_experts
from fusedops.hf.core import Guard, Patch, ProbeCache, UnrecognisedError, probe, unsupported, unsupported_gemm
from fusedops.hf.linear.weights import bare_weights
from fusedops.hf.mlp.graph import Structure
from fusedops.hf.moe import probe as moe_probe
from fusedops.hf.moe import speed
from fusedops.hf.moe.experts import in_interface
from fusedops.hf.moe.llama4 import LLAMA4_CHILDREN
from fusedops.hf.moe.probe import HIDDEN, TOKENS, WIDTH
from fusedops.nn import zero
from fusedops.ops.gemm import Gate

_OTHER_FORM = "it is not a softmax router and the weighted sum of a list of experts"


class _Routing(NamedTuple):
    top_k: int
    normalised: bool
    jitter: float


class ExpertListPatch(Patch):
    kind = "moe"
    fp8_weights = ("experts.gate_up", "experts.down")
    falls_back_in_fp8 = True

    def __init__(self, module: Any, cache: ProbeCache) -> None:
        if not isinstance(module.experts, nn.ModuleList) or not module.experts:
            raise UnrecognisedError("its experts are outside transformers' experts interface")
        if module._modules.keys() != {"gate", "experts"}:
            raise UnrecognisedError(_OTHER_FORM)
        self.input_name = probe.input_name(module)
        self.routing, self.skips_idle, read = cache.once(probe.fingerprint(module), lambda: _probe_block(module))
        super().__init__(module, cache.counter, Guard(module, read))
        with probe.failures_as_unrecognised("its first expert has no kernel: "):
            self.expert = expert = Structure(module.experts[0], cache)  # The others are held to this at every call.
            if len(expert.inputs) != 2 or expert.child is None:
                raise UnrecognisedError("it is not three projections and an activation module")
        self.projections = *(expert.inputs if expert.gate_first else expert.inputs[::-1]), expert.down

    @classmethod
    def recognise(cls, module: nn.Module, cache: ProbeCache) -> Patch | None:
        """Any MoE block that no other kind of patch covers comes here, so that the report says why it was left."""
        experts = module._modules.get("experts")
        if experts is None or module._modules.keys() == LLAMA4_CHILDREN:
            return None
        is_covered = type(experts).__module__.startswith("fusedops.") or any(map(in_interface, experts.modules()))
        return None if is_covered else cls(module, cache)

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if zero.is_started() and zero.must_enter(module):
            return zero.run_block(self.run, module, args, kwargs)
        x = args[0]
        weights = unsupported(x) or self._weights(module.experts, x)
        if isinstance(weights, str):
            return self.fall_back(weights, module, args, kwargs)
        self.counter.count_fused()
        tokens, logits, index, scores = _route(module.gate, self.routing, module.training, x)
        if self.skips_idle:
            weights = _idle_detached(weights, index)
        if self.fp8 is None:
            return stacked_experts(tokens, index, scores, weights, self.expert.activation).view(x.shape), logits
        stacks = stack_gate_up(weights), stack_down(weights)
        return self.fp8.experts(tokens, *stacks, index, scores, gate=Gate(self.expert.activation)).view(x.shape), logits

    @staticmethod
    def gemm_counts(module: Any) -> list[int]:
        return [len(module.experts)]

    def _weights(self, experts: nn.ModuleList, x: Tensor) -> list[Tensor] | str:
        """Gate, up and down of each expert in turn, or the reason to call the experts instead."""
        weights: list[Tensor] = []
        for expert in experts:
            if reason := self._must_be_called(expert):
                return reason
            projections = [expert._modules.get(name) for name in self.projections]
            own = bare_weights(*projections, in_fp8=self.fp8 is not None)
            if own is None or own[-1].ndim != 2:
                return "a projection has an adapter, hooks or a bias, or is quantised or sharded"
            if not weights:  # Decided at the first expert, since checking them all takes time too.
                rows = x.numel() // x.shape[-1] * self.routing.top_k
                if self.fp8 is None and (reason := speed.slower_reason(rows, len(experts), tuple(own), "list")):
                    return reason
            elif [(each.shape, each.dtype) for each in own] != [(each.shape, each.dtype) for each in weights[:3]]:
                return "the experts differ in size or dtype"
            weights += own
        return unsupported_gemm(x, *weights) or weights

    def _must_be_called(self, expert: Any) -> str | None:
        if self.expert.guard.changed(expert):
            return "an expert is not like the one probed"
        own = expert.__dict__.get("forward")
        is_ours = own is None or (isinstance(own, MethodType) and isinstance(own.__self__, Patch))
        if not is_ours or _torch.has_hooks(expert):
            return "an expert has hooks, or a forward of its own"
        if self.expert.activation_changed(expert):
            return "an expert's activation has hooks, or is not the one probed"
        return None


def _route(router: Callable[..., Any], routing: _Routing, training: bool, x: Tensor) -> tuple[Tensor, ...]:
    """The stock block's own steps, so that logits, ties and random numbers are the same."""
    if training and routing.jitter > 0:
        x *= torch.empty_like(x).uniform_(1.0 - routing.jitter, 1.0 + routing.jitter)
    x = x.reshape(-1, x.shape[-1])
    logits = router(x)
    scores, index = torch.topk(functional.softmax(logits, dim=1, dtype=torch.float32), routing.top_k, dim=-1)
    if routing.normalised:
        scores = scores / scores.sum(dim=-1, keepdim=True)
    return x, logits, index, scores.to(x.dtype)


def _idle_detached(weights: list[Tensor], index: Tensor) -> list[Tensor]:
    """Detaches the experts that got no token. As in the stock loop, their gradients are then None rather than zero.

    This waits for the GPU once, where that loop waits at every expert. So the loop cannot run at all in a CUDA graph
    or under `fullgraph=True`, and there an idle expert's gradient is zero.
    """
    if not torch.is_grad_enabled() or not any([weight.requires_grad for weight in weights]):
        return weights
    if needs_one_graph() if is_dynamo_compiling() else is_capturing(index):
        return weights
    return _only_chosen(weights, index)


@torch.compiler.disable(reason="which experts get a gradient depends on the routing")
def _only_chosen(weights: list[Tensor], index: Tensor) -> list[Tensor]:
    chosen = index.new_zeros(len(weights) // 3).index_fill_(0, index.flatten(), 1).tolist()
    return [weight if chosen[place // 3] else weight.data for place, weight in enumerate(weights)]


@zero.torch_linear()
def _probe_block(module: Any) -> tuple[_Routing, bool, set[str]]:
    """The routing, whether the block skips the experts that have no tokens, and the settings that it reads."""
    top_k = getattr(module, "top_k", None)
    if not isinstance(top_k, int):
        raise UnrecognisedError(_OTHER_FORM)
    count, read = top_k + 2, {"top_k", "jitter_noise"}

    def expert(gate: Tensor, up: Tensor, down: Tensor, x: Tensor) -> Tensor:
        return functional.linear(functional.silu(functional.linear(x, gate)) * functional.linear(x, up), down)

    def stock(training: bool, x: Tensor, router: Tensor, *weights: Tensor) -> Any:
        experts = [functools.partial(expert, *weights[3 * index : 3 * index + 3]) for index in range(count)]
        members = {**moe_probe.sizes(count), "gate": lambda x: x @ router, "experts": experts}
        with moe_probe.RoutingOperations():
            return probe.stock_forward(module, members, read, training)(x)

    def ours(routing: _Routing, training: bool, x: Tensor, router: Tensor, *weights: Tensor) -> Any:
        with moe_probe.RoutingOperations():
            tokens, logits, index, scores = _route(lambda x: x @ router, routing, training, x)
        return stacked_experts(tokens, index, scores, weights, "silu").view(x.shape), logits

    shapes = [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)] * count
    tensors = moe_probe.inputs((2, TOKENS, HIDDEN), (HIDDEN, count), *shapes)
    for normalised in (True, False):
        routing = _Routing(top_k, normalised, getattr(module, "jitter_noise", 0.0))
        if moe_probe.agree(functools.partial(ours, routing), stock, tensors):
            # One token leaves two experts idle.
            leaves = [each.clone().requires_grad_() for each in tensors[2:]]
            stock(True, tensors[0][:1, :1].clone(), tensors[1], *leaves)[0].sum().backward()
            return routing, any(each.grad is None for each in leaves), read
    raise UnrecognisedError(_OTHER_FORM)
