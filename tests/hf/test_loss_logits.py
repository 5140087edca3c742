"""`outputs.logits` of a call with labels: the right values for every reader, or an error that says why not."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

import fusedops

from .models import LOSS_ONLY, assert_as_accurate, assert_same, gradients, losses, pickled, small, tokens, twins


@pytest.fixture(params=["llama", "gemma2"])
def models(request, device):
    changes = {"final_logit_softcapping": 1.5} if request.param == "gemma2" else {}
    return twins(small(request.param, device, **changes), **LOSS_ONLY)


def call(model):
    ids = tokens(model.device)
    return model(ids, labels=ids, use_cache=False)


def through_a_view(x):
    x[0].mul_(2)
    return x


def before_a_write(x):
    kept = x.half()
    x.zero_()
    return kept.float()


READERS = {
    "numpy": lambda x: torch.from_numpy(x.cpu().numpy()),
    "asarray": lambda x: torch.from_numpy(np.asarray(x.cpu())),
    "tolist": lambda x: torch.tensor(x.tolist()),
    "item": lambda x: torch.tensor(x[1, 2, 3].item()),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "torch.save": pickled,
    "deepcopy": copy.deepcopy,
    "dlpack": torch.from_dlpack,
    "data": lambda x: x.data,
    "cat": lambda x: torch.cat([x, x]),
    "pytree": lambda x: tree_map(torch.neg, {"logits": x})["logits"],
    "iteration": lambda x: torch.stack(list(x)),
    "out": lambda x: torch.ones_like(x) + torch.neg(x.clone(), out=x),
    "in place": lambda x: x.add_(1) + x,
    "through a view": through_a_view,
    "before a write": lambda x: (before_a_write(x) > 0).float(),
    "new layout": lambda x: x.transpose_(0, 1).unsqueeze_(0) + 0,
    "our own op": lambda x: fusedops.cross_entropy(x, tokens(x.device), reduction="none"),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_readers(mode, models):
    stock, model, _ = models
    for name, read in READERS.items():
        with mode():
            assert_same({name: read(call(model).logits)}, {name: read(call(stock).logits)})


def test_printing(models):
    _, model, report = models
    with torch.no_grad():
        output = call(model)
    assert repr(output.logits) == f"{output.logits}" == repr(output.logits.detach())
    assert "1 x `__repr__` read the logits after the call" in str(report)
    assert losses(report) == (1, 0, 1)


def test_questions_about_the_tensor_build_nothing(models):
    stock, model, report = models
    ours, expected = (
        (x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_leaf, len(x), x.numel(), x.half().dtype)
        for x in (call(model).logits, call(stock).logits)
    )
    assert ours == expected
    assert call(model).logits._base is None
    assert losses(report) == (2, 0, 0)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy * ctx.saved_tensors[0]


def after_a_read_without_grad(x):
    with torch.inference_mode():
        x.argmax(-1)
    return x.square()


@pytest.mark.parametrize("use", [torch.square, Square.apply, after_a_read_without_grad, lambda x: x.mul_(2).exp()])
def test_an_auxiliary_loss(use, models):
    stock, model, _ = models
    for each in (stock, model):
        output = call(each)
        (output.loss + use(output.logits).mean()).backward()
    assert_same(gradients(model), gradients(stock))


def test_a_late_read_has_the_autocast_of_the_call(models, device):
    stock, model, _ = models
    exact, plain = call(stock).logits, call(model).logits
    with torch.autocast(device, torch.bfloat16):
        ours, expected = call(model).logits, call(stock).logits
        assert_same({"logits": plain.detach()}, {"logits": exact})
    assert_as_accurate({"logits": ours}, {"logits": expected}, {"logits": exact}, torch.bfloat16)
    assert torch.equal(ours, expected)


def fused_step(model):
    torch.optim.AdamW(model.parameters(), fused=True).step()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (fused_step, "an optimizer has updated"),
        (lambda model: model.lm_head.weight.detach().add_(1), "weight has changed"),
        (lambda model: model.lm_head.weight.data.add_(1), "weights have changed"),
        (lambda model: model.half(), "weight has changed"),
    ],
)
def test_a_read_after_the_weights_changed(change, message, models):
    stock, model, _ = models
    unread, read = call(model), call(model)
    copies = [read.logits.detach(), call(model).logits.clone(), read.logits]
    unread.loss.backward()
    change(model)
    with pytest.raises(RuntimeError, match=f"can no longer be computed: .*{message}"):
        unread.logits.sum()
    for each in copies:
        assert_same({"logits": each}, {"logits": call(stock).logits})


def test_a_read_after_the_hidden_states_changed(models):
    _, model, _ = models
    seen = []
    model.model.norm.register_forward_hook(lambda module, args, output: seen.append(output))
    output = call(model)
    seen[0].detach().zero_()
    with pytest.raises(RuntimeError, match="the head's input has changed"):
        output.logits.sum()


def test_steps_that_leave_the_head_alone(models):
    stock, model, _ = models
    model.lm_head.requires_grad_(False)
    output = call(model)
    output.loss.backward()
    fused_step(model)
    assert_same({"logits": output.logits}, {"logits": call(stock).logits})


def test_the_gradient_of_the_logits_is_not_silently_missing(models):
    _, model, _ = models
    with pytest.raises(RuntimeError, match="loss=False"):
        call(model).logits.retain_grad()
    with pytest.warns(UserWarning, match="loss=False"):
        call(model).logits.register_hook(print)
