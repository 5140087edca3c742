"""The fused head and loss give the stock model's result, and the report shows that they ran."""

import contextlib
import copy
import functools
import gc
import threading
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers.loss import loss_utils

import fusedops
from fusedops import fp8
from fusedops.cli.training import peak_cpu_bytes
from fusedops.hf import PatchError

from .models import (
    LOSS_ONLY,
    VOCAB,
    assert_as_accurate,
    assert_same,
    assert_same_in_each_precision,
    gradients,
    losses,
    small,
    tiny,
    tiny_moe,
    tokens,
    train_step,
    twins,
)

BART = {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 32}
MODELS = {
    "plain": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "soft cap": ("gemma2", {"final_logit_softcapping": 1.5}),
    "multiplied": ("cohere", {"logit_scale": 0.3}),
    "divided": ("granite", {"logits_scaling": 4.0}),
    "bias": ("phi", {}),
    "contiguous": ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 64}),
    "a head within a head": ("bert", {"is_decoder": True}),
    "CrossEntropyLoss": ("bart", BART),
}


@pytest.mark.parametrize("name", MODELS)
def test_models(name, device):
    model_type, changes = MODELS[name]
    stock, model, report = twins(small(model_type, device, **changes).eval(), **LOSS_ONLY, strict=True)
    assert report.counts == {"mlp": 0, "rope": 0, "norm": 0, "moe": 0, "loss": 1, "delta_rule": 0}
    exact = assert_same_in_each_precision(train_step, model, stock, device)
    ids = tokens(device)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            ours, expected = ({"loss": each(input_ids=ids, labels=ids).loss} for each in (model, stock))
        assert_as_accurate(ours, expected, exact, torch.bfloat16)
    assert losses(report) == (5, 0, 0)
    assert "loss: 5 fused, 0 fell back\n  logits: 0 built" in str(report)


def test_router_loss(device):
    stock, model, report = twins(tiny_moe("mixtral", device, output_router_logits=True, router_aux_loss_coef=0.5))
    assert_same(train_step(model, device), train_step(stock, device))
    assert losses(report) == (1, 0, 0)


def test_arguments_of_the_loss(device):
    stock, model, report = twins(small(device=device), **LOSS_ONLY, strict=True)
    ids = tokens(device)
    cases = [
        {"num_items_in_batch": 50},
        {"num_items_in_batch": torch.tensor(50)},  # on the host
        {"shift_labels": ids.flip(1)},
        {"ignore_index": int(ids[0, 3])},
        {"labels": ids.masked_fill(ids % 2 == 0, -100)},
        {"labels": ids.cpu()},
        {"labels": ids[:, -5:], "logits_to_keep": 5},
        {"labels": ids[:, :2], "logits_to_keep": torch.tensor([1, 7], device=device)},
        {"return_dict": False},
    ]
    for options in cases:
        assert_same(train_step(model, device, **options), train_step(stock, device, **options))
    assert losses(report) == (len(cases), 0, 0)


def test_labels_by_position_and_none(device):
    _, model, report = twins(small(device=device), **LOSS_ONLY)
    ids = tokens(device)
    assert type(model(ids).logits) is type(model(ids, labels=None).logits) is torch.Tensor
    assert type(model.lm_head(torch.ones(64, device=device))) is torch.Tensor
    assert losses(report) == (0, 0, 2)
    model(ids, None, None, None, None, ids)
    assert losses(report) == (1, 0, 2)


class Custom(transformers.LlamaForCausalLM):
    """A model with its own way from the head to the loss."""

    def forward(self, input_ids, labels=None, use_cache=False):
        return (self.way(self.lm_head(self.model.embed_tokens(input_ids)), labels),)


def flat(logits, labels, **options):
    return cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)


def in_place(logits, labels):
    view = logits.view(-1, VOCAB)
    logits[..., 0] = -9.0
    return cross_entropy(view, labels.view(-1))


