"""rope: rotary position embedding of q and k."""

import dataclasses
import math

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama

import fusedops
from tests.support import references
from tests.support.accuracy import (
    assert_allclose,
    assert_results_accurate,
    assert_same_bits,
    assert_same_results,
    assert_values,
    run,
)
from tests.support.draws import Draw
from tests.support.ops import ROPE, check, each_dtype, each_half_dtype, each_size, randn, random_grads

LLAMA_ROPE = dataclasses.replace(ROPE, reference=modeling_llama.apply_rotary_pos_emb)
TOLERANCES = {torch.float32: (1e-5, 1e-5), torch.bfloat16: (1e-1, 1e-5)}
each_published_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=["fp32", "bf16"])


def llama_inputs(shape, dtype, device, *, table_batch=1, transposed=True):
    batch, seq, q_heads, k_heads, head_dim = shape
    q, k = (torch.randn(batch, seq, n, head_dim, device=device).to(dtype).transpose(1, 2) for n in (q_heads, k_heads))
    if not transposed:
        q, k = q.contiguous(), k.contiguous()
    config = LlamaConfig()
    config.head_dim = head_dim  # Afterwards, since some versions refuse an odd one.
    positions = torch.arange(seq, device=device) + 5 * torch.arange(table_batch, device=device)[:, None]
    cos, sin = modeling_llama.LlamaRotaryEmbedding(config).to(device)(k, positions)
    return {"q": q.requires_grad_(), "k": k.requires_grad_(), "cos": cos, "sin": sin}


@each_published_dtype
@pytest.mark.parametrize("batched_tables", [False, True], ids=["one_table", "table_a_row"])
@pytest.mark.parametrize(
    "shape",
    [(batch, 128, 32, k_heads, 64) for batch in (1, 2) for k_heads in (32, 8)]
    + [(3, 423, 73, 213, 92), (3, 423, 73, 155, 92)],
    ids=str,
)
def test_reference_cases(device, dtype, batched_tables, shape):
    inputs = llama_inputs(shape, dtype, device, table_batch=shape[0] if batched_tables else 1)
    grads = [torch.randn(inputs[name].shape, device=device).to(dtype) for name in "qk"]
    ours = run(fusedops.rope, inputs, grads)
    # Heads are independent. One at a time stays in the CPU's cache, which makes the references several times faster.
    step = 1 if device == "cpu" else 64
    for first in range(0, max(shape[2:4]), step):
        part = {name: t[:, first : first + step] for name, t in ours.items()}
        part_inputs = {**inputs, **{name: inputs[name][:, first : first + step] for name in "qk"}}
        part_grads = [grad[:, first : first + step] for grad in grads]
        eager, _ = assert_results_accurate(LLAMA_ROPE, part, part_inputs, part_grads)
        assert_allclose(part, eager, *TOLERANCES[dtype])


@each_published_dtype
@pytest.mark.parametrize("shape", [(1, 2, 2, 2, 8), (1, 2, 1, 2, 8), (9, 7, 41, 41, 41)], ids=str)
def test_contiguous_reference_cases(device, dtype, shape):
    inputs = llama_inputs(shape, dtype, device, transposed=False)
    grads = random_grads(ROPE, inputs)
    ours, eager, _ = check(ROPE, inputs, grads)
    assert_allclose(ours, eager, *TOLERANCES[dtype])
    assert_same_results(run(fusedops.autograd.RoPEFunction.apply, inputs, grads), ours)


def test_odd_width_pairs_i_with_i_plus_20_and_passes_the_last_channel(device):
    q, k, cos, sin = llama_inputs((2, 7, 3, 3, 41), torch.float32, device).values()
    assert cos.shape[-1] == 42
    out = fusedops.rope(q, k, cos, sin)[0]
    first, second = q[..., :20], q[..., 20:40]
    torch.testing.assert_close(out[..., :20], first * cos[..., :20] - second * sin[..., :20])
    torch.testing.assert_close(out[..., 20:40], second * cos[..., :20] + first * sin[..., :20])
    assert_same_bits(out[..., 40], q[..., 40])


@each_half_dtype
@pytest.mark.parametrize("table_batch", [1, 2])
@pytest.mark.parametrize("shape", [(2, 130, 7, 2, 128), (2, 33, 3, 5, 92)], ids=str)
def test_same_bits_as_llama(kernel_device, dtype, table_batch, shape):
    inputs = llama_inputs(shape, dtype, kernel_device, table_batch=table_batch)
    grads = random_grads(ROPE, inputs)
    assert_same_results(run(fusedops.rope, inputs, grads), run(modeling_llama.apply_rotary_pos_emb, inputs, grads))


@each_half_dtype
def test_interleaved_is_cohere_s_convention(kernel_device, dtype):
    inputs = ROPE.sample(33, 64, dtype, kernel_device)
    grads = random_grads(ROPE, inputs)
    ours = run(fusedops.rope, inputs, grads, interleaved=True, compute_in_fp32=True)
    assert_same_results(ours, run(modeling_cohere.apply_rotary_pos_emb, inputs, grads))


