"""norm_rope: RMSNorm over each head of q and k, then RoPE."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from transformers.models.gemma3 import modeling_gemma3
from transformers.models.qwen3 import modeling_qwen3

import fusedops
from fusedops import _C
from tests.support import references
from tests.support.accuracy import assert_same_bits, assert_same_results, assert_values, run
from tests.support.draws import Draw
from tests.support.memory import recorded_allocations
from tests.support.ops import NORM_ROPE, check, each_dtype, each_half_dtype, each_size, randn, random_grads
from tests.support.refusals import assert_refused

GEMMA = {"offset": 1.0, "weight_in_fp32": True}
WEIGHTS = NORM_ROPE.parameters


def model_inputs(shape, dtype, device, *, table_batch=1):
    batch, seq, q_heads, k_heads, head_dim = shape
    q, k = (randn((batch, seq, heads, head_dim), dtype, device).transpose(1, 2) for heads in (q_heads, k_heads))
    positions = torch.arange(seq, device=device) + 5 * torch.arange(table_batch, device=device)[:, None]
    cos, sin = references.rope_tables(positions, head_dim, dtype)
    return {"q": q, "k": k, **{name: randn(head_dim, dtype, device) for name in WEIGHTS}, "cos": cos, "sin": sin}


def two_ops(q, k, q_weight, k_weight, cos, sin, *, offset=0.0, weight_in_fp32=False, **options):
    norm = {"offset": offset, "weight_in_fp32": weight_in_fp32}
    normed = fusedops.rms_norm(q, q_weight, **norm), fusedops.rms_norm(k, k_weight, **norm)
    return fusedops.rope(*normed, cos, sin, **options)


@each_dtype
@pytest.mark.parametrize("table_batch", [1, 2], ids=["one_table", "table_a_row"])
@pytest.mark.parametrize(
    ("modeling", "norm_name", "shape", "options"),
    [
        (modeling_qwen3, "Qwen3RMSNorm", (2, 33, 16, 8, 128), {}),
        (modeling_gemma3, "Gemma3RMSNorm", (2, 33, 4, 1, 256), GEMMA),
    ],
    ids=["qwen3", "gemma3"],
)
def test_against_the_models_own_code(kernel_device, dtype, table_batch, modeling, norm_name, shape, options):
    norm = getattr(modeling, norm_name)(shape[-1])

    def reference(q, k, q_weight, k_weight, cos, sin, **options):
        if q.dtype == torch.float64:  # The modules would narrow it.
            return references.norm_rope(q, k, q_weight, k_weight, cos, sin, **options)
        normed = (torch.func.functional_call(norm, {"weight": w}, x) for x, w in ((q, q_weight), (k, k_weight)))
        return modeling.apply_rotary_pos_emb(*normed, cos, sin)

    inputs = model_inputs(shape, dtype, kernel_device, table_batch=table_batch)
    check(dataclasses.replace(NORM_ROPE, reference=reference), inputs, **options)


@each_half_dtype
@pytest.mark.parametrize("in_fp32", [(), WEIGHTS, ("cos", "sin"), (*WEIGHTS, "cos", "sin")], ids="_".join)
@pytest.mark.parametrize("options", [{}, GEMMA, {"offset": 1.0, "compute_in_fp32": True}], ids=str)
def test_rounds_where_the_two_ops_round(kernel_device, dtype, in_fp32, options):
    """With small whole numbers the order of the sum of squares cannot matter, so any other bits are a rounding's."""
    inputs = NORM_ROPE.sample(9, 128, dtype, kernel_device)
    for name in "qk":
        inputs[name].detach().mul_(4).round_()
    inputs |= {name: NORM_ROPE.sample(9, 128, device=kernel_device)[name] for name in in_fp32}
    grads = random_grads(NORM_ROPE, inputs, **options)
    ours, expected = check(NORM_ROPE, inputs, grads, **options).ours, run(two_ops, inputs, grads, **options)
    for name in ("out0", "out1"):
        if ours[name].dtype == dtype and "compute_in_fp32" not in options:
            assert_same_bits(ours[name], expected[name], name=name)
        else:  # A GPU may fuse either product into the fp32 sum.
            assert (ours[name].to(dtype) != expected[name].to(dtype)).float().mean() < 0.01
    for name in ("dq", "dk"):  # The other sum's order does matter, but seldom after rounding.
        assert (ours[name] != expected[name]).float().mean() < 0.01


