"""`outputs.logits` of a call with labels: the right values for every reader, and the right gradient."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map
from torch.utils.dlpack import to_dlpack
from transformers.modeling_outputs import BaseModelOutputWithPast as Outputs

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


def given_other_data(x):
    x.data = x[0] + 1
    return x * 2


READERS = {
    "given other data": given_other_data,
    "as_subclass": lambda x: x.as_subclass(torch.Tensor),
    "constructor": lambda x: torch.Tensor(x),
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


CHANGES = {
    "a fused step": fused_step,
    "in place": lambda model: model.lm_head.weight.detach().add_(1),
    "one column, through data": lambda model: model.lm_head.weight.data[:, 5].add_(1),
    "new data": lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.data * 2),
    "freed": lambda model: model.lm_head.weight.untyped_storage().resize_(0),
    "cast": lambda model: model.half(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_read_after_the_weights_changed(change, models):
    stock, model, report = models
    output = call(model)
    output.loss.backward()
    CHANGES[change](model)
    assert losses(report) == (1, 0, 0)
    assert_same({"logits": output.logits}, {"logits": call(stock).logits})


def call_with_few_tokens(model):
    model.lm_head.requires_grad_(False)
    ids = tokens(model.device, (1, 7))
    return model(ids, labels=ids, use_cache=False)


@pytest.mark.parametrize("change", CHANGES)
def test_few_logits_are_held_in_place_of_a_frozen_head(change, models):
    stock, model, report = models
    output, expected = call_with_few_tokens(model), call_with_few_tokens(stock)
    assert [each.shape for each in output.logits.operands.tensors] == [expected.logits.shape]
    for each in (output, expected):
        each.loss.backward()
    assert_same(gradients(model), gradients(stock))
    CHANGES[change](model)
    assert losses(report) == (1, 0, 0) and "logits: 1 held in place of a larger copy" in str(report)
    assert_same({"logits": output.logits}, {"logits": expected.logits})


@pytest.mark.parametrize("use", ["z-loss", "hook", "second loss"])
def test_held_logits_have_stock_gradients(use, models):
    stock, model, report = models
    for each in (stock, model):
        if use == "second loss":
            first = each.loss_function
            each.loss_function = lambda *given, first=first, **more: first(*given, **more) + 2 * first(*given, **more)
        output = call_with_few_tokens(each)
        if use == "hook":
            output.logits.register_hook(lambda gradient: 0.1 * gradient)
        (output.loss + (z_loss(output.logits) if use == "z-loss" else 0)).backward()
    assert_same(gradients(model), gradients(stock))
    assert report.calls["loss"].fused == 1


def test_logits_from_a_checkpoint_around_the_model(models):
    stock, model, _ = models
    for each in (stock, model):
        output = torch.utils.checkpoint.checkpoint(call, each, use_reentrant=False)
        (output.loss + z_loss(output.logits)).backward()
    assert_same(gradients(model), gradients(stock))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_read_after_the_hidden_states_and_the_bias_changed(autocast, mode, device):
    stock, model, report = twins(small("phi", device), **LOSS_ONLY)
    ids = tokens(device)
    with mode(), torch.autocast(device, torch.bfloat16, enabled=autocast):
        ours, expected = (each(ids, labels=ids, output_hidden_states=True) for each in (model, stock))
        ours.hidden_states[-1].mul_(3)
        model.lm_head.bias.data.add_(1)
    assert losses(report) == (1, 0, 0)
    assert_same({"logits": ours.logits}, {"logits": expected.logits})


def test_a_frozen_head_does_not_save_its_input(models):
    stock, model, report = models
    for each in (stock, model):
        each.lm_head.requires_grad_(False)
        output = each(tokens(each.device), labels=tokens(each.device), output_hidden_states=True)
        output.hidden_states[-1].detach().zero_()
        output.loss.backward()
    assert_same(gradients(model), gradients(stock))
    assert losses(report) == (1, 0, 0)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "granite"])
@pytest.mark.parametrize("use", ["none", "read late", "hook"])
def test_the_copy_goes_with_the_outputs(use, model_type, device):
    _, model, _ = twins(small(model_type, device), **LOSS_ONLY)
    gc.disable()
    try:
        output = call(model)
        loss, weight = output.loss, weakref.ref(output.logits.operands.tensors[1])
        assert weight().data_ptr() != model.lm_head.weight.data_ptr()
        if use == "hook":
            output.logits.register_hook(torch.neg)
        if use != "none":
            loss.backward()
            output.logits.argmax()
        del output
        assert weight() is None and loss.grad_fn is not None
    finally:
        gc.enable()


def z_loss(logits):
    return 1e-2 * logits.logsumexp(-1).square().mean()


def hooked(output):
    output.logits.register_hook(lambda gradient: 0.1 * gradient)
    loss = output.loss
    output.logits = output["logits"] = None
    loss.backward()


def hooked_node(output):
    output.logits.grad_fn.register_prehook(lambda gradients: (0.1 * gradients[0],))
    output.loss.backward()


def retained(output):
    output.logits.retain_grad()
    (3 * output.loss + z_loss(output.logits)).backward()
    return output.logits.grad


def as_backwards_input(output):
    output.loss.backward(inputs=[output.logits])
    return output.logits.grad


def asked_then_trained(output):
    (gradient,) = torch.autograd.grad(output.loss, output.logits, retain_graph=True)
    output.loss.backward()
    return gradient


OBSERVERS = {
    "hook": hooked,
    "a node's hook": hooked_node,
    "retain_grad": retained,
    "backward's input": as_backwards_input,
    "grad": lambda output: torch.autograd.grad(output.loss + z_loss(output.logits), output.logits)[0],
    "grad, then backward": asked_then_trained,
    "edge": lambda output: torch.autograd.grad(output.loss, torch.autograd.graph.get_gradient_edge(output.logits))[0],
}


@pytest.mark.parametrize("name", OBSERVERS)
def test_the_gradient_at_the_logits(name, models):
    stock, model, report = models
    results = []
    for each in (model, stock):
        gradient = OBSERVERS[name](call(each))
        results.append(gradients(each) | ({} if gradient is None else {"dlogits": gradient}))
    assert results[1]
    assert_same(*results)
    assert losses(report)[:2] == (1, 0)


def test_a_hook_and_a_late_read_on_the_fast_kernels(device):
    exact = small("llama", device, hidden_size=256, vocab_size=2048)
    stock, model, report = twins(copy.deepcopy(exact).bfloat16(), **LOSS_ONLY)
    ids, results = tokens(device, (4, 64)), []
    for each in (model, stock, exact):
        hooked(each(ids, labels=ids))
        output = each(ids, labels=ids)
        fused_step(each)
        results.append({"logits": output.logits.detach(), **gradients(each)})
    assert_as_accurate(*results, torch.bfloat16)
    assert losses(report) == (2, 0, 2)


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_zeros_come_back_through_logits_that_were_dropped(models):
    """A module's backward hook puts its outputs through an autograd Function."""
    stock, model, report = models
    for each in (stock, model):
        each.register_full_backward_pre_hook(lambda module, gradients: None)
        each(tokens(each.device), labels=tokens(each.device), use_cache=False, return_dict=False)[0].backward()
    assert_same(gradients(model), gradients(stock))
    assert losses(report)[:2] == (1, 0)


