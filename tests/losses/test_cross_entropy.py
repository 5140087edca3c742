"""The values of `cross_entropy`. test_cross_entropy_usage.py has the ways to call it."""

import math

import pytest
import torch

import fusedops
from tests.support import loss_references
from tests.support.accuracy import assert_same_bits, assert_values, run
from tests.support.draws import Draw
from tests.support.losses import ALL_OPTIONS, CROSS_ENTROPY
from tests.support.memory import guarded_allocations
from tests.support.ops import assert_repeatable, check, each_dtype

OPTIONS = {
    "plain": {},
    "smoothing": {"label_smoothing": 0.1},
    "only_smoothing": {"label_smoothing": 1.0},
    "softcap": {"softcap": 5.0},
    "distant_softcap": {"softcap": 1e4},
    "scale": {"logit_scale": 0.3},
    "negative_scale": {"logit_scale": -1.7},
    "z_loss": {"z_loss": 1e-2},
    "entropy": {"return_entropy": True},
    "all": {**ALL_OPTIONS, "return_entropy": True},
}
# Every number of threads that a row can get on the GPU, with and without ragged ends.
CLASSES = (1, 2, 4, 7, 10, 24, 37, 100, 256, 1000, 2000, 4099, 8200, 32000, 50257)

each_width = pytest.mark.parametrize("classes", [5, 1003, 9001])
sample = CROSS_ENTROPY.sample


def logged(inputs, **options):
    """The unreduced loss, the entropy and the prediction, and the gradient of the losses' sum."""
    grads = [torch.ones((), device=inputs["labels"].device).expand(inputs["labels"].shape), None, None]
    options |= {"reduction": "none", "return_entropy": True, "return_predicted": True}
    with guarded_allocations():
        return run(fusedops.cross_entropy, inputs, grads, **options)


@each_dtype
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_each_option(kernel_device, dtype, options):
    for classes, reduction in ((10, "none"), (1003, "mean"), (1024, "sum"), (4099, "none")):
        check(CROSS_ENTROPY, sample(67, classes, dtype, kernel_device), reduction=reduction, **options)


@each_dtype
@pytest.mark.parametrize("classes", CLASSES)
def test_any_number_of_classes(kernel_device, dtype, classes):
    tokens = 301 if classes < 1000 else 67 if kernel_device == "cuda" else 17
    for name in ("plain", "all"):
        check(CROSS_ENTROPY, sample(tokens, classes, dtype, kernel_device), reduction="none", **OPTIONS[name])


@pytest.mark.cuda
@each_dtype
@pytest.mark.parametrize("name", ["plain", "softcap", "entropy", "all"])
def test_a_vocabulary_of_128256(dtype, name):
    check(CROSS_ENTROPY, sample(67, 128256, dtype, "cuda"), reduction="none", **OPTIONS[name])


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_long_sum_of_tokens(kernel_device, reduction):
    check(CROSS_ENTROPY, sample(100_003, 4, torch.bfloat16, kernel_device), reduction=reduction)


def test_full_smoothing_keeps_the_labels_small_gradient(kernel_device):
    """It is p - 1 / classes, which the way through p - 1 would round at the size of 1."""
    inputs = {"logits": torch.randn(40, 8200, device=kernel_device, requires_grad=True)}
    inputs["labels"] = torch.arange(40, device=kernel_device)
    check(CROSS_ENTROPY, inputs, reduction="none", label_smoothing=1.0)


@pytest.mark.parametrize("seed", range(27))
def test_any_layout(kernel_device, seed):
    draw = Draw(seed, kernel_device)
    *leading, classes = shape = draw.shape()
    labels = torch.randint(-1, classes, (*leading, 2), dtype=draw.choice([torch.int32, torch.int64]))
    inputs = {"logits": draw.tensor(shape), "labels": labels.to(kernel_device)[..., 0]}
    options = draw.choice(list(OPTIONS.values()))
    draw.check(CROSS_ENTROPY, inputs, ignore_index=-1, reduction=draw.choice(["none", "sum"]), **options)


@each_dtype
def test_rows_that_are_aligned_otherwise_than_their_gradient(kernel_device, dtype):
    logits, labels = sample(66, 4104, dtype, kernel_device).values()
    shifted = {"logits": logits.view(2, 33, -1)[:, :-1, 1:-2], "labels": labels.clamp(max=4100).view(2, 33)[:, 1:]}
    check(CROSS_ENTROPY, shifted, reduction="none")


