"""Llama 4's sparse block. Hugging Face runs every token through every expert; here each goes only to its own."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fusedops import _torch
from fusedops.arrays.torch import backend_of, is_capturing
from fusedops.autograd.dense import linear
from fusedops.autograd.function import cast_for_gemm
from fusedops.autograd.moe_experts import apply_experts
from fusedops.functional.elementwise import gated_activation
from fusedops.kernel_config import DEFAULT, KernelConfig
from fusedops.nn.experts import initialise
from fusedops.nn.mlp import activation_of
from fusedops.nn.plain import dense_parameters, is_plain
from fusedops.ops.checks import check
from fusedops.ops.gemm import Gate
from fusedops.ops.moe_experts import Plan


def _config(op: str, name: str, config: KernelConfig | None) -> KernelConfig:
    if config is None:
        return DEFAULT
    if not isinstance(config, KernelConfig):
        raise TypeError(f"{op}: {name} must be a KernelConfig or None, not {type(config).__name__}")
    return config


def _check_permute_x(op: str, permute_x: bool, top_k: int) -> None:
    if permute_x and top_k != 1:
        raise ValueError(f"{op}: permute_x scales each token once, so it needs top 1, but this is top {top_k}")


def routed_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    top_k_index: Tensor,
    top_k_scores: Tensor,
    *,
    activation: str = "silu",
    addend: Tensor | None = None,
    permute_x: bool = False,
    permute_y: bool = True,
    autotune: bool = False,
    kernel_config_fwd: KernelConfig | None = None,
    kernel_config_bwd_dX: KernelConfig | None = None,
    kernel_config_bwd_dW: KernelConfig | None = None,
) -> Tensor:
    """addend[t] + the sum over t's slots of expert(score * x[t]). Shapes and ids are as in `moe_experts`.

    The result has the addend's dtype, or else that of the GEMMs. `Llama4MoE` describes the options.
    """
    op = "routed_experts"
    backend = backend_of(x, "routed_experts: x")
    # x is left as it is: eager scales it before autocast rounds it.
    cast = _torch.is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type)
    if cast:
        gate_up, down = cast_for_gemm(gate_up, down)
    plan = Plan(
        Gate(activation),
        scales_input=True,
        scales_first=permute_x,
        separate_dout=not permute_y,
        autotune=autotune,
        forward=_config(op, "kernel_config_fwd", kernel_config_fwd),
        dx=_config(op, "kernel_config_bwd_dX", kernel_config_bwd_dX),
        dw=_config(op, "kernel_config_bwd_dW", kernel_config_bwd_dW),
    )
    check(backend, op, x, gate_up, down, top_k_index, top_k_scores, None, None, *plan.gate, addend, cast)
    _check_permute_x(op, permute_x, top_k_index.shape[1])
    dtype = down.dtype if addend is None else addend.dtype
    return apply_experts(x, gate_up, down, top_k_index, top_k_scores, plan, dtype, addend=addend, scatter=permute_y)


def _project(projection: nn.Module, x: Tensor) -> Tensor:
    parameters = dense_parameters(projection) if is_plain(x) else None
    return projection(x) if parameters is None else linear(x, *parameters)


class _SharedExpert(nn.Module):
    """As Llama4TextMLP, and rounding wherever it does."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.activation = activation_of(config)
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = _project(self.gate_proj, x), _project(self.up_proj, x)
        return _project(self.down_proj, gated_activation(gate, up, self.activation))


class _RoutedExperts(nn.Module):
    """Holds the weights as Llama4TextExperts does, inputs first."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.activation = activation_of(config)
        experts, hidden, width = config.num_local_experts, config.hidden_size, config.intermediate_size
        self.gate_up_proj = nn.Parameter(torch.empty(experts, hidden, 2 * width))
        self.down_proj = nn.Parameter(torch.empty(experts, width, hidden))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialise(self.config, self.gate_up_proj, self.down_proj)

    def forward(self, x: Tensor, index: Tensor, scores: Tensor, **options: Any) -> Tensor:
        gate_up, down = self.gate_up_proj.mT, self.down_proj.mT
        return routed_experts(x, gate_up, down, index, scores, activation=self.activation, **options)


@functools.cache
def _second_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all layers, since each stream has a memory pool of its own."""
    return torch.cuda.Stream(device)


def _can_overlap(x: Tensor) -> bool:
    return x.is_cuda and not backend_of(x).traced and not is_capturing(x)