@pytest.mark.parametrize("seed", range(300, 372))
def test_any_shape_and_layout(kernel_device, seed):
    draw = Draw(seed, kernel_device)
    if draw.fast:
        head_dim = draw.choice((16, 32, 64, 72, 80, 96, 128, 192, 256, 576))
        rotary = 16 * (draw.randint(1, head_dim // 16) if draw.chance(0.4) else head_dim // 16)
    else:
        head_dim = draw.choice((2, 3, 8, 24, 41, 64, 92, 128))
        rotary = 2 * draw.randint(1, head_dim // 2) if draw.chance(0.4) else head_dim + head_dim % 2
    batch, heads = draw.randint(1, 3), [draw.choice((1, 2, 3, 5, 8, 14, 32, 33)) for _ in "qk"]
    seq = draw.count(batch * max(heads) * head_dim)
    seq = max(seq, math.ceil(64 / (batch * min(heads) * head_dim)))
    unsqueeze_dim = draw.choice((1, 2))

    q, k = (draw.tensor((batch, n, seq, head_dim) if unsqueeze_dim == 1 else (batch, seq, n, head_dim)) for n in heads)
    table_shape, table_dtype = (*draw.choice(((), (1,), (batch,))), seq, rotary), draw.other_dtype()
    cos, sin = (draw.tensor(table_shape, table_dtype, trainable=False) for _ in range(2))
    options = {"unsqueeze_dim": unsqueeze_dim, "interleaved": draw.chance(0.4), "compute_in_fp32": draw.chance(0.3)}
    draw.check(ROPE, {"q": q, "k": k, "cos": cos, "sin": sin}, **options)


@each_dtype
def test_q_and_k_sliced_from_one_projection(kernel_device, dtype):
    qkv = randn((2, 37, 6 + 2 + 2, 64), dtype, kernel_device).transpose(1, 2)
    cos, sin = references.rope_tables(torch.arange(37, device=kernel_device), 64, dtype)
    check(ROPE, {"q": qkv[:, :6], "k": qkv[:, 6:8], "cos": cos, "sin": sin})


@pytest.mark.parametrize("transposed", [False, True])
def test_outputs_keep_the_layout_of_the_inputs(device, transposed):
    inputs = llama_inputs((2, 5, 4, 2, 16), torch.float32, device, transposed=transposed)
    q, k = fusedops.rope(*inputs.values())
    assert (q.stride(), k.stride()) == (inputs["q"].stride(), inputs["k"].stride())


@each_size
@pytest.mark.parametrize("used", [0, 1], ids=["q", "k"])
def test_only_one_output_reaches_the_loss(device, size, used):
    inputs = ROPE.sample(*size, device=device)
    check(ROPE, inputs, [grad if index == used else None for index, grad in enumerate(random_grads(ROPE, inputs))])


def quarter_turn_tables(seq, width, device):
    return torch.zeros(seq, width, device=device), torch.ones(seq, width, device=device)


# Repeating each channel 32 times turns a worked example into one that reaches the fast kernels.
each_repeat = pytest.mark.parametrize("repeat", [1, 32])


def repeated(values, repeat):
    return torch.tensor(values, dtype=torch.float32).repeat_interleave(repeat, dim=-1)


@each_repeat
def test_broadcast_gradient_from_sum(device, repeat):
    q, k = (randn((2, heads, 5, 2 * repeat), device=device) for heads in (3, 1))
    sum(out.sum() for out in fusedops.rope(q, k, *quarter_turn_tables(5, 2 * repeat, device))).backward()
    for leaf in (q, k):
        assert_values(leaf.grad, repeated([1, -1], repeat).tolist())


@each_repeat
def test_partial_rotary(device, repeat):
    q = repeated([1, 2, 3, 4], repeat).to(device).view(1, 1, 1, -1)
    for out in fusedops.rope(q, q, *quarter_turn_tables(1, 2 * repeat, device)):
        assert_values(out, repeated([-2, 1, 3, 4], repeat).tolist())


@each_repeat
def test_each_row_of_the_batch_has_its_own_positions(device, repeat):
    q = repeated([[1, 2], [1, 2]], repeat).to(device).view(2, 1, 1, -1)
    cos, sin = (repeated(rows, repeat).to(device)[:, None] for rows in ([[1, 1], [0, 0]], [[0, 0], [1, 1]]))
    for out in fusedops.rope(q, q, cos, sin):
        assert_values(out, repeated([[1, 2], [-2, 1]], repeat).tolist())


@each_size
def test_nan_stays_in_its_pair(device, size):
    inputs = ROPE.sample(*size, device=device)
    inputs["q"].detach()[1, 2, 3, 4] = math.nan
    ours = check(ROPE, inputs).ours
    assert ours["out0"].isnan().nonzero().tolist() == [[1, 2, 3, 4], [1, 2, 3, 4 + size[1] // 2]]


@pytest.mark.parametrize("table", ["cos", "sin"])
def test_a_table_that_requires_grad_is_refused(device, table):
    inputs = ROPE.sample(4, 8, device=device)
    inputs[table].requires_grad_()
    with pytest.raises(ValueError, match=table):
        fusedops.rope(*inputs.values())
    with torch.no_grad():
        fusedops.rope(*inputs.values())
