"""grouped_linear, the gated MLPs and the plain linear as the tests see them."""

import torch
import torch.nn.functional as F

import fusedops
from fusedops.autograd.dense import linear
from tests.support import references
from tests.support.accuracy import run
from tests.support.ops import Op, randn


def weights(shape, dtype=torch.float32, device="cpu"):
    """Scaled so that a product keeps its input's size, and the activation is not saturated."""
    return (torch.randn(shape) / max(shape[-1], 1) ** 0.5).to(device, dtype).requires_grad_()


def _magnitudes(reference, *names):
    """The terms of a map that is linear in each input: the same map, of magnitudes."""

    def terms(grads, *inputs, **options):
        inputs = [t.abs().requires_grad_() if t is not None and t.is_floating_point() else t for t in inputs]
        with torch.enable_grad():
            return run(reference, dict(zip(names, inputs, strict=False)), [grads[0].abs()])

    return terms


_linear_terms = _magnitudes(F.linear, "x", "weight", "bias")


def _packed_terms(grads, x, gate_up_weight, down_weight, *, activation="silu"):
    """These are sums of sums: the first products' terms reach the last ones through the activation's derivatives."""
    (dy,) = grads
    with torch.enable_grad():
        pre = F.linear(x, gate_up_weight).detach().requires_grad_()
        hidden = references.packed_gated_activation(pre, activation)
        (slopes,) = torch.autograd.grad(hidden.sum(), pre, create_graph=True)
        curves = [torch.autograd.grad(half.sum(), pre, retain_graph=True)[0] for half in slopes.chunk(2, dim=-1)]
    pre_terms = F.linear(x.abs(), gate_up_weight.abs())

    def through(derivatives):
        return sum((derivatives.abs() * pre_terms).chunk(2, dim=-1))

    dpre = (dy.abs() @ down_weight.abs()).tile(2) * slopes.abs()
    dpre += torch.cat([(dy @ down_weight).abs() * through(curve) for curve in curves], dim=-1)
    down, up = _linear_terms(grads, through(slopes), down_weight), _linear_terms([dpre], x, gate_up_weight)
    return {"out0": down["out0"], "ddown_weight": down["dweight"], "dx": up["dx"], "dgate_up_weight": up["dweight"]}


def _mlp_terms(grads, x, gate_weight, up_weight, down_weight, **options):
    terms = _packed_terms(grads, x, torch.cat((gate_weight, up_weight)), down_weight, **options)
    terms["dgate_weight"], terms["dup_weight"] = terms.pop("dgate_up_weight").chunk(2)
    return terms


def _sample_linear(rows, width, dtype=torch.float32, device="cpu"):
    weight, bias = weights((width + 8, width), dtype, device), randn((width + 8,), dtype, device)
    return {"x": randn((rows, width), dtype, device), "weight": weight, "bias": bias}


def _sample_grouped(rows, width, dtype=torch.float32, device="cpu"):
    """Four groups of random sizes, the second one empty, and perhaps some rows after them."""
    ends = torch.randint(rows // 4, rows + 1, (3,)).sort().values[[0, 0, 1, 2]]
    return {
        "x": randn((rows, width), dtype, device),
        "weight": weights((4, width + 8, width), dtype, device),
        "offsets": ends.to(device, torch.int32),
        "bias": randn((4, width + 8), dtype, device),
    }


def _mlp_sampler(**multiples):
    def sample(rows, width, dtype=torch.float32, device="cpu"):
        inner = width + 8
        shapes = {name: (count * inner, width) for name, count in multiples.items()} | {"down_weight": (width, inner)}
        given = {name: weights(shape, dtype, device) for name, shape in shapes.items()}
        return {"x": randn((rows, width), dtype, device), **given}

    return sample


LINEAR = Op("linear", linear, F.linear, _linear_terms, _sample_linear, ("weight", "bias"))
GROUPED_LINEAR = Op(
    "grouped_linear",
    fusedops.grouped_linear,
    references.grouped_linear,
    _magnitudes(references.grouped_linear, "x", "weight", "offsets", "bias"),
    _sample_grouped,
    ("weight", "bias"),
)
GATED_MLP = Op(
    "gated_mlp",
    fusedops.gated_mlp,
    references.gated_mlp,
    _mlp_terms,
    _mlp_sampler(gate_weight=1, up_weight=1),
    ("gate_weight", "up_weight", "down_weight"),
)
PACKED_MLP = Op(
    "packed_gated_mlp",
    fusedops.packed_gated_mlp,
    references.packed_gated_mlp,
    _packed_terms,
    _mlp_sampler(gate_up_weight=2),
    ("gate_up_weight", "down_weight"),
)
MLPS = (GATED_MLP, PACKED_MLP)


def force_epilogue(monkeypatch, epilogue):
    """Either path of the gated MLPs, on any device and at any size."""
    monkeypatch.setattr(fusedops.ops.gated_mlp, "uses_epilogue", lambda *arguments: epilogue)


def drawn_size(draw):
    """Around the edges of the tiles. Only multiples of 8 reach the Hopper kernel."""
    sizes = (16, 24, 64, 72, 128, 136, 256, 264) + ((520, 1024, 1160) if draw.device == "cuda" else ())
    return draw.choice(sizes if draw.fast or draw.chance(0.4) else (17, 31, 41, 123, 257))


def drawn_weight(draw, shape):
    """In either layout, and sometimes frozen."""
    transposed = draw.chance(0.5)
    weight = draw.tensor((*shape[:-2], shape[-1], shape[-2]) if transposed else shape, trainable=False)
    weight[tuple(slice(None if stride else 1) for stride in weight.stride())].mul_(shape[-1] ** -0.5)
    return (weight.mT if transposed else weight).requires_grad_(draw.chance(0.85))
