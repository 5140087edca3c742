"""Tiny models, and the comparison of a patched one with its stock twin."""

import copy

import torch
import transformers

import fusedops

VOCAB = 96
LAYERS = 2
TRANSFORMERS_4 = transformers.__version__.startswith("4.")


def tiny_config(model_type, **changes):
    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 80,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 64,
        "initializer_range": 0.1,  # large enough for attention to depend on positions
        "experts_implementation": "eager",
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return transformers.AutoConfig.for_model(model_type, **{**sizes, **changes})


def tiny(model_type="llama", device="cpu", dtype=torch.float32, **changes):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(model_type, **changes), dtype=dtype)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # A norm's initial ones or zeros would hide a weight that is misapplied.
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.to(device).train()


def twins(module, **options):
    """A stock copy of `module`, `module` patched, and the report."""
    stock = copy.deepcopy(module)
    return stock, module, fusedops.patch(module, **options)


def tokens(device="cpu", shape=(2, 12)):
    return torch.randint(3, VOCAB, shape, generator=torch.Generator().manual_seed(1)).to(device)


def step(model, device="cpu"):
    """The loss, logits and gradients of one batch, by name."""
    model.zero_grad()
    torch.manual_seed(2)
    ids = tokens(device)
    output = model(input_ids=ids, labels=ids, use_cache=False)
    output.loss.backward()
    return {"loss": output.loss.detach(), "logits": output.logits.detach(), **gradients(model)}


def block_step(block, x):
    block.zero_grad()
    x = x.detach().clone().requires_grad_()
    y = block(x)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(3)).to(y))
    return {"y": y.detach(), "dx": x.grad, **gradients(block)}


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters() if parameter.grad is not None}


def assert_same(ours, stock):
    """Equal but for the order of fp32 sums."""
    assert ours.keys() == stock.keys()
    for name, expected in stock.items():
        assert (ours[name].dtype, ours[name].shape) == (expected.dtype, expected.shape), name
        assert (ours[name] - expected).norm() <= 1e-4 * expected.norm() + 1e-7, name


def assert_as_accurate(ours, stock, exact, dtype):
    """In 16 bits: no further from a run in higher precision than twice the stock model is, plus one rounding."""
    assert ours.keys() == stock.keys()
    for name in stock:
        assert ours[name].dtype == stock[name].dtype, name
        reference = exact[name].double()
        error, stock_error = ((run[name].double() - reference).norm() for run in (ours, stock))
        assert error <= 2 * stock_error + torch.finfo(dtype).eps * reference.norm(), name


def calls(report):
    """(fused, fell back) for each kind that has been called."""
    return {kind: (c.fused, c.fell_back) for kind, c in report.calls.items() if c.fused or c.fell_back}


def assert_all_fused(report, passes=1):
    assert any(report.counts.values())
    assert calls(report) == {kind: (passes * count, 0) for kind, count in report.counts.items() if count}, report
