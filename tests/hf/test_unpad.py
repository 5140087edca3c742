"""A training call drops its padding with no change to the loss or a gradient, or else keeps it."""

import collections
import gc

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fusedops

from .attention_cases import assert_fell_back, assert_like_stock, batch_of, counts, model_on, patched, results
from .batches import image_batch, laid_out, text_batch
from .models import LAYERS, TRANSFORMERS_4, tiny, tiny_moe, twins
from .shrinking import tiny_model

pytestmark = pytest.mark.skipif(TRANSFORMERS_4, reason="transformers 4 keeps its attention")


def assert_unpadded(stock, model, report, batch, dropped):
    before, counter = report.calls["unpad"].dropped, report.calls["unpad"]
    assert_like_stock(model, stock, batch, logits=batch["attention_mask"] == 1)
    assert (counter.dropped - before, counter.fell_back) == (dropped, 0), report


@pytest.mark.parametrize("name", ["sdpa", "window", "soft cap", "sinks"])
def test_either_side(name, device):
    stock, model, report = patched(device, name, unpad=True)
    assert_unpadded(stock, model, report, batch_of("right", device), 12)
    assert_unpadded(stock, model, report, batch_of("left", device), 9)
    assert counts(report) == (2 * LAYERS, 0) and counts(report, "unpad") == (2, 0)
    assert report.calls["unpad"].share_saved == 21 / 72 and "29% of 72 dropped" in str(report)


def test_the_layers_see_only_kept_tokens_and_dropped_logits_are_zeros(device):
    _, model, _ = patched(device, unpad=True)
    batch, saved = batch_of("right", device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        logits = model(**batch).logits
    assert (1, 24, 4, 16) in saved and not any(shape[:2] == (3, 12) and len(shape) == 4 for shape in saved)
    assert torch.equal(logits.any(-1), batch["attention_mask"] == 1)


@sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])  # cuDNN gives no zeros to a query without keys.
def test_pads_that_the_loss_counts_are_kept(device):
    stock, model, report = patched(device, "window", unpad=True)
    batch = batch_of("left", device)
    batch["labels"][0, 7] = batch["labels"][2, 1] = 5  # The last pad predicts the first token.
    assert_unpadded(stock, model, report, batch, 7)
    batch = batch_of("right", device, count_pads=True)
    assert_unpadded(stock, model, report, batch, 2)
    assert_unpadded(stock, model, report, batch | {"shift_labels": batch_of("right", device)["labels"]}, 12)


def test_eager_attention_keeps_all_if_a_pad_is_counted(device):
    stock, model, report = patched(device, "eager", unpad=True)
    assert_like_stock(model, stock, batch_of("right", device, count_pads=True))
    assert_fell_back(report, "the loss counts padding", 1, "unpad")


def test_attention_that_falls_back_gets_the_padded_batch(device):
    stock, model, report = patched(device, "window", unpad=True)
    batch = batch_of("gaps", device)
    assert_unpadded(stock, model, report, batch, 4)
    assert_unpadded(stock, model, report, batch | {"position_ids": batch["attention_mask"].cumsum(1)}, 4)
    assert_fell_back(report, "its mask has gaps", 2 * LAYERS)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_router_losses(model_type, device):
    model = tiny_moe(model_type, device, model_on(device).dtype, output_router_logits=True, router_aux_loss_coef=1.0)
    stock, model, report = twins(model)
    batch = batch_of("right", device)
    assert_unpadded(stock, model, report, batch, 12)
    assert [each.shape for each in model(**batch).router_logits] == [
        each.shape for each in stock(**batch).router_logits
    ]