@each_dtype
def test_a_label_in_every_column(kernel_device, dtype):
    inputs = {**sample(8 * 43, 43, dtype, kernel_device), "labels": torch.arange(8 * 43, device=kernel_device) // 8}
    check(CROSS_ENTROPY, inputs, reduction="none")


@pytest.mark.parametrize("copies", [1, 4500])
@pytest.mark.parametrize(
    ("logits", "options", "loss"),
    [([60.0, 0.0], {"softcap": 30.0}, 28.920827), ([8.0, 0.0], {"logit_scale": 1 / 8}, 1.313262)],
    ids=["softcap", "scale"],
)
def test_known_losses(kernel_device, copies, logits, options, loss):
    """So many copies of each class add log(copies) to the loss."""
    logits = torch.tensor([logits * copies], device=kernel_device)
    ours = fusedops.cross_entropy(logits, torch.tensor([1], device=kernel_device), **options)
    assert ours.item() == pytest.approx(loss + math.log(copies), rel=5e-7)


@pytest.mark.parametrize("masked", [0, 9000])
def test_known_gradients(kernel_device, masked):
    def padded(*rows):
        return torch.tensor([[*row, *[-math.inf] * masked] for row in rows], device=kernel_device).requires_grad_()

    labels = torch.tensor([0, 1, 2], device=kernel_device)
    for tokens, expected in ((1, 0.346574), (3, 1.039721)):  # A trainer's own token count, of 4.
        assert_values(
            fusedops.cross_entropy(padded(*[[0.0] * 4] * tokens), labels[:tokens], reduction="sum") / 4, expected
        )

    logits = padded([0.0, math.log(3)])
    loss = fusedops.cross_entropy(logits, labels[:1])
    assert_values(loss, 1.386294)
    assert_values(torch.autograd.grad(loss, logits)[0], [-0.75, 0.75, *[0] * masked])

    logits, dlosses = padded([0.0, 0.0], [0.0, 0.0]), torch.tensor([0.0, 9.0, 3.0, 9.0], device=kernel_device)[::2]
    fusedops.cross_entropy(logits, labels[:2], reduction="none").backward(dlosses)
    assert_values(logits.grad[:, :2], [0, 0, 1.5, -1.5])


@each_width
@pytest.mark.parametrize("shape", ["offset", "wide", "rising", "falling", "flat"])
def test_extreme_logits(kernel_device, classes, shape):
    logits, labels = sample(67, classes, device=kernel_device).values()
    ordered = logits.detach().sort().values
    shapes = {"offset": logits - 3e4, "wide": logits * 1e30, "rising": ordered, "falling": -ordered, "flat": logits * 0}
    options = {"reduction": "none", "label_smoothing": 0.1 * (shape != "wide"), "return_entropy": True}
    ours = check(CROSS_ENTROPY, {"logits": shapes[shape], "labels": labels}, **options).ours
    if shape == "offset":  # which a softmax does not see, however large it is
        centred = run(fusedops.cross_entropy, {"logits": shapes[shape] + 3e4, "labels": labels}, [None] * 2, **options)
        assert_same_bits(ours["out0"], centred["out0"])


@each_width
def test_a_confident_token_keeps_its_small_loss_and_gradient(kernel_device, classes):
    """Eager rounds p to 1 here, and so gives 0 for both."""
    logits = torch.zeros(classes, device=kernel_device)
    logits[classes // 2] = 32
    ours = logged({"logits": logits.requires_grad_(), "labels": torch.tensor(classes // 2, device=kernel_device)})
    others = (classes - 1) * math.exp(-32)
    relative = [ours["out0"] / others, ours["out1"] / (33 * others), -ours["dlogits"][classes // 2] / others]
    assert [each.item() for each in relative] == pytest.approx([1, 1, 1], rel=32 * 2**-23)  # the depth's own rounding


@each_dtype
@each_width
@pytest.mark.parametrize("mask", ["infinite", "lowest"])
def test_masked_classes(kernel_device, dtype, classes, mask):
    logits, labels = sample(67, classes, dtype, kernel_device).values()
    masked = torch.rand(67, classes) < torch.rand(67, 1)
    masked[:9] = True
    masked = masked.to(kernel_device).scatter(1, labels.clamp(min=0)[:, None], False)
    logits = logits.masked_fill(masked, -math.inf if mask == "infinite" else torch.finfo(dtype).min)
    for options in ({}, {"return_entropy": True}, {"softcap": 30.0}):
        ours = check(CROSS_ENTROPY, {"logits": logits, "labels": labels}, reduction="none", **options).ours
        assert all(each.isfinite().all() for each in ours.values())
        assert not ours["dlogits"][masked].any()


@each_width
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}], ids=["plain", "smoothing"])
def test_values_that_are_not_finite_spread_as_in_eager(kernel_device, classes, options):
    logits = torch.randn(9, classes)
    logits[0, 1], logits[1, -2], logits[2, 1], logits[3, -2] = math.nan, math.nan, math.inf, math.inf
    logits[4, 1], logits[5, -2], logits[6], logits[7] = -math.inf, -math.inf, -math.inf, math.nan
    inputs = {"logits": logits.to(kernel_device).requires_grad_(), "labels": torch.ones(9, device=kernel_device).long()}
    grads = [torch.ones(9, device=kernel_device)]
    ours, eager = (
        run(each, inputs, grads, reduction="none", **options) for each in (CROSS_ENTROPY.fused, CROSS_ENTROPY.reference)
    )
    torch.testing.assert_close(ours, eager, equal_nan=True)


@each_dtype
@pytest.mark.parametrize("classes", [1, 5, 100, 1003, 9001])
@pytest.mark.parametrize("logit_scale", [1.0, -2.0, 0.0])
def test_the_first_of_the_largest_classes_is_predicted(kernel_device, dtype, classes, logit_scale):
    inputs = sample(67, classes, dtype, kernel_device)
    inputs["logits"] = inputs["logits"].div(2).round()
    options = {"logit_scale": logit_scale, "return_predicted": True}
    ours, eager = (each(*inputs.values(), **options)[1] for each in (CROSS_ENTROPY.fused, CROSS_ENTROPY.reference))
    assert_same_bits(ours, eager)


@each_width
@pytest.mark.parametrize("ignore_index", [-100, 3])
def test_an_ignored_token_counts_for_nothing_whatever_it_holds(kernel_device, classes, ignore_index):
    logits, labels = sample(23, classes, device=kernel_device).values()
    labels[labels == -100] = ignore_index
    ignored = labels == ignore_index
    inputs = {"logits": logits.masked_fill(ignored[:, None], math.nan), "labels": labels}
    check(CROSS_ENTROPY, inputs, ignore_index=ignore_index)
    ours = logged(inputs, ignore_index=ignore_index, **ALL_OPTIONS)
    assert not any(ours[name][ignored].any() for name in ("out0", "out1", "dlogits"))
    assert (ours["out2"][ignored] == -1).all()
    dlosses = torch.where(ignored, math.nan, 1.0)
    spoiled = run(fusedops.cross_entropy, inputs, [dlosses], ignore_index=ignore_index, reduction="none")
    assert spoiled["dlogits"].isfinite().all()


@each_width
@pytest.mark.parametrize("tokens", [0, 2])
@pytest.mark.parametrize(("reduction", "expected"), [("mean", math.nan), ("sum", 0.0)])
def test_no_token_counts(kernel_device, classes, tokens, reduction, expected):
    inputs = sample(tokens, classes, device=kernel_device)
    inputs["labels"].fill_(-100)
    with guarded_allocations():
        ours = run(fusedops.cross_entropy, inputs, [torch.ones((), device=kernel_device)], reduction=reduction)
    assert_same_bits(ours["out0"].cpu(), torch.tensor(expected))
    assert_same_bits(ours["dlogits"], torch.zeros_like(inputs["logits"]))
    assert logged(inputs)["out2"].shape == (tokens,)


def test_twenty_runs_give_the_same_bits(kernel_device):
    inputs = sample(512, 9001 if kernel_device == "cuda" else 301, torch.bfloat16, kernel_device)
    assert_repeatable(CROSS_ENTROPY, inputs, **OPTIONS["all"])


def test_the_reference_is_torch_s_own_loss():
    logits, labels = sample(23, 10, torch.float64).values()
    expected = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1)
    torch.testing.assert_close(loss_references.cross_entropy(logits, labels, label_smoothing=0.1), expected)