def written_after_scaling(logits, labels):
    scaled = logits * 2
    logits.zero_()
    return flat(scaled, labels)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, dx):
        return -dx


def scaled_as_a_constant(logits, labels):
    with torch.no_grad():
        scaled = logits * 2
    return flat(scaled, labels) + flat(logits, labels)


# name: (the way, fused calls, times that logits are built)
WAYS = {
    "scales round a cap": (lambda x, y: flat(3 * (2 * torch.tanh(x * 5 / 2)).float() / 4, y), 1, 0),
    "shifted": (lambda x, y: flat(x[..., :-1, :].contiguous(), y[..., 1:]), 1, 0),
    "masked": (lambda x, y: flat(x[:, 1:][y[:, 1:] > 30], y[:, 1:][y[:, 1:] > 30]), 1, 0),
    "one position": (lambda x, y: flat(x[:, -1], y[:, -1]), 1, 0),
    "padded vocabulary": (lambda x, y: flat(x[..., :50], y % 50), 1, 0),
    "smoothed, by token": (lambda x, y: flat(x, y, label_smoothing=0.1, reduction="none").square().sum(), 1, 0),
    "z-loss": (lambda x, y: flat(x, y) + x.logsumexp(-1).square().mean(), 1, 1),
    "two caps": (lambda x, y: flat(x.tanh().tanh(), y), 0, 1),
    "last columns": (lambda x, y: flat(x[..., 46:], y % 50), 0, 1),
    "negated": (lambda x, y: flat(x * -1, y), 0, 1),
    "class weights": (lambda x, y: flat(x, y, weight=torch.arange(VOCAB).to(x.device).float()), 0, 1),
    "transposed": (lambda x, y: cross_entropy(x.transpose(1, 2), y), 0, 1),
    "a backward of its own": (lambda x, y: flat(Reversed.apply(x), y), 1, 1),
    "a constant": (scaled_as_a_constant, 1, 1),
    "written to": (in_place, 1, 1),
    "written to after scaling": (written_after_scaling, 1, 1),
}


@pytest.mark.parametrize("name", WAYS)
def test_ways_from_the_head_to_the_loss(name, device):
    way, fused, built = WAYS[name]
    model = Custom(small().config).to(device)
    model.way = way
    stock, model, report = twins(model, **LOSS_ONLY)
    assert_same(train_step(model, device), train_step(stock, device))
    assert losses(report) == (fused, 1 - fused, built), report
    if not fused:
        fusedops.patch(model, **LOSS_ONLY, strict=True)
        with pytest.raises(PatchError, match=r"loss: .* read the logits in the model's forward"):
            train_step(model, device)


@pytest.mark.parametrize("patch_first", [False, True])
def test_custom_loss_function(patch_first, device):
    def unshifted(logits, labels, **_):
        return flat(logits, labels) + logits.mean()

    model = small(device=device)
    stock = copy.deepcopy(model)
    report = fusedops.patch(model) if patch_first else None
    stock.loss_function = model.loss_function = unshifted
    if report is None:
        assert "loss_function is not the cross-entropy of a causal" in str(fusedops.patch(model))
    assert_same(train_step(model, device), train_step(stock, device))
    fusedops.unpatch(model)
    assert model.loss_function is unshifted


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def wrap(patcher, owner, name):
    patcher.setattr(owner, name, doubled(getattr(owner, name)))


REPLACEMENTS = {
    "loss_type": lambda patcher, model: setattr(model, "loss_type", "ForMaskedLM"),
    "registry": lambda patcher, model: patcher.setitem(
        loss_utils.LOSS_MAPPING, "ForCausalLM", doubled(model.loss_function)
    ),
    "loss_function": lambda patcher, model: setattr(model, "loss_function", doubled(model.loss_function)),
    "fixed_cross_entropy": lambda patcher, model: wrap(patcher, loss_utils, "fixed_cross_entropy"),
    "F.cross_entropy": lambda patcher, model: wrap(patcher, nn.functional, "cross_entropy"),
    "F.linear": lambda patcher, model: wrap(patcher, nn.functional, "linear"),
}