class Llama4MoE(nn.Module):
    """As Llama4TextMoe: returns (out [tokens, hidden], router_logits). No option changes the bits of a result.

    overlap_router_shared: the shared expert runs on a second stream, beside the router.
    permute_x: the first GEMM gathers the scaled tokens itself, instead of a pass before it. Top 1 only.
    permute_y: the second GEMM scatters its rows to their tokens itself, instead of the pass after it.
    autotune: a GEMM whose configuration is not given times the candidates, once for each bucket of shapes.
    """

    def __init__(
        self,
        config: Any,
        overlap_router_shared: bool = False,
        permute_x: bool = False,
        permute_y: bool = True,
        autotune: bool = False,
        kernel_config_fwd: KernelConfig | None = None,
        kernel_config_bwd_dX: KernelConfig | None = None,
        kernel_config_bwd_dW: KernelConfig | None = None,
    ) -> None:
        super().__init__()
        self.top_k: int = config.num_experts_per_tok
        self.hidden_dim: int = config.hidden_size
        self.num_experts: int = config.num_local_experts
        _check_permute_x("Llama4MoE", permute_x, self.top_k)
        self.overlap_router_shared = overlap_router_shared
        self.permute_x, self.permute_y, self.autotune = permute_x, permute_y, autotune
        self.kernel_config_fwd = _config("Llama4MoE", "kernel_config_fwd", kernel_config_fwd)
        self.kernel_config_bwd_dX = _config("Llama4MoE", "kernel_config_bwd_dX", kernel_config_bwd_dX)
        self.kernel_config_bwd_dW = _config("Llama4MoE", "kernel_config_bwd_dW", kernel_config_bwd_dW)
        self.experts = _RoutedExperts(config)
        self.router = nn.Linear(self.hidden_dim, self.num_experts, bias=False)
        self.shared_expert = _SharedExpert(config)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(logits, each token's experts, their scores), by Hugging Face's own steps, so that ties break alike."""
        logits = self.router(x)
        top, index = torch.topk(logits, self.top_k, dim=1)
        return logits, index, torch.sigmoid(top.float()).to(top.dtype)

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        if hidden_states.shape[-1:] != (self.hidden_dim,):
            shape = list(hidden_states.shape)
            raise ValueError(f"Llama4MoE: hidden_states has shape {shape} but must end in {self.hidden_dim}")
        x = hidden_states.reshape(-1, self.hidden_dim)
        if self.overlap_router_shared and _can_overlap(x):
            logits, index, scores, shared = self._route_beside_shared(x)
        else:
            logits, index, scores = self.route(x)
            shared = self.shared_expert(x)
        out = self.experts(
            x,
            index,
            scores,
            addend=shared,
            permute_x=self.permute_x,
            permute_y=self.permute_y,
            autotune=self.autotune,
            kernel_config_fwd=self.kernel_config_fwd,
            kernel_config_bwd_dX=self.kernel_config_bwd_dX,
            kernel_config_bwd_dW=self.kernel_config_bwd_dW,
        )
        return out, logits

    def _route_beside_shared(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Autograd runs each node's backward on its forward's stream, and orders the gradients that cross over.

        It does not know of saved tensors that cross: `record_stream` keeps their memory until both streams are done.
        """
        main, second = torch.cuda.current_stream(x.device), _second_stream(x.device)
        second.wait_stream(main)
        x.record_stream(second)
        routed = self.route(x)  # First, as without overlap: the nodes' order is the order in which dx is summed.
        with torch.cuda.stream(second):
            shared = self.shared_expert(x)
        main.wait_stream(second)
        shared.record_stream(main)
        return *routed, shared

    def _paired_weights(self, block: nn.Module) -> list[tuple[str, Tensor, Tensor]]:
        ours, theirs = dict(self.named_parameters()), dict(block.named_parameters())
        if unmatched := sorted(ours.keys() ^ theirs.keys()):
            raise ValueError(f"Llama4MoE: only one of the two blocks has {', '.join(unmatched)}")
        for name, weight in ours.items():
            if weight.shape != theirs[name].shape:
                shapes = f"{list(theirs[name].shape)} in the other block but {list(weight.shape)} here"
                raise ValueError(f"Llama4MoE: {name} has shape {shapes}")
        return [(name, weight, theirs[name]) for name, weight in ours.items()]

    @torch.no_grad()
    def copy_weights(self, hf_block: nn.Module) -> "Llama4MoE":
        """Copies a Llama4TextMoe's weights into this module's dtype and device."""
        for _, ours, theirs in self._paired_weights(hf_block):
            ours.copy_(theirs)
        return self

    @torch.no_grad()
    def check_weights(self, hf_block: nn.Module) -> None:
        """Raises ValueError unless each weight is what `copy_weights` would make it."""
        pairs = self._paired_weights(hf_block)
        if differing := [name for name, ours, theirs in pairs if not torch.equal(ours, theirs.to(ours))]:
            raise ValueError(f"Llama4MoE: the two blocks differ in {', '.join(differing)}")
