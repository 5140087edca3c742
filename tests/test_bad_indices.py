"""A bad label, expert id, offset or split stops the program: by an exception on the CPU, by an assertion on a GPU."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import fusedops
from fusedops import fp8, nn, ops
from fusedops.fp8.experts import fp8_experts
from tests.support import head
from tests.support.accuracy import assert_same_results
from tests.support.moe_references import MOE, ROUTED

each = pytest.mark.parametrize
each_bad_label = each("bad", [-1, 50, -101, 2**32 + 1, 2**63 - 1, -(2**63)])


def raises(error, message):
    return pytest.raises(error, match=f"^{re.escape(message)}$")


def bad_label(op, token, label, ignore_index=-100):
    return raises(
        IndexError, f"{op}: labels[{token}] is {label} but must be in [0, 50) or be ignore_index, {ignore_index}"
    )


@each_bad_label
@each("reduction", ["mean", "sum", "none"])
def test_cross_entropy(bad, reduction):
    logits, labels = torch.randn(2, 3, 50), torch.tensor([[0, 49, -100], [1, bad, 2]])
    for arrays in ((logits, labels), (logits.numpy(), labels.numpy())):
        with bad_label("cross_entropy", 4, bad):
            fusedops.cross_entropy(*arrays, reduction=reduction)


def test_only_ignore_index_is_ignored():
    logits, labels = torch.randn(3, 50), torch.tensor([-1, 3, -100], dtype=torch.int32)
    assert fusedops.cross_entropy(logits[:2], labels[:2], ignore_index=-1).isfinite()
    with bad_label("cross_entropy", 2, -100, ignore_index=-1):
        fusedops.cross_entropy(logits, labels, ignore_index=-1)


@each_bad_label
@head.each_mode
def test_the_fused_losses(bad, mode):
    inputs = head.sample(9, 16, 50)
    inputs["labels"][8] = bad
    with bad_label("linear_cross_entropy", 8, bad):
        fusedops.linear_cross_entropy(**inputs, **head.mode_options(mode, inputs))
    with bad_label("linear_cross_entropy", 8, bad):
        fusedops.token_log_probs(**inputs)


def test_backward_passes_that_are_called_directly():
    x, weight, one = np.ones((2, 50), np.float32), np.ones((50, 50), np.float32), np.ones((), np.float32)
    forward, bad = ops.cross_entropy.forward(x, np.array([0, 1])), np.array([0, 50])
    with bad_label("cross_entropy", 1, 50):
        ops.cross_entropy.backward(one, x, bad, forward.normalisers, forward.divisor)
    with bad_label("linear_cross_entropy", 1, 50):
        ops.linear_cross_entropy.backward(one, x, weight, bad)
    main_grad = np.zeros((2, 50, 50), np.float32)
    with pytest.raises(ValueError, match=r"offsets\[1\] is 50"):
        ops.grouped_linear.backward(x, x, np.stack([weight, weight]), bad, main_grad=main_grad)
    assert not main_grad.any()


@each("bad", [-1, 5, 2**31, 2**32, -(2**63)])
@each("op", [MOE, ROUTED], ids=lambda op: op.name)
def test_expert_ids(op, bad):
    inputs = op.sample(9, 16, experts=4, k=2)
    inputs["top_k_index"][0, 0], inputs["top_k_index"][7, 1] = 4, bad
    with raises(IndexError, f"moe_experts: top_k_index[7, 1] is {bad} but must be in [0, 4), or be 4 for no expert"):
        op.fused(*inputs.values())


@each(
    ("ends", "group", "start"),
    [([5, 3, 9, 20], 1, 5), ([-1, 3, 9, 20], 0, 0), ([1, 3, 9, 21], 3, 9), ([1, 2**40, 9, 20], 1, 1)],
    ids=str,
)
def test_offsets(ends, group, start):
    x, weight, offsets = torch.ones(20, 16), torch.ones(4, 16, 16, requires_grad=True), torch.tensor(ends)
    cause = f"offsets[{group}] is {ends[group]} but must be from {start}, where its group starts, to x's 20 rows"
    for arrays in ((x, weight, offsets), (x.numpy(), weight.detach().numpy(), offsets.numpy())):
        with raises(ValueError, f"grouped_linear: {cause}"):
            fusedops.grouped_linear(*arrays)


def test_backward_uses_the_offsets_that_were_checked(device):
    x, offsets = torch.ones(3, 8, device=device), torch.tensor([1, 3], device=device)
    weight = torch.ones(2, 8, 8, device=device, requires_grad=True)
    y = fusedops.grouped_linear(x, weight, offsets)
    offsets.data.fill_(-1)
    y.sum().backward()
    assert [part.unique().tolist() for part in weight.grad] == [[1], [2]]


def test_no_fp8_scale_moves():
    x, gate_up, down, index, scores = MOE.sample(20, 16, experts=4).values()
    recipe, scalings = fp8.DelayedScaling(), [fp8.Scaling(4) for _ in range(3)]

    def experts(x, index):
        return fp8_experts(x, gate_up, down, index, scores, scalings[:2], recipe)

    def linear(x, ends):
        return fp8.fp8_linear(x, [gate_up], None, torch.tensor(ends), scalings[2].begin(x, recipe))

    experts(x, index), linear(x, [1, 2, 3, 20])
    before = [{name: value.clone() for name, value in scaling.state_dict().items()} for scaling in scalings]
    with pytest.raises(IndexError, match=r"top_k_index\[0, 0\] is 5"):
        experts(100 * x, torch.full_like(index, 5))
    with pytest.raises(ValueError, match=r"offsets\[3\] is 21"):
        linear(100 * x, [1, 2, 3, 21])
    for scaling, state in zip(scalings, before, strict=True):
        assert_same_results(scaling.state_dict(), state)


COMPILED = {
    "labels": (lambda labels: fusedops.cross_entropy(torch.ones(2, 3), labels), IndexError, r"labels\[1\] is 3"),
    "offsets": (
        lambda offsets: fusedops.grouped_linear(torch.ones(2, 8), torch.ones(2, 8, 8), offsets),
        ValueError,
        r"offsets\[1\] is 3",
    ),
}


@each(("function", "error", "message"), COMPILED.values(), ids=COMPILED)
def test_a_compiler_keeps_the_check(function, error, message):
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert compiled(torch.tensor([1, 2])).isfinite().all()
    with pytest.raises(error, match=message):
        compiled(torch.tensor([1, 3]))


@each(
    ("splits", "cause"),
    [
        ([1, 3], " adds up to 4 but x has 5 rows"),
        ([6, -1], "[1] is -1 but must be in [0, 2^31)"),
        ([2**63 - 1, 7 - 2**63], f"[0] is {2**63 - 1} but must be in [0, 2^31)"),
    ],
    ids=str,
)
def test_splits_that_a_compiler_does_not_see(splits, cause):
    compiled = torch.compile(nn.BatchedLinear(2, 8, 8, batch_count=2), backend="aot_eager", fullgraph=True)
    with raises(ValueError, f"linear: m_splits{cause}"):
        compiled(torch.ones(5, 8), torch.tensor(splits))


def assert_stops_on_the_gpu(source, message):
    """An assertion ends its process's use of the GPU, so `source` gets a process of its own."""
    command = [sys.executable, "-u", "-c", textwrap.dedent(source)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=Path(__file__).parent.parent)
    printed = process.stdout + process.stderr
    assert process.returncode != 0 and "device-side assert triggered" in printed, printed
    assert len(re.findall(f"^fusedops: {message}$", printed, re.MULTILINE)) == 1, printed
    assert len(re.findall(r"Assertion `.*` failed", printed)) == 1, printed