@pytest.mark.parametrize("seed", range(900, 972))
def test_any_shape_and_layout(kernel_device, seed):
    draw = Draw(seed, kernel_device)
    if draw.fast:
        head_dim = draw.choice((16, 24, 32, 64, 72, 80, 96, 128, 128, 192, 256, 512))
        rotary = 16 * (draw.randint(1, head_dim // 16) if draw.chance(0.4) else head_dim // 16)
    else:
        head_dim = draw.choice((9, 24, 41, 64, 92, 128, 576, 1030))
        rotary = 2 * draw.randint(1, head_dim // 2) if draw.chance(0.4) else head_dim + head_dim % 2
    batch, heads = draw.randint(1, 3), [draw.choice((1, 2, 3, 5, 8, 14, 32, 33)) for _ in "qk"]
    seq = max(draw.count(batch * max(heads) * head_dim), math.ceil(256 / (batch * min(heads) * head_dim)))
    unsqueeze_dim = draw.choice((1, 2))

    q, k = (draw.tensor((batch, n, seq, head_dim) if unsqueeze_dim == 1 else (batch, seq, n, head_dim)) for n in heads)
    weight_dtype, weighted = draw.other_dtype(), draw.chance(0.85)
    weights = {name: draw.tensor((head_dim,), weight_dtype) if weighted else None for name in WEIGHTS}
    table_shape, table_dtype = (*draw.choice(((), (1,), (batch,))), seq, rotary), draw.other_dtype()
    cos, sin = (draw.tensor(table_shape, table_dtype, trainable=False) for _ in range(2))
    options = {name: draw.chance(0.3) for name in ("weight_in_fp32", "interleaved", "compute_in_fp32")}
    options |= {"eps": draw.choice((1e-6, 0.1)), "offset": draw.choice((0.0, 1.0)), "unsqueeze_dim": unsqueeze_dim}
    draw.check(NORM_ROPE, {"q": q, "k": k, **weights, "cos": cos, "sin": sin}, **options)


def test_long_sequences_and_many_turns_for_each_block(kernel_device):
    shape = (2, 2051, 16, 8, 128) if kernel_device == "cuda" else (2, 2051, 3, 1, 16)
    check(NORM_ROPE, model_inputs(shape, torch.bfloat16, kernel_device, table_batch=2))


@pytest.mark.parametrize("transposed", [False, True], ids=["heads_outside", "positions_outside"])
def test_results_keep_the_inputs_layout_whatever_the_gradients(device, transposed):
    inputs = model_inputs((2, 37, 4, 2, 64), torch.bfloat16, device)
    if not transposed:
        inputs |= {name: inputs[name].contiguous() for name in "qk"}
    grads = [grad.contiguous() for grad in random_grads(NORM_ROPE, inputs)]
    ours = check(NORM_ROPE, inputs, grads).ours
    for name, result in (("q", "out0"), ("k", "out1")):
        assert ours[result].stride() == ours[f"d{name}"].stride() == inputs[name].stride()
    other_order = [grad.transpose(1, 2).contiguous().transpose(1, 2) for grad in grads]
    assert_same_results(run(fusedops.norm_rope, inputs, other_order), ours)


def test_backward_keeps_only_the_inputs(device):
    inputs = NORM_ROPE.sample(5, 64, device=device)
    with recorded_allocations() as allocated:
        q, _ = fusedops.norm_rope(*inputs.values())
    assert len(allocated) == 2
    assert [saved.data_ptr() for saved in q.grad_fn.saved_tensors] == [each.data_ptr() for each in inputs.values()]


@each_size
@pytest.mark.parametrize("used", [0, 1], ids=["q", "k"])
def test_only_one_output_reaches_the_loss(kernel_device, size, used):
    inputs = NORM_ROPE.sample(*size, device=kernel_device)
    grads = random_grads(NORM_ROPE, inputs)
    check(NORM_ROPE, inputs, [grad if index == used else None for index, grad in enumerate(grads)])


@pytest.mark.parametrize("heads", [(0, 2), (2, 0)], ids=["q", "k"])
def test_no_heads_on_one_side(kernel_device, heads):
    check(NORM_ROPE, model_inputs((2, 19, *heads, 64), torch.bfloat16, kernel_device))


@pytest.mark.parametrize("repeat", [1, 32])  # Repeating each channel reaches the fast kernels.
def test_a_worked_example_with_no_eps(kernel_device, repeat):
    """Threads that have no head must not add their 0 / 0 to the weight's gradient."""

    def repeated(*values):
        return torch.tensor(values, device=kernel_device).repeat_interleave(repeat)

    x, weight = repeated(3.0, 4.0).view(1, 1, 1, -1).requires_grad_(), repeated(1.0, 1.0).requires_grad_()
    tables = {"cos": repeated(0.0, 0.0)[None], "sin": repeated(1.0, 1.0)[None]}
    inputs = {"q": x, "k": x, "q_weight": weight, "k_weight": weight, **tables}
    ours = run(fusedops.norm_rope, inputs, [repeated(0.0, 1.0).view_as(x)] * 2, eps=0.0)
    for side, result in (("q", "out0"), ("k", "out1")):
        assert_values(ours[result], repeated(-1.131371, 0.848528).tolist())
        assert_values(ours[f"d{side}"], repeated(0.181019, -0.135765).tolist())
        assert_values(ours[f"d{side}_weight"], repeated(0.848528, 0.0).tolist())


@each_size
def test_nan_stays_in_its_head(device, size):
    inputs = NORM_ROPE.sample(*size, device=device)
    inputs["q"].detach()[1, 2, 3, 4] = math.nan
    ours = check(NORM_ROPE, inputs).ours
    assert ours["out0"].isnan().any(-1).nonzero().tolist() == [[1, 2, 3]]
    assert ours["dk_weight"].isfinite().all()


@pytest.mark.parametrize("table", ["cos", "sin"])
def test_a_table_that_requires_grad_is_refused(device, table):
    inputs = NORM_ROPE.sample(4, 8, device=device)
    inputs[table].requires_grad_()
    with pytest.raises(ValueError, match=f"norm_rope: {table}"):
        fusedops.norm_rope(*inputs.values())
    with torch.no_grad():
        fusedops.norm_rope(*inputs.values())


def test_bad_input():
    inputs = NORM_ROPE.sample(5, 8)
    for name, spoiled in (
        ("k_weight", {"k_weight": None}),
        ("q_weight", {"q_weight": None}),
        ("k", {"k": torch.ones(2, 1, 6, 8)}),
        ("cos", dict.fromkeys(("cos", "sin"), torch.ones(3, 5, 8))),
        ("cos", dict.fromkeys(("cos", "sin"), torch.ones(5, 7))),
        ("cos", dict.fromkeys(("cos", "sin"), torch.ones(5, 10))),
        ("at most 4096", NORM_ROPE.sample(1, 4098)),
    ):
        assert_refused(fusedops.norm_rope, list((inputs | spoiled).values()), name, ValueError)
    for name, value in (("eps", -1.0), ("unsqueeze_dim", 3)):
        assert_refused(fusedops.norm_rope, list(inputs.values()), name, ValueError, **{name: value})


def test_the_widest_head(kernel_device):
    check(NORM_ROPE, NORM_ROPE.sample(2, 4096, device=kernel_device))


def test_the_backward_kernel_refuses_gradients_that_it_cannot_fill():
    inputs = [tensor.detach().numpy() for tensor in NORM_ROPE.sample(5, 8).values()]
    q, _, weight, *_ = inputs
    options = 1e-6, 0.0, False, 1, False, False
    for name, gradients in (
        ("dq_out", (None, None, np.empty_like(q), None, None, None, None)),
        ("partials", (q, None, None, None, np.empty_like(weight), None, None)),
    ):
        assert_refused(_C.norm_rope_backward, [*inputs, *gradients, *options], name, ValueError)
