"""Which statements are rewritten. Whether they are or not, a forward must give what it gave."""

import importlib.util

import pytest
import torch
from torch import nn

from .models import assert_same, block_step, twins

FILE = """
from __future__ import annotations
import contextlib
import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

SCALE = 2

class Base(nn.Module):
    def forward(self, x):
        return x.sin()

class Toy(Base):
    def __init__(self):
        super().__init__()
        self.norm, self.k_norm, self.__hidden = (LlamaRMSNorm(8) for _ in range(3))
        self.q, self.k, self.v = (nn.Linear(8, 8) for _ in range(3))
        self.__scale = 3

    def forward(self, x, shift=1.5, *, flag=True):
        cos, sin = x.detach()[:, 0].cos(), x.detach()[:, 0].sin()
        {}
"""

ROTATE = "q, k = apply_rotary_pos_emb(q, k, cos, sin); return q * k"
HEADS = "q = self.norm(x); k = self.k_norm(x * x)"

# name: (the statements, the site that they hold)
FORWARDS = {
    "add": ("x = x + x.cos() * shift; r = x; x = self.norm(x); return r * x", "add_norm"),
    "add to itself": ("x = x + x; y = self.norm(x); return x * y", "add_norm"),
    "add, both names kept": ("x = x + x * x; r = x; y = self.norm(x); return r * y + x", "add_norm"),
    "add that broadcasts": ("x = x + x[0]; r = x; x = self.norm(x); return r * x", "add_norm"),
    "add of a number": ("x = 1 + x; r = x; x = self.norm(x); return r * x", "add_norm"),
    "add, norm unused": ("x = x + x.cos(); r = x; x = self.norm(x); return r * 2", "add_norm"),
    "sum returned": ("x = x + x.cos(); r = x; x = self.norm(x); return r", None),
    "residual's source written to": ("x = x * 1; r = x; y = self.norm(x); x += shift; return r + x", None),
    "residual": ("r = x; x = self.norm(x); return r + SCALE * x", "residual_norm"),
    "residual unused": ("r = x; x = self.norm(x); return x", "residual_norm"),
    "residual added in place": ("r = x; x = self.norm(x); x += r; return x", "residual_norm"),
    "within a branch": ("if flag: r = x; x = self.norm(x); return r + x", "residual_norm"),
    "super": ("r = x; x = self.norm(x); return r + super().forward(x)", "residual_norm"),
    "mangled attribute": ("r = x; x = self.norm(x); return r + self.__scale * x", "residual_norm"),
    "mangled norm": ("r = x; x = self.__hidden(x); return r + x", None),
    "mangled variable": ("__r = x; x = self.norm(x); return __r + x", None),
    "subtraction": ("x = x - x.cos(); y = self.norm(x); return x * y", None),
    "add in place": ("x = x * 1; x += x.detach(); y = self.norm(x); return x * y", None),
    "another variable normed": ("z = x.cos(); x = x + z; r = x; x = self.norm(z); return r + x", None),
    "residual overwritten": ("r = x; r = self.norm(x); return r + x", None),
    "residual written to": ("r = x; x = self.norm(x); r = r * 1; r += x; return r", None),
    "residual's method": ("r = x; x = self.norm(x); return r.mul(x)", None),
    "residual returned": ("r = x; x = self.norm(x); return r", None),
    "residual captured": ("r = x; x = self.norm(x); return (lambda: r + x)()", None),
    "across a branch": ("r = x\nif flag: x = self.norm(x)\nreturn r + x", None),
    "try": ("try: r = x; x = self.norm(x)\nfinally: x = r + x\nreturn x", None),
    "with": ("with contextlib.nullcontext(): r = x; x = self.norm(x)\nreturn r + x", None),
    "walrus": ("x = x + (z := x.cos()); y = self.norm(x); return x * y + z", None),
    "locals": ("r = x; x = self.norm(x); return r + x * len(locals())", None),
    "self rebound": ("r = x; x = self.norm(x); self = None; return r + x", None),
    "heads": (f"{HEADS}; {ROTATE}", "norm_rope"),
    "heads third": (
        f"{HEADS}; q = q.transpose(1, 2); k = k.transpose(1, 2); " + ROTATE.replace("sin)", "sin, unsqueeze_dim=2)"),
        "norm_rope",
    ),
    "heads read early": (f"{HEADS}; z = q; {ROTATE} + z", None),
    "heads scaled": (f"{HEADS}; q = q * 2; {ROTATE}", None),
    "channels transposed": (f"{HEADS}; q = q.transpose(2, 3); {ROTATE}", None),
    "heads as tables": (f"{HEADS}; " + ROTATE.replace("cos,", "q[:, 0],"), None),
    "a call before the rotation": (f"{HEADS}; z = x.cos(); {ROTATE} + z", None),
    "one norm": (f"q = self.norm(x); k = x; {ROTATE}", None),
    "projections": ("q = self.q(x) * 2; k = self.k(x); x = self.v(x); return q * k + x", "qkv"),
    "one projection unused": ("q, k, v = self.q(x), self.k(x), self.v(x); return k * v", "qkv"),
    "one projection twice": ("q = self.q(x); k = self.k(x); v = self.k(x); q += v; return q * k", "qkv"),
    "input rebound": ("q = self.q(x); x = self.k(x); v = self.v(x); return q * v", None),
    "input written to": (
        "x = x * 1; q = self.q(x); z = x.detach().data.mul_(1); k = self.k(x); v = self.v(x); return k * v",
        None,
    ),
    "a projection on a condition": ("q = self.q(x); k = self.k(x); v = k if flag else self.v(x); return q * v", None),
}


def load(path, statements):
    path.write_text(FILE.format(statements.replace("\n", "\n        ")))
    spec = importlib.util.spec_from_file_location("toy", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    toy = module.Toy()
    for parameter in toy.parameters():
        nn.init.normal_(parameter)
    return module, toy


def assert_as_stock(toy, stock):
    x = torch.randn(2, 3, 8, 8)
    assert_same(block_step(toy, x), block_step(stock, x))


@pytest.mark.parametrize("name", FORWARDS)
def test_statements(name, tmp_path):
    statements, site = FORWARDS[name]
    stock, toy, report = twins(load(tmp_path / "toy.py", statements)[1], mlp=False)
    assert report.joins.sites == ({site: 1} if site else {})
    assert not report.left
    assert_as_stock(toy, stock)
    assert report.joins.joined == report.joins.sites


@pytest.mark.parametrize(
    "edit", [lambda text: text.replace("r + SCALE", "r - SCALE"), lambda text: "(", lambda text: ""]
)
def test_a_source_that_is_not_what_runs_is_left(edit, tmp_path):
    path = tmp_path / "toy.py"
    _, toy = load(path, FORWARDS["residual"][0])
    path.write_text(edit(path.read_text()))
    stock, toy, report = twins(toy, strict=True)
    assert not report.joins.sites
    assert_as_stock(toy, stock)


def test_a_global_replaced_after_patching(tmp_path):
    module, toy = load(tmp_path / "toy.py", FORWARDS["residual"][0])
    stock, toy, report = twins(toy, strict=True)
    module.SCALE = 5
    assert_as_stock(toy, stock)
    assert not report.joins.joined


def test_an_input_of_another_width_gets_torchs_error(tmp_path):
    _, toy, _ = twins(load(tmp_path / "toy.py", FORWARDS["projections"][0])[1])
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        toy(torch.ones(2, 3, 7))
