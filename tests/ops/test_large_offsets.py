"""Offsets past 2^31 elements."""

import itertools
import math

import numpy as np
import pytest
import torch

import fusedops
from fusedops.arrays.torch import DIRECT
from fusedops.ops.four_bit import decoded, encoded
from tests.support import divergence, head, loss_references
from tests.support.accuracy import assert_accurate, assert_results_accurate, run
from tests.support.attention import ATTENTION
from tests.support.losses import CROSS_ENTROPY
from tests.support.ops import (
    ADD_RMS_NORM,
    NORM_ROPE,
    NORMS,
    OPS,
    PACKED,
    ROPE,
    SWIGLU,
    both_cuda_kernels,
    check,
    each_dtype,
    each_of,
)

ROWS, WIDTH = 524289, 4096  # The last row starts at element 2^31.
ENDS = [0, 1, -2, -1]


def gpu_randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def ends_of(tensor, dim=0):
    ends = [index % tensor.shape[dim] for index in ENDS]
    return torch.stack([tensor.detach().select(dim, index) for index in ends], dim).requires_grad_(tensor.requires_grad)


@pytest.mark.cuda
@pytest.mark.usefixtures("whole_gpu")
def test_rms_norm_of_ones():
    x = torch.ones(ROWS, WIDTH, dtype=torch.bfloat16, device="cuda")
    assert (fusedops.rms_norm(x, x[0])[-1] == 1).all()