def without_torch_functions(read):
    def reader(x):
        with torch._C.DisableTorchFunction():
            return read(x)

    return reader


POINTERS = {
    "to_dlpack": to_dlpack,
    "versioned": torch._C._to_dlpack_versioned,
    "of a view": lambda x: to_dlpack(x.view_as(x)),
    "data_ptr": without_torch_functions(torch.Tensor.data_ptr),
    "the storage's": without_torch_functions(lambda x: x.untyped_storage().data_ptr()),
}


@pytest.mark.parametrize("name", POINTERS)
def test_nothing_gets_a_null_pointer(name, models):
    stock, model, _ = models
    with torch.no_grad():
        logits = call(model).logits
    with pytest.raises(RuntimeError, match="lazy logits have no memory"):
        POINTERS[name](logits)
    assert_same({"logits": torch.from_dlpack(to_dlpack(logits.clone()))}, {"logits": call(stock).logits})


@pytest.mark.cuda
def test_each_replay_of_a_cuda_graph_has_its_own_logits():
    stock, model, report = twins(small(device="cuda"), **LOSS_ONLY)
    for each in (stock, model):  # Its attention mask would make the host wait.
        each.model.forward = lambda input_ids, embed=each.model.embed_tokens, **_: Outputs(embed(input_ids))
    ids, graph = tokens("cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(ids, labels=ids).logits.sum()
        fusedops.cross_entropy(stock(ids).logits, ids)
        with torch.cuda.graph(graph):
            output = model(ids, labels=ids)
        for _ in range(2):
            ids.copy_(ids.roll(1))
            graph.replay()
            assert_same(dict(output), dict(stock(ids, labels=ids)))
    assert losses(report) == (2, 0, 2)