@pytest.mark.parametrize("name", REPLACEMENTS)
def test_code_replaced_after_patching(name, device):
    stock, model, report = twins(small(device=device), **LOSS_ONLY)
    before, results = train_step(model, device), []
    for each in (model, stock):
        with pytest.MonkeyPatch.context() as patcher:
            REPLACEMENTS[name](patcher, each)
            results.append(train_step(each, device))
    assert_same(*results)
    assert results[0]["loss"] != before["loss"]
    assert report.calls["loss"].fused == 1 + (name != "F.cross_entropy")


class Scripted(transformers.LlamaForCausalLM):
    """A model with its own way from the hidden states to the loss."""

    def forward(self, input_ids, labels=None, use_cache=False):
        return self.way(self, self.model.embed_tokens(input_ids) * 2, labels)


def scripted(way, device):
    model = Scripted(small().config).to(device)
    model.way = way
    return twins(model, **LOSS_ONLY, strict=True)


@pytest.mark.parametrize("moment", ["before the loss", "after the loss", "before an exception"])
def test_writes_within_the_forward(moment, device):
    seen = []

    def way(model, hidden, labels):
        seen.append(logits := model.lm_head(hidden))
        loss = flat(logits, labels) if moment == "after the loss" else None
        hidden.data.mul_(3)
        model.lm_head.weight.data.add_(1)
        if moment == "before an exception":
            raise KeyError
        seen.append(flat(logits, labels) if loss is None else loss)

    stock, model, report = scripted(way, device)
    results = []
    for each in (model, stock):
        seen.clear()
        with contextlib.suppress(KeyError):
            each(tokens(device), labels=tokens(device))
        results.append(dict(enumerate(seen)))
    assert not report.logits_built
    assert_same(*results)


def head_and_loss(model, hidden, labels):
    return flat(model.lm_head(hidden), labels)


def head_and_loss_function(model, hidden, labels):
    return model.loss_function(model.lm_head(hidden), labels, VOCAB)


CHECKPOINTED = {
    "both": lambda run, model, x, y: run(head_and_loss, model, x, y),
    "both, by loss_function": lambda run, model, x, y: run(head_and_loss_function, model, x, y),
    "head": lambda run, model, x, y: model.loss_function(run(lambda x: model.lm_head(x).tanh(), x), y, VOCAB),
    "loss": lambda run, model, x, y: run(flat, model.lm_head(x), y),
    "loss_function": lambda run, model, x, y: run(model.loss_function, model.lm_head(x), y, VOCAB),
}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("part", CHECKPOINTED)
def test_a_checkpoint_within_the_forward(part, reentrant, device):
    run = functools.partial(checkpoint, use_reentrant=reentrant)
    stock, model, report = scripted(lambda *args: (CHECKPOINTED[part](run, *args),), device)
    assert_same(train_step(model, device), train_step(stock, device))
    assert losses(report)[:2] == ((1, 0) if part == "head" else (0, 1))


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_round_the_model(reentrant, model_type, device):
    stock, model, report = twins(small(model_type, device), **LOSS_ONLY, strict=True)
    ids = tokens(device)
    for each in (stock, model):

        def loss(x, each=each):
            return each(inputs_embeds=x, labels=ids, use_cache=False).loss

        checkpoint(loss, each.model.embed_tokens(ids), use_reentrant=reentrant).backward()
    assert_same(gradients(model), gradients(stock))
    assert report.calls["loss"].fused


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def replace_forward(head):
    head.forward = lambda x, inner=head.forward: inner(x) + 1