# (a call with `values`, sound values, what spoils them, the message)
ON_THE_GPU = {
    "cross_entropy": (
        "fusedops.cross_entropy(x, values, reduction='none')",
        "[255, -100, 0] * 1000",
        "values[2999] = 2**32",
        r"cross_entropy: labels\[2999\] is 4294967296 but must be in \[0, 256\) or be ignore_index, -100",
    ),
    "linear_cross_entropy": (
        "fusedops.linear_cross_entropy(x, ones(4096, 256), values)",
        "[4095, -100, 0] * 1000",
        "values.fill_(4096)",
        r"linear_cross_entropy: labels\[\d+\] is 4096 but must be in \[0, 4096\) or be ignore_index, -100",
    ),
    "expert_ids": (
        "fusedops.moe_experts(x, ones(4, 256, 256), ones(4, 256, 128), values, ones(3000, 2))",
        "[[0, 4]] * 3000",
        "values[2500, 1] = 5",
        r"moe_experts: top_k_index\[2500, 1\] is 5 but must be in \[0, 4\), or be 4 for no expert",
    ),
    "offsets": (
        "fusedops.grouped_linear(x, ones(3, 256, 256), values)",
        "[1000, 2000, 3000]",
        "values[1] = 3001",
        r"grouped_linear: offsets\[1\] is 3001 but must be from 1000, where its group starts, to x's 3000 rows",
    ),
    "boundaries": (
        "fusedops.attention(*[x.view(1, 3000, 4, 64)] * 3, cu_seqlens=values)",
        "[0, 1000, 3000]",
        "values[2] = 3001",
        r"attention: cu_seqlens\[2\] is 3001, but they must start at 0, never fall, and stay within the 3000 tokens",
    ),
    "delta_boundaries": (
        "fusedops.gated_delta_rule(*[x.view(1, 3000, 4, 64)] * 3, *[x[None, :, :4] * 0] * 2, cu_seqlens=values)",
        "[0, 1000, 3000]",
        "values[2] = 3001",
        r"gated_delta_rule: cu_seqlens\[2\] is 3001, but they must start at 0, never fall, and stay within the 3000 .*",
    ),
    "boundaries of a convolution": (
        "fusedops.causal_conv1d(x.view(1, 3000, 256), x[:256, :4], cu_seqlens=values)",
        "[0, 1000, 3000]",
        "values[2] = 3001",
        r"causal_conv1d: cu_seqlens\[2\] is 3001, but they must start at 0, .*",
    ),
    "key_ranges": (
        "fusedops.attention(*[x.view(1, 3000, 4, 64)] * 3, key_ranges=values)",
        "[[[0, 3000]] * 3000]",
        "values[0, 2999, 1] = 3001",
        r"attention: key_ranges\[0, 2999\] is not a range within the 3000 positions, .*",
    ),
    "total_of_splits": (
        "layer(x, values)",
        "[1000, 2000]",
        "values[1] = 7",
        "linear: m_splits adds up to 1007 but x has 3000 rows",
    ),
    "negative_split": (
        "layer(x, values)",
        "[1000, 2000]",
        "values += values.new_tensor([2001, -2001])",
        r"linear: m_splits\[1\] is -1 but must be in \[0, 2\^31\)",
    ),
}


@pytest.mark.cuda
@each("name", ON_THE_GPU)
def test_a_graph_s_replay_fails_an_assertion(name):
    """That the call can be captured shows that it does not wait for the GPU."""
    call, sound, spoil, message = ON_THE_GPU[name]
    source = f"""
        import torch, fusedops
        ones = lambda *shape: torch.ones(shape, dtype=torch.bfloat16, device="cuda")
        x, values = ones(3000, 256), torch.tensor({sound}, device="cuda")
        layer = fusedops.nn.GroupedLinear(2, 256, 256, params_dtype=torch.bfloat16, device="cuda").requires_grad_(False)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = {call}
        graph.replay()
        assert result.isfinite().all()
        {spoil}
        graph.replay()
        torch.cuda.synchronize()
    """
    assert_stops_on_the_gpu(source, message)
