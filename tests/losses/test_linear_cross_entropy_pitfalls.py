"""Small inputs with known answers, each repeated at a size and dtype that reach the fast kernels."""

import math

import pytest
import torch

from tests.support.accuracy import assert_values, run
from tests.support.head import LOSS, placed
from tests.support.ops import check

COPIES, WIDTH, CLASSES = 128, 64, 264
FAR_BELOW = -1e4


@pytest.fixture(params=["small", "fast", "fast_in_chunks"])
def head(request, kernel_device):
    """A function from a small case to its results. The fast form repeats the tokens and pads the rest."""

    def results(hidden, weight, labels, bias=None, *, dloss=1.0, **options):
        inputs = placed({"hidden": hidden, "weight": weight, "labels": labels, "bias": bias}, torch.float32, "cpu")
        dloss = torch.tensor(dloss, device=kernel_device)
        if request.param == "small":
            return run(LOSS.fused, placed(inputs, torch.float32, kernel_device), [dloss], **options)

        tokens, (classes, width) = len(labels), inputs["weight"].shape
        pad = torch.nn.functional.pad
        large = {
            "hidden": pad(inputs["hidden"], (0, WIDTH - width)).repeat(COPIES, 1),
            "weight": pad(inputs["weight"], (0, WIDTH - width, 0, CLASSES - classes)),
            "labels": inputs["labels"].repeat(COPIES),
            "bias": pad(
                torch.zeros(classes) if bias is None else inputs["bias"], (0, CLASSES - classes), value=FAR_BELOW
            ),
        }
        # The copies of a token share its weight, so that the sums over tokens stay as they were.
        dloss = dloss.repeat(COPIES) / COPIES if dloss.ndim else dloss
        chunk_tokens = 100 if request.param == "fast_in_chunks" else None
        large = placed(large, torch.bfloat16, kernel_device)
        ours = check(LOSS, large, [dloss], chunk_tokens=chunk_tokens, **options).ours
        return {
            "out0": ours["out0"][:tokens] if dloss.ndim else ours["out0"],
            "dhidden": ours["dhidden"],
            "dweight": ours["dweight"][:classes, :width].float(),
            "dbias": ours["dbias"][:classes].float(),
        }

    results.copies = 1 if request.param == "small" else COPIES
    return results


def test_the_trainers_token_count(head):
    """A sum, divided by the count of a whole accumulated batch."""
    for labels, expected in (([2], 0.346574), ([0, 3, 1], 1.039721)):
        total = head([[1.0]] * len(labels), [[0.0]] * 4, labels, reduction="sum")["out0"]
        assert_values(total / (4 * head.copies), [expected])


def test_each_token_has_its_own_upstream_gradient(head):
    results = head([[1.0], [2.0]], [[0.0], [0.0]], [0, 1], dloss=[0.0, 3.0], reduction="none")
    assert_values(results["dweight"], [3, -3])


def test_soft_cap(head):
    assert_values(head([[1.0]], [[60.0], [0.0]], [1], softcap=30.0)["out0"] / 8, [28.920827 / 8])


def test_logit_scale(head):
    assert_values(head([[1.0]], [[8.0], [0.0]], [1], logit_scale=1 / 8)["out0"], [1.313262])


def test_bias(head):
    """bf16 cannot hold a bias of ln 3, so the scale supplies it."""
    results = head([[1.0]], [[0.0], [0.0]], [0], [0.0, 1.0], logit_scale=math.log(3), dloss=1 / math.log(3))
    assert_values(results["out0"], [1.386294])
    assert_values(results["dbias"], [-0.75, 0.75])


def test_every_label_ignored(head):
    mean, total = (head([[1.0], [2.0]], [[1.0], [3.0]], [-100, -100], [0.0, 1.0], reduction=r) for r in ("mean", "sum"))
    assert mean["out0"].isnan()
    assert total["out0"] == 0
    assert not any(results[name].any() for results in (mean, total) for name in ("dhidden", "dweight", "dbias"))
