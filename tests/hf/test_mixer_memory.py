"""What a mixer holds for backward: not its convolution's result or its normed values, which backward makes again."""

import contextlib
import gc
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from fusedops.arrays.torch import DIRECT
from fusedops.autograd import remake

from .models import TRANSFORMERS_4, assert_same, gradients, train_step, twins
from .test_autograd_parity import assert_writes_work_as_on_stock
from .test_mixers import assert_as_if_alone, counts, each_hybrid, hybrid, right_padded

pytestmark = pytest.mark.skipif(TRANSFORMERS_4, reason="its mixers call no global functions")


@pytest.fixture(autouse=True)
def _exact_stock_convolutions():
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN would convolve in TF32.
        yield


class Launches:
    """Follows the memory of each kernel's arguments, without keeping it alive."""

    def __init__(self, kernels):
        self.kernels, self.seen = kernels, []

    def __getattr__(self, name):
        def launch(*args):
            storages = {at: x.untyped_storage() for at, x in enumerate(args) if isinstance(x, torch.Tensor)}
            self.seen.append((name, {at: (StorageWeakRef(x), x.nbytes()) for at, x in storages.items()}))
            return getattr(self.kernels, name)(*args)

        return launch

    def alive(self, kernel, argument):
        return {args[argument] for name, args in self.seen if name == kernel and not args[argument][0].expired()}

    def bytes_alive(self):
        return sum(size for ref, size in {x for _, args in self.seen for x in args.values()} if not ref.expired())

    def convolved_again(self):
        """Whether the delta rule's backward read another convolution's result than any forward did."""
        results, forward, backward = (
            {args[at][0] for name, args in self.seen if name == kernel}
            for kernel, at in (("causal_conv1d_forward", 5), ("gated_delta_rule_forward", 2), (_GRADIENTS, 2))
        )
        assert backward
        return backward <= results - forward


_GRADIENTS = "gated_delta_rule_gradients"


@contextlib.contextmanager
def watched():
    """The collector is off, so that a cycle shows as a leak."""
    gc.disable()
    try:
        with mock.patch.object(DIRECT, "kernels", Launches(DIRECT.kernels)) as launches:
            yield launches
    finally:
        gc.enable()


def mixers(model_type, device):
    stock, model, report = twins(hybrid(model_type, device))
    return stock.model.layers[0].linear_attn, model.model.layers[0].linear_attn, report


def saving_the_result():
    return mock.patch.object(remake, "offer", lambda result, *_: result)


@each_hybrid
@pytest.mark.parametrize("precision", ["fp32", "bf16", "autocast"])
def test_what_backward_makes_again_is_not_held(model_type, precision, device):
    _, mixer, report = mixers(model_type, device)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    mixer, x = mixer.to(dtype), torch.randn(2, 12, 64, device=device, dtype=dtype)

    def run():
        mixer.zero_grad()
        with watched() as launches:
            with torch.autocast(device, torch.bfloat16, precision == "autocast"):
                y = mixer(x)
            held = launches.bytes_alive()
            assert launches.alive("rms_norm_forward", 0) and not launches.alive("rms_norm_forward", 2)
            y.sum().backward()
            assert not launches.alive("causal_conv1d_forward", 0) and not launches.alive("causal_conv1d_forward", 5)
        return held, {"y": y.detach(), **gradients(mixer)}

    held, ours = run()
    with saving_the_result():
        held_with_result, expected = run()
    assert held_with_result - held == 2 * 12 * mixer.conv1d.in_channels * (4 if precision == "fp32" else 2)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    assert counts(report) == (2, 0), report


def _offloaded(mixer, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda each: each.detach().clone(), lambda each: each):
        return mixer(x)


WAYS = {
    "plain": lambda mixer, x: mixer(x),
    "reentrant": lambda mixer, x: checkpoint(mixer, x, use_reentrant=True),
    "not reentrant": lambda mixer, x: checkpoint(mixer, x, use_reentrant=False),
    "offloaded": _offloaded,
}


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "olmo_hybrid"])
@pytest.mark.parametrize("way", WAYS)
def test_two_backward_passes_match_stock(model_type, way, device):
    def run(mixer):
        leaf = x.clone().requires_grad_()
        y = WAYS[way](mixer, leaf)
        assert not launches.alive("causal_conv1d_forward", 5)
        assert bool(launches.alive("causal_conv1d_forward", 0)) == (way == "plain" and mixer is ours)
        y.sum().backward(retain_graph=True)
        y.square().sum().backward()
        return {"dx": leaf.grad, **gradients(mixer)}

    (stock, ours, report), x = mixers(model_type, device), torch.randn(2, 12, 64, device=device)
    with watched() as launches:
        assert_same(run(ours), run(stock))
    assert launches.convolved_again() and counts(report) == (3 if "reentrant" in way else 1, 0), report


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "olmo_hybrid"])
@pytest.mark.parametrize("batch", ["packed", "right", "left", "cached"])
def test_each_kind_of_batch_convolves_again(model_type, batch, device):
    stock, model, report = twins(hybrid(model_type, device))
    options = right_padded(device) | {"use_cache": batch == "cached"}
    if batch == "left":
        mask = options["attention_mask"].flip(1)
        options = {"attention_mask": mask, "labels": options["labels"].flip(1).where(mask.roll(1, 1).bool(), -100)}
    with watched() as launches:
        if batch == "packed":
            assert_as_if_alone(model, stock, device)
        else:
            assert_same(*(train_step(each, device, **options) for each in (model, stock)))
    assert launches.convolved_again() and counts(report) == (1, 0), report


def test_a_convolution_that_saves_nothing_is_not_run_again(device):
    stock, mixer, report = mixers("qwen3_5_text", device)
    x = torch.randn(2, 12, 64, device=device)
    with watched() as launches:
        for each in stock, mixer:
            each.in_proj_qkv.requires_grad_(False)
            each.conv1d.requires_grad_(False)
            y = each(x)
            assert not launches.alive("causal_conv1d_forward", 0)
            y.sum().backward()
    assert_same(gradients(mixer), gradients(stock))
    assert not launches.convolved_again() and counts(report) == (1, 0), report


def test_parameters_that_stock_does_not_save_may_be_written_to(device):
    model = hybrid(device=device)
    conv1d = model.model.layers[0].linear_attn.conv1d
    conv1d.bias = torch.nn.Parameter(torch.randn_like(conv1d.weight[:, 0, 0]))
    stock, mixer, report = twins(model.model.layers[0].linear_attn)
    compared = assert_writes_work_as_on_stock(mixer, stock, [torch.randn(1, 5, 64, device=device)], False)
    assert compared >= 9 and counts(report) == (compared, 0), report


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "olmo_hybrid"])
def test_the_next_batchs_boundaries_may_overwrite_these(model_type, device):
    stock, mixer, report = mixers(model_type, device)
    x, boundaries = torch.randn(1, 12, 64, device=device), torch.tensor([0, 5, 12], dtype=torch.int32, device=device)
    y = mixer(x, cu_seq_lens_q=boundaries)
    boundaries[1] = 9
    (y.sum() + sum(stock(each).sum() for each in x.split([5, 7], 1))).backward()
    assert_same(gradients(mixer), gradients(stock))
    assert counts(report) == (1, 0), report