HEADS = {
    "has hooks": lambda head: head.register_forward_hook(lambda module, args, output: output.flip(-1)),
    "head has hooks": lambda head: head.register_full_backward_pre_hook(lambda module, dy: (2 * dy[0],)),
    "parametrized": lambda head: nn.utils.parametrize.register_parametrization(head, "weight", nn.Tanh()),
    "head's forward": replace_forward,
    "the head": lambda head: setattr(head, "__class__", Doubled),
}


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("reason", HEADS)
def test_a_head_that_must_be_called(reason, patch_first, device):
    model = small(device=device)
    stock = copy.deepcopy(model)
    report = fusedops.patch(model, strict=True) if patch_first else None
    for each in (stock, model):
        HEADS[reason](each.lm_head)
    report = report or fusedops.patch(model, strict=True)
    assert_same(train_step(model, device), train_step(stock, device))
    assert losses(report) == (1, 0, 1)
    assert reason in str(report)


def test_real_logits_get_no_fp32_copy():
    stock, model, _ = twins(small(dtype=torch.bfloat16, vocab_size=8192), **LOSS_ONLY)
    ids, logits = tokens(shape=(2, 32)), torch.randn(2, 32, 8192, dtype=torch.bfloat16)
    stock.lm_head.forward = model.lm_head.forward = lambda x: logits  # A bf16 product may have fp32 scratch of its own.
    with torch.no_grad():
        assert peak_cpu_bytes(lambda: model(ids, labels=ids)) < logits.nbytes / 2
        assert peak_cpu_bytes(lambda: stock(ids, labels=ids)) > 3 * logits.nbytes


def test_a_new_head_is_fused_too(device):
    stock, model, report = twins(small(device=device), **LOSS_ONLY)
    names = [set(vars(module)) for module in stock.modules()]
    for each in (stock, model):
        torch.manual_seed(5)
        each.set_output_embeddings(nn.Linear(64, VOCAB, device=device))
    assert_same(train_step(model, device), train_step(stock, device))
    assert losses(report) == (1, 0, 0)
    fusedops.unpatch(model)
    assert all(set(vars(module)) <= before for module, before in zip(model.modules(), names, strict=True))


def test_fp8_leaves_the_head_and_fuses_the_loss(device):
    _, model, report = twins(small(device=device, dtype=torch.bfloat16), fp8=fp8.Float8CurrentScaling())
    ours = train_step(model, device)["loss"]
    assert losses(report) == (1, 0, 0)
    assert [block.name for block in report.kept] == ["lm_head"]
    fusedops.patch(model, loss=False, fp8=fp8.Float8CurrentScaling())
    torch.testing.assert_close(ours, train_step(model, device)["loss"], rtol=2**-8, atol=0)


def test_an_exception_leaves_nothing_lazy():
    _, model, _ = twins(small(), **LOSS_ONLY)
    with pytest.raises(ValueError, match="batch_size"):
        model(tokens(), labels=tokens()[:, :3])
    assert type(model.lm_head(torch.ones(64))) is torch.Tensor


def test_other_calls_during_a_call_with_labels():
    stock, model, report = twins(small(), **LOSS_ONLY)
    other = copy.deepcopy(model)
    seen = []

    def meanwhile(*_):
        handle.remove()
        thread = threading.Thread(target=lambda: seen.append(model.lm_head(torch.ones(64))))
        thread.start()
        thread.join()
        seen.extend(each(tokens()).logits for each in (model, other))
        model(tokens(), labels=tokens())

    handle = model.model.register_forward_hook(meanwhile)
    assert_same(train_step(model), train_step(stock))
    assert [type(each) for each in seen] == [torch.Tensor] * 3
    assert losses(report) == (2, 0, 0)


def test_outputs_are_freed_without_the_collector():
    _, model, _ = twins(tiny("gemma2"), **LOSS_ONLY)
    gc.collect()
    gc.disable()
    try:
        output = model(tokens(), labels=tokens())
        source = weakref.ref(output.logits.plan.source)
        del output
        assert source() is None
    finally:
        gc.enable()