@pytest.mark.cuda
@pytest.mark.usefixtures("whole_gpu")
@both_cuda_kernels
@each_of([SWIGLU, PACKED, *NORMS])
def test_row_ops(kernel_device, op):
    x = gpu_randn(ROWS, WIDTH).requires_grad_()
    sample = op.sample(1, WIDTH, torch.bfloat16, kernel_device)
    inputs = {name: tensor if name in op.parameters else x for name, tensor in sample.items()}
    # Zero but for the rows compared, so that those rows alone make the parameters' gradients.
    dy = x.new_zeros(ROWS, WIDTH // 2 if op is PACKED else WIDTH)
    dy[:2].normal_()
    dy[-2:].normal_()
    grads = [dy, dy] if op is ADD_RMS_NORM else [dy]

    def cut(tensors):
        return {name: ends_of(t) if t.ndim == 2 else t for name, t in tensors.items()}

    assert_results_accurate(op, cut(run(op.fused, inputs, grads)), cut(inputs), [ends_of(grad) for grad in grads])


@pytest.mark.cuda
@pytest.mark.usefixtures("whole_gpu")
@both_cuda_kernels
@pytest.mark.parametrize("heads", [(32, 1), (1, 32)], ids=["large_q", "large_k"])
def test_rope(kernel_device, heads):
    q, k = (gpu_randn(1, ROWS, count, 128).transpose(1, 2).requires_grad_() for count in heads)
    inputs = {"q": q, "k": k, "cos": gpu_randn(ROWS, 128), "sin": gpu_randn(ROWS, 128)}
    grads = [torch.randn_like(q), torch.randn_like(k)]

    def cut(tensors):
        return {name: ends_of(tensor, dim=-2) for name, tensor in tensors.items()}

    ours = cut(run(fusedops.rope, inputs, grads))
    assert_results_accurate(ROPE, ours, cut(inputs), [ends_of(grad, dim=-2) for grad in grads])


@pytest.mark.cuda
@pytest.mark.usefixtures("whole_gpu")
@both_cuda_kernels
def test_norm_rope(kernel_device):
    q, k = (gpu_randn(1, ROWS, count, 128).transpose(1, 2).requires_grad_() for count in (32, 1))
    inputs = NORM_ROPE.sample(1, 128, torch.bfloat16, kernel_device)
    inputs |= {"q": q, "k": k, "cos": gpu_randn(ROWS, 128), "sin": gpu_randn(ROWS, 128)}
    grads = [torch.zeros_like(q), torch.zeros_like(k)]
    for grad in grads:
        grad[:, :, :2].normal_()
        grad[:, :, -2:].normal_()

    def cut(tensors):
        return {name: ends_of(t, dim=-2) if t.ndim > 1 else t for name, t in tensors.items()}

    ours = cut(run(fusedops.norm_rope, inputs, grads))
    assert_results_accurate(NORM_ROPE, ours, cut(inputs), [ends_of(grad, dim=-2) for grad in grads])


@pytest.mark.cuda
@pytest.mark.usefixtures("whole_gpu")
@both_cuda_kernels
@each_dtype
def test_cross_entropy(kernel_device, dtype):
    tokens, classes = 16800, 128256  # Row 16743 crosses element 2^31.
    logits = torch.empty(tokens, classes, dtype=dtype, device=kernel_device).normal_(0, 3).requires_grad_()
    labels, dlosses = torch.randint(classes, (tokens,), device=kernel_device), torch.randn(tokens, device=kernel_device)
    labels[::7] = -100
    ours = run(fusedops.cross_entropy, {"logits": logits, "labels": labels}, [dlosses], reduction="none")
    for rows in (slice(start, start + 420) for start in range(0, tokens, 420)):
        part, inputs = {name: t[rows] for name, t in ours.items()}, {"logits": logits[rows], "labels": labels[rows]}
        assert_results_accurate(CROSS_ENTROPY, part, inputs, [dlosses[rows]], reduction="none")


@pytest.mark.cuda
@pytest.mark.usefixtures("whole_gpu")
@both_cuda_kernels
def test_four_bits_and_dropout(kernel_device):
    x = gpu_randn(ROWS, WIDTH)
    y, expected = decoded(DIRECT, encoded(DIRECT, x)), decoded(DIRECT, encoded(DIRECT, ends_of(x)))
    assert torch.equal(ends_of(y), expected)
    DIRECT.kernels.dropout(x, torch.tensor([1], device=kernel_device), y, 0.0, True)
    assert torch.equal(ends_of(y), expected + ends_of(x))


def _eager_head(hidden, weight, labels, bias, dlosses, slices):
    """Only the softmax is taken in slices: the products' long sums round as they would in one call."""
    logits, losses = head.logits_of(hidden, weight, bias), []
    for rows in slices:
        inputs = {"logits": logits[rows].detach().requires_grad_(), "labels": labels[rows]}
        results = run(loss_references.cross_entropy, inputs, [dlosses[rows]], reduction="none")
        losses.append(results["out0"])
        logits[rows] = results["dlogits"]
    return {"out0": torch.cat(losses), "dhidden": logits @ weight, "dweight": logits.T @ hidden, "dbias": logits.sum(0)}


def _exact_head(hidden, weight, labels, bias, dlosses, slices):
    """The float64 results, and their terms."""
    exact, terms = [], []
    for rows in slices:
        part = {"hidden": hidden[rows], "weight": weight, "labels": labels[rows], "bias": bias}
        part, grads = head.placed(part, torch.float64, hidden.device), [dlosses[rows].double()]
        exact.append(run(head.LOSS.reference, part, grads, reduction="none"))
        with torch.no_grad():
            terms.append(head.LOSS.terms(grads, *part.values(), reduction="none"))
    joins = {"out0": torch.cat, "dhidden": torch.cat, "dweight": sum, "dbias": sum}
    return [{name: join([part[name] for part in parts]) for name, join in joins.items()} for parts in (exact, terms)]


@pytest.mark.cuda
@pytest.mark.usefixtures("whole_gpu")
@each_dtype
def test_linear_cross_entropy(dtype):
    tokens, classes, share = 16800, 128256, 0.25  # The logits of row 16743 cross 2^31.
    inputs = head.sample(tokens, 64, classes, dtype, "cuda", ignored=0)
    inputs["labels"][::840] = -100
    counted = tokens - 20
    dlosses, slices = torch.full((tokens,), share, device="cuda"), [slice(i, i + 840) for i in range(0, tokens, 840)]
    arguments = *(tensor.detach() for tensor in inputs.values()), dlosses, slices
    by_token = _eager_head(*arguments), *_exact_head(*arguments)
    averaged = [{**results, "out0": results["out0"].sum() / counted} for results in by_token]
    cases = [("none", dlosses, by_token), ("mean", dlosses.new_tensor(share * counted), averaged)]

    for portable, chunk_tokens, case in itertools.product((False, True), (None, tokens), cases):
        reduction, grad, references = case
        with fusedops.portable_kernels(portable):
            ours = run(head.LOSS.fused, inputs, [grad], reduction=reduction, chunk_tokens=chunk_tokens)
        for name, result in ours.items():
            label = f"{name} of {reduction=}, {chunk_tokens=}, {portable=}"
            assert_accurate(result, *(results[name] for results in references), name=label)


@pytest.mark.cuda
@pytest.mark.usefixtures("whole_gpu")
@both_cuda_kernels
def test_linear_divergence(kernel_device):
    tokens = 16800  # In one chunk, the logits of row 16743 cross 2^31.
    inputs = divergence.sample(tokens, 64, 128256, torch.bfloat16, kernel_device, masked=0)
    # Zero but for the rows compared, so that those rows alone make the parameters' gradients.
    dlosses = torch.zeros(tokens, device=kernel_device)
    dlosses[ENDS] = torch.randn(4, device=kernel_device)

    def cut(tensors):
        return {name: ends_of(t) if len(t) == tokens else t for name, t in tensors.items()}

    ours = cut(run(divergence.fused, inputs, [dlosses], reduction="none", chunk_tokens=tokens))
    assert_results_accurate(divergence.DIVERGENCE, ours, cut(inputs), [ends_of(dlosses)], reduction="none")


@pytest.mark.cuda
@pytest.mark.usefixtures("whole_gpu")
def test_the_directions_of_a_frozen_head():
    labels, dlog_probs = torch.randint(64, (ROWS,), device="cuda"), torch.randn(ROWS, device="cuda")
    inputs = {"hidden": gpu_randn(ROWS, WIDTH).requires_grad_(), "weight": gpu_randn(64, WIDTH) / 64, "labels": labels}
    ours = {name: ends_of(each) for name, each in run(head.LOG_PROBS.fused, inputs, [dlog_probs]).items()}
    inputs |= {name: ends_of(inputs[name]) for name in ("hidden", "labels")}
    assert_results_accurate(head.LOG_PROBS, ours, inputs, [ends_of(dlog_probs)])


@each_of([*OPS, CROSS_ENTROPY, divergence.DIVERGENCE])
def test_a_stride_past_2_to_the_31_on_the_cpu(op, tmp_path):
    stride = 2**31 + 64
    inputs = op.sample(2, 64, torch.bfloat16)
    name, first = next(iter(inputs.items()))
    # A sparse file: only the two pages that are touched take memory or disk.
    path = tmp_path / "sparse"
    mapped = np.memmap(path, np.int16, "w+", shape=stride + math.prod(first.shape))
    path.unlink()
    strides = (stride, *first.stride()[1:])
    spread = torch.from_numpy(mapped).view(torch.bfloat16).as_strided(first.shape, strides).copy_(first.detach())
    check(op, {**inputs, name: spread.requires_grad_()})


@pytest.mark.cuda
@pytest.mark.usefixtures("whole_gpu")
@both_cuda_kernels
def test_attention(kernel_device):
    """The last two tokens are a document, and the others attend in windows."""
    x = gpu_randn(1, ROWS, WIDTH // 128, 128).requires_grad_()
    # At the usual scale, a query that is its own key would see next to nothing of the other.
    inputs, options = dict.fromkeys("qkv", x), {"causal": True, "window": 2, "scale": 1 / 128}
    boundaries = torch.tensor([0, ROWS - 2, ROWS], device=kernel_device)
    results = run(ATTENTION.fused, inputs, [x.detach()], cu_seqlens=boundaries, **options)
    last = x.detach()[:, -2:].requires_grad_()
    results = {name: each[:, -2:] for name, each in results.items()}
    assert_results_accurate(ATTENTION, results, dict.fromkeys("qkv", last), [last.detach()], **options)