def test_the_default_cache_continues_as_the_stock_one(device):
    stock, model, report = patched(device, "soft cap", unpad=True)
    batch = batch_of("left", device) | {"use_cache": None}

    def run(each):
        output = each(**batch)
        cache, mask = output.get("cache") or output.past_key_values, nn.functional.pad(batch["attention_mask"], (0, 1))
        mask[:, -1] = 1
        return {"next": each(batch["input_ids"][:, :1], mask, None, cache).logits}

    assert_like_stock(model, stock, run)
    assert counts(report, "unpad") == (1, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_an_adapter_added_later(reentrant, device):
    stock, model, report = patched(device, unpad=True)
    batch = batch_of("right", device) | {"use_cache": None}
    assert_unpadded(stock, model, report, batch, 12)
    adapted = []
    for each in (stock, model):
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(3)
        config = peft.LoraConfig("CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False)
        adapted.append(peft.get_peft_model(each, config))
    assert_unpadded(*adapted, report, batch, 12)
    assert counts(report) == (3 * LAYERS, 0)


def _with_positional_mask(layer, hidden, attention_mask, **options):
    def run(hidden, mask):
        return layer(hidden, attention_mask=mask, **options)

    return checkpoint(run, hidden, attention_mask, use_reentrant=False)


@pytest.mark.parametrize(("name", "reentrant"), [("window", True), ("soft cap", False)])
def test_a_checkpoint_that_offloads_the_mask(name, reentrant, device):
    stock, model, report = patched(device, name, unpad=True)
    for layers in (stock.model.layers, model.model.layers):
        for index, layer in enumerate(layers):
            if reentrant:
                wrapped = wrappers.checkpoint_wrapper(layer, wrappers.CheckpointImpl.REENTRANT)
            else:
                wrapped = wrappers.checkpoint_wrapper(layer, checkpoint_fn=_with_positional_mask)
            layers[index] = wrappers.offload_wrapper(wrapped)
    assert_unpadded(stock, model, report, batch_of("left", device), 9)


class PassingReturnDict(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels, **options):
        logits = self.lm_head(self.model(input_ids, attention_mask, **options)[0])
        return transformers.utils.ModelOutput(loss=self.loss_function(logits, labels, self.vocab_size), logits=logits)


def test_a_backbone_that_is_asked_for_a_tuple(device):
    model = model_on(device)
    model.__class__ = PassingReturnDict
    stock, model, report = twins(model)
    batch = batch_of("right", device)
    assert_like_stock(model, stock, lambda each: {"loss": each(**batch, return_dict=False)[0]})
    assert_fell_back(report, "its backbone got other inputs", 1, "unpad")


@pytest.mark.parametrize("output", ["logits", "router_logits"])
def test_a_gradient_at_a_dropped_token_stops_the_program(output, device):
    _, model, _ = patched(device, "sinks", unpad=True)
    batch = batch_of("right", device) | {"output_router_logits": True}
    for weights in (batch["attention_mask"], None):
        value = model(**batch)[output]
        value = (value if output == "logits" else value[0].unflatten(0, (3, 12))).logsumexp(-1)
        if weights is not None:
            (value * weights).sum().backward()
    with pytest.raises(RuntimeError, match="unpad=False"):
        value.sum().backward()


class Mixing(nn.Module):
    def __init__(self, inner, mix):
        super().__init__()
        self.inner, self.mix = inner, mix

    def forward(self, x):
        return self.inner(self.mix(x))


def mixed(mix):
    def change(model):
        model.model.layers[1].mlp = Mixing(model.model.layers[1].mlp, mix)

    return change


class WithLoss(torch.autograd.Function):
    """How routers train on a loss of their own without returning it."""

    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return dy, dy.new_ones(())


class Recording(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.seen = inner, []

    def forward(self, x):
        self.seen.append(x)
        return self.inner(x)


def record(model):
    model.model.layers[1].mlp = Recording(model.model.layers[1].mlp)


def make_rope_dynamic(model):
    model.config.rope_parameters |= {"rope_type": "dynamic", "factor": 4.0}
    model.config.max_position_embeddings = 4
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(model.device)


# reason: what is done to the model after patching
OBSTACLES = {
    "affect a token outside attention": mixed(lambda x: x + torch.cat([0 * x[:, :1], x[:, :-1]], 1)),
    "it uses `arange`": mixed(lambda x: x * (1 + torch.arange(x.shape[1], device=x.device)[:, None] // 10)),
    "it uses `max`": make_rope_dynamic,
    "it pools its tokens": mixed(lambda x: WithLoss.apply(x, x.square().mean())),
    "its embedding counts": lambda model: setattr(model.model.embed_tokens, "scale_grad_by_freq", True),
    "keeps a tensor": record,
    "a hook would see": lambda model: model.model.norm.register_forward_hook(lambda _, args, y: y - y.mean(1, True)),
    "its forward replaced": lambda model: setattr(model.model.layers[0].mlp, "forward", lambda x: x.flip(1)),
    "frozen": lambda model: model.model.requires_grad_(False),
    "would not give zeros": lambda model: setattr(model.lm_head, "bias", nn.Parameter(model.lm_head.weight[:, 0] * 1)),
    "its config asks for hidden states": lambda model: setattr(model.config, "output_hidden_states", True),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_it_stands_aside(reason, device):
    stock, model, report = patched(device, unpad=True)
    batch = batch_of("left", device)
    results(model, batch)
    for each in (stock, model):
        OBSTACLES[reason](each)
    report.calls["unpad"].fused -= 1
    assert_like_stock(model, stock, batch)
    assert_fell_back(report, reason, 1, "unpad")


class WithExtras(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels, **options):
        hidden = self.model(input_ids, attention_mask, **options).last_hidden_state
        logits = self.lm_head(hidden)
        loss, extras = self.loss_function(logits, labels, self.vocab_size), {}
        if self.extra == "z-loss":
            loss = loss + 1e-5 * logits.logsumexp(-1).square().mean()
        elif self.extra == "penalty":
            loss = loss + 1e-4 * hidden.square().mean()
        elif self.extra == "masked penalty":
            loss = loss + (hidden.square().mean(-1) * attention_mask).mean()
        elif self.extra == "output":
            extras["pooled"] = hidden.mean(1)
        elif self.extra == "statistic":
            self.statistic = hidden.square().mean().item()
        return transformers.utils.ModelOutput(loss=loss, logits=logits, **extras)


@pytest.mark.parametrize("extra", ["z-loss", "penalty", "output", "statistic"])
def test_a_subclass_that_reads_its_pads(extra, device):
    model = model_on(device)
    model.__class__, model.extra = WithExtras, "masked penalty"
    stock, model, report = twins(model)
    batch = batch_of("right", device)
    assert_unpadded(stock, model, report, batch, 12)
    stock.extra = model.extra = extra
    assert_like_stock(model, stock, batch)
    assert counts(report, "unpad") == (1, 1) and "reads the dropped tokens" in str(report)


def test_text_after_images_and_with_only_the_vision_tower_and_head_trained():
    stock, model, report = twins(tiny_model(transformers.Qwen2VLForConditionalGeneration))
    for each in (stock, model):
        each(**image_batch(each))
    batch = laid_out(text_batch(model), "right")
    assert_unpadded(stock, model, report, batch, 5)
    for each in (stock, model):
        each.model.language_model.requires_grad_(False)
    assert_like_stock(model, stock, batch)
    assert "frozen" in str(report)


class Logging(Recording):
    def __init__(self, inner):
        super().__init__(inner)
        self.log = collections.defaultdict(list, recent=collections.deque())

    def forward(self, x):
        self.log["recent"].append(x)
        self.log["all"].append(x)
        return super().forward(x)


def test_the_probe_adds_nothing_to_a_modules_containers():
    model = model_on("cpu")
    model.model.layers[1].mlp = mlp = Logging(model.model.layers[1].mlp)
    fusedops.patch(model)
    assert not mlp.seen and mlp.log == {"recent": collections.deque()}


class Hooked(Mixing):
    """As PEFT's OSF layers, which project their gradients."""

    def __init__(self, inner):
        super().__init__(inner, torch.clone)
        self.handle = inner.up_proj.weight.register_hook(torch.neg)

    def __del__(self):
        self.handle.remove()


def test_the_probe_runs_no_modules_finaliser(device):
    _, model, report = patched(device, unpad=True)
    model.model.layers[1].mlp = Hooked(model.model.layers[1].mlp)
    results(model, batch_of("right", device))
    gc.collect()
    assert model.model.layers[1].mlp.inner.up_proj.weight._backward_hooks
    assert_fell_back(report, "`__del__`", 1, "unpad")


def test_a_mixer_that_is_not_patched_keeps_its_padding_and_patch_says_so(device):
    model = tiny("lfm2", device, model_on(device).dtype, layer_types=["conv", "full_attention"])
    stock, model, report = twins(model, strict=True, delta_rule=False)
    assert "unpad" in [block.kind for block in report.left]
    assert_like_stock(model, stock, batch_of("left", device))
    assert counts(report, "unpad") == (0, 1) and report.calls["attention"].fused


def test_other_calls_keep_every_position(device):
    stock, model, report = patched(device, unpad=True)
    batch = batch_of("left", device)
    assert_like_stock(model, stock, batch | {"output_hidden_states": True})
    assert_like_stock(model, stock, lambda each: {"logits": each(**batch | {"labels": None}).logits})
    assert_like_stock(model.eval(), stock.eval(), batch)
    assert_fell_back(report, "`output_hidden_states`", 1, "unpad")
    assert "unpad" not in fusedops.patch(model, attention=False).calls
