"""A model with every kind of patch and no class of transformers', whose pickles change between its releases.

tests/data/patched_model_v1.pt is `saved()`, written by fusedops 0.1.0, and the file beside it the same through dill.
"""

import types

import torch
from torch import nn
from torch.nn import functional

import fusedops

WIDTH, CLASSES = 16, 12


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(0.5 + torch.rand(WIDTH)), 1e-5

    def forward(self, x):
        return self.weight * (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)


class GatedNorm(Norm):
    def forward(self, x, gate):
        return (Norm.forward(self, x) * functional.silu(gate.float())).to(x.dtype)


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.act_fn = nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up_proj = nn.Parameter(0.2 * torch.randn(2, 2 * WIDTH, WIDTH))
        self.down_proj = nn.Parameter(0.2 * torch.randn(2, WIDTH, WIDTH))
        self.has_gate, self.has_bias, self.is_transposed = True, False, False
        self.config = types.SimpleNamespace(_experts_implementation="eager")

    def _apply_gate(self, both):
        gate, up = both.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def forward(self, hidden_states, top_k_index, top_k_weights):
        total = torch.zeros_like(hidden_states)
        for expert in range(len(self.down_proj)):
            hidden = self._apply_gate(functional.linear(hidden_states, self.gate_up_proj[expert]))
            share = (top_k_weights * (top_k_index == expert)).sum(1, keepdim=True)
            total = total + share * functional.linear(hidden, self.down_proj[expert])
        return total


def apply_rotary_pos_emb(q, k, cos, sin):
    def rotated(x):
        first, second = x.chunk(2, dim=-1)
        return x * cos.unsqueeze(1) + torch.cat((-second, first), dim=-1) * sin.unsqueeze(1)

    return rotated(q), rotated(k)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, cos, sin):
        q = self.q_proj(x).unflatten(-1, (1, WIDTH)).transpose(1, 2)
        k = self.k_proj(x).unflatten(-1, (1, WIDTH)).transpose(1, 2)
        v = self.v_proj(x)
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return (q @ k.mT)[:, 0].softmax(-1) @ v


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.attention, self.second, self.mlp = Norm(), Attention(), Norm(), MLP()

    def forward(self, x, cos, sin):
        residual = x
        x = self.first(x)
        x = residual + self.attention(x, cos, sin)
        residual = x
        x = self.second(x)
        return residual + self.mlp(x)


def next_token_loss(logits, labels, vocab_size):
    shifted = functional.pad(labels[:, 1:], (0, 1), value=-100)
    return functional.cross_entropy(logits.view(-1, vocab_size), shifted.reshape(-1))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(CLASSES, WIDTH), nn.ModuleList([Layer()])
        self.experts, self.norm, self.lm_head = Experts(), GatedNorm(), nn.Linear(WIDTH, CLASSES, bias=False)

    @property
    def loss_function(self):
        return vars(self).get("_loss_function", next_token_loss)

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, ids, labels=None):
        x = self.embedding(ids)
        angles = torch.arange(ids.shape[1] * WIDTH).view(1, -1, WIDTH).float()
        x = self.layers[0](x, angles.cos(), angles.sin())
        rows = x.flatten(0, 1)
        mixed = self.experts(rows, ids.view(-1, 1) % 2, rows[:, :1].sigmoid()).view(x.shape)
        return self.loss_function(self.lm_head(self.norm(mixed, x)), labels, CLASSES)


def step(model):
    ids = torch.arange(16).view(2, 8) % CLASSES
    model.zero_grad()
    (loss := model(ids, labels=ids)).backward()
    return {"loss": loss.detach(), **{name: each.grad for name, each in model.named_parameters()}}


def saved():
    """Patched models and layers of ours that have taken a step, each with what it held and what it gives next."""
    torch.manual_seed(0)
    models = {"plain": Model(), "fp8": Model()}
    fusedops.patch(models["plain"], mlp=False, strict=True)
    fusedops.patch(models["fp8"], fp8=fusedops.fp8.DelayedScaling(margin=1, amax_history_len=4))
    for model in models.values():
        step(model)
        model.zero_grad()
    config = types.SimpleNamespace(
        hidden_size=WIDTH, intermediate_size=WIDTH, num_local_experts=2, num_experts_per_tok=1, hidden_act="silu"
    )
    with fusedops.fp8.fp8_model_init():
        in_fp8 = fusedops.nn.Linear(WIDTH, WIDTH)
    layers = {
        "linear": fusedops.nn.Linear(WIDTH, WIDTH),
        "fp8 weight": in_fp8,
        "mlp": fusedops.nn.SwiGLUMLP(config),
        "norm": fusedops.nn.RMSNorm(WIDTH),
        "llama4": fusedops.nn.Llama4MoE(config, kernel_config_fwd=fusedops.KernelConfig(band=2)),
    }
    x = torch.randn(4, WIDTH)
    with fusedops.fp8.fp8_autocast():
        layers["linear"](x)
    results = {name: layer(x) for name, layer in layers.items()}
    return {
        **models,
        "scales": fusedops.fp8.state_dict(models["fp8"]),
        "layers": layers,
        "layer states": {name: layer.state_dict() for name, layer in layers.items()},
        "x": x,
        "results": torch.utils._pytree.tree_map(torch.Tensor.detach, results),
    }
