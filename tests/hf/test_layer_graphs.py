"""`patch(graphs=True)`: replayed layers give the stock results, and a call that is unsafe to replay runs eagerly."""

import contextlib
import copy
import gc
import random
import weakref

import pytest
import torch
import transformers

import fusedops
from fusedops.hf.graphs import batch, patch, pool
from tests.support import adapters
from tests.support.graphs import CpuPool

from .models import LAYERS, VOCAB, assert_as_accurate, assert_same, gradients, pickled, tiny, tiny_moe


@pytest.fixture(autouse=True)
def _graphs_on_the_cpu(request, monkeypatch):
    if request.node.get_closest_marker("cuda") is None:
        monkeypatch.setattr(pool, "Pool", CpuPool)


def inputs(device, shape=(2, 12), kind="full", seed=0):
    ids = torch.randint(3, VOCAB, shape, generator=torch.Generator().manual_seed(seed))
    given, places = {"input_ids": ids, "labels": ids}, torch.arange(shape[1]).expand(shape)
    if kind == "padded":
        mask = places < shape[1] - 3 * torch.arange(shape[0])[:, None]
        given |= {"attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    if kind == "packed":
        given["position_ids"] = places % (5 + seed)
    return {name: each.to(device) for name, each in given.items()} | {"use_cache": False}


def step(model, **options):
    loss = model(**inputs(model.device, **options)).loss
    loss.backward()
    return loss.detach()


class Trio:
    """A model with graphs, its stock twin, and on a GPU, where attention needs 16 bits, a twin in fp32."""

    def __init__(self, device, build=tiny, prepare=lambda model: model, dtype=None, **options):
        model = build(device=device, dtype=dtype or (torch.float32 if device == "cpu" else torch.bfloat16), **options)
        self.stock, self.model = prepare(copy.deepcopy(model)), prepare(copy.deepcopy(model))
        self.exact = prepare(model.float()) if device == "cuda" or dtype else None
        self.report = fusedops.patch(self.model, graphs=True)
        self.counter = self.report.calls["graphs"]

    def each(self):
        return [each for each in (self.model, self.stock, self.exact) if each is not None]

    def warm(self, **options):
        """The first call looks at the layers, the second meets the size, and the third captures it."""
        for _ in range(4):
            step(self.model, **options)
        assert self.counter.captured, self.report
        return self

    def check(self, run, replays=LAYERS):
        results, before = [], self.counter.fused
        for model in self.each():
            model.zero_grad()
            torch.manual_seed(2)
            results.append({"result": run(model), **gradients(model)})
        assert_same(*results) if self.exact is None else assert_as_accurate(*results, torch.bfloat16)
        assert self.counter.fused - before == replays, self.report


def checkpointed(reentrant):
    return lambda model: adapters.checkpointed(reentrant, model) or model


MODELS = {
    "llama": {},
    "qwen3": {"model_type": "qwen3"},
    "windows and eager attention": {"model_type": "gemma2", "sliding_window": 4, "attn_implementation": "eager"},
    "checkpointed": {"prepare": checkpointed(False)},
    "reentrant": {"prepare": checkpointed(True)},
    "lora": {"prepare": adapters.adapted},
}


@pytest.mark.parametrize("name", MODELS)
def test_batches_of_any_shape_share_a_graph(name, device):
    trio = Trio(device, **MODELS[name]).warm()
    for seed, kind in enumerate(("full", "padded", "packed")):
        trio.warm(kind=kind)
        captured = trio.counter.captured
        for shape in ((3, 17), (2, 9)):
            trio.check(lambda model: step(model, shape=shape, kind=kind, seed=seed))  # noqa: B023
        assert trio.counter.captured == captured


@pytest.mark.cuda
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_experts(model_type):
    model = tiny_moe(model_type, "cuda", torch.bfloat16)
    eager = copy.deepcopy(model)
    report, _ = fusedops.patch(model, graphs=True), fusedops.patch(eager)
    for seed in range(5):
        for each in (model, eager):
            each.zero_grad()
            step(each, shape=(1, 128), seed=seed)  # With no token added, both route alike.
        torch.testing.assert_close(gradients(model), gradients(eager), atol=2e-3, rtol=2e-2)
    assert report.calls["graphs"].fused >= 2 * LAYERS, str(report)


@pytest.mark.parametrize("name", ["llama", "checkpointed"])
def test_sizes_take_turns_and_gradients_accumulate(name, device):
    trio, shapes = Trio(device, **MODELS[name]), [(2, 12), (5, 40), (2, 12), (4, 64)]
    for shape in shapes[:2]:
        trio.warm(shape=shape)
    trio.check(lambda model: sum(step(model, shape=each, seed=sum(each)) for each in shapes), 4 * LAYERS)
    assert trio.counter.captured == 2 * LAYERS


def test_training_reaches_the_graphs_and_outputs_keep_their_values(device):
    trio = Trio(device).warm()

    def train(model):
        optimizer, outputs = torch.optim.SGD(model.parameters(), 0.05), []
        for seed in range(3):
            optimizer.zero_grad()
            outputs.append(model(**inputs(device, seed=seed), num_items_in_batch=torch.tensor(20 + seed)))
            outputs[-1].loss.backward()
            optimizer.step()
        return torch.stack([each.logits for each in outputs]).detach()

    trio.warm().check(train, 2 * LAYERS)  # `num_items_in_batch` makes a new mode.


def test_autocast(device):
    trio = Trio(device, dtype=torch.float32)

    def mixed(model):
        with torch.autocast(device, torch.bfloat16, enabled=model is not trio.exact):
            loss = model(**inputs(device)).loss
        loss.backward()
        with torch.no_grad():
            model.model.layers[0].mlp.up_proj.weight.mul_(1.25)  # A cast that a graph had kept would miss this.
        return loss.detach()

    for replays in (0, 0, LAYERS, LAYERS):
        trio.check(mixed, replays)


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("four_bit", [False, True])
def test_dropout_draws_as_without_graphs(checkpoints, four_bit, device):
    def build():
        torch.manual_seed(0)
        model = tiny(device=device, dtype=torch.float32 if device == "cpu" else torch.bfloat16)
        model = adapters.adapted(adapters.quantised(model) if four_bit else model, lora_dropout=0.4)
        return checkpointed(False)(model) if checkpoints else model

    model, eager, losses = build(), build(), []
    report, _ = fusedops.patch(model, graphs=True), fusedops.patch(eager)
    for each in (model, eager):
        torch.manual_seed(3)
        losses.append(torch.stack([step(each) for _ in range(6)]))
    assert report.calls["graphs"].fused >= 3 * LAYERS and not report.joins.reasons.keys() - {"lora", "four_bit"}, report
    assert len(losses[0].unique()) == 6
    torch.testing.assert_close(*losses, atol=0, rtol=2e-3)
    for name, expected in gradients(eager).items():
        assert (gradients(model)[name] - expected).norm() < 0.03 * expected.norm(), name


def test_a_second_forward_before_backward_runs_eagerly(device):
    def both(model):
        loss = sum(model(**inputs(device, seed=seed)).loss for seed in (1, 2))
        loss.backward()
        return loss.detach()

    (trio := Trio(device).warm()).check(both)
    assert trio.counter.reasons[patch.WAITING] == LAYERS


@pytest.mark.parametrize("name", ["llama", "lora"])
def test_a_forward_that_is_dropped_frees_the_graphs(name, device):
    trio = Trio(device, **MODELS[name])
    for _ in range(4):
        trio.model(**inputs(device, seed=5))
    trio.model.load_state_dict(trio.stock.state_dict())
    trio.check(step)


@pytest.mark.parametrize("name", ["llama", "checkpointed"])
def test_a_second_backward_after_another_step(name, device):
    def twice(model):
        loss = model(**inputs(device, seed=1)).loss
        loss.backward(retain_graph=True)
        step(model, shape=(3, 9), seed=2)
        loss.backward()
        return loss.detach()

    Trio(device, **MODELS[name]).warm().check(twice, 2 * LAYERS)


def test_a_second_backward_after_a_change_raises():
    model = Trio("cpu").warm().model
    loss = model(**inputs("cpu")).loss
    loss.backward(retain_graph=True)
    CHANGES["a setting"](model)
    with pytest.raises(RuntimeError, match="have changed since its forward"):
        loss.backward()


def test_weights_that_move_before_backward(device):
    def moving(model):
        loss = model(**inputs(device)).loss
        for each in model.parameters():
            old, each.data = each.data, each.data.clone()
            if model is trio.model and each.ndim > 1 and each.shape[0] != VOCAB:
                old.zero_()
        loss.backward()
        return loss.detach()

    (trio := Trio(device).warm()).check(moving)


def test_a_write_to_a_weight_before_backward_raises():
    model = Trio("cpu").warm().model
    loss = model(**inputs("cpu")).loss
    model.model.layers[0].mlp.up_proj.weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def up_proj(model):
    return model.model.layers[1].mlp.up_proj


CHANGES = {
    "new data": lambda model: setattr(up_proj(model).weight, "data", up_proj(model).weight.data * 2),
    "a new parameter": lambda model: setattr(up_proj(model), "weight", torch.nn.Parameter(up_proj(model).weight * 2)),
    "transposed": lambda model: setattr(weight := model.model.layers[1].self_attn.o_proj.weight, "data", weight.data.T),
    "frozen": lambda model: up_proj(model).requires_grad_(False),
    "a setting": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 0.9),
    "another activation": lambda model: setattr(model.model.layers[1].mlp, "act_fn", torch.nn.Tanh()),
    "a hook": lambda model: up_proj(model).register_forward_hook(lambda module, x, y: 2 * y),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_changes(change, device):
    trio = Trio(device).warm()
    for each in trio.each():
        CHANGES[change](each)
    trio.check(step, LAYERS - 1)
    for _ in range(4):
        step(trio.model)
    trio.check(step, LAYERS * (change != "a hook"))


def test_code_that_changes(monkeypatch):
    trio, llama = Trio("cpu").warm(), transformers.models.llama.modeling_llama
    monkeypatch.setattr(llama, "rotate_half", lambda x: x.flip(-1))
    trio.check(step, 0)


def test_an_adapter_that_is_switched_off_for_a_reference(device):
    def preference(model):
        loss = model(**inputs(device)).loss
        with torch.no_grad(), model.disable_adapter():
            reference = model(**inputs(device)).loss
        (loss * reference).backward()
        return torch.stack([loss.detach(), reference])

    trio = Trio(device, **MODELS["lora"]).warm()
    for _ in range(2):
        trio.check(preference)


def test_checkpointing_that_is_switched_off_and_on():
    trio = Trio("cpu", **MODELS["checkpointed"]).warm()
    trio.model.gradient_checkpointing_disable()
    trio.model.gradient_checkpointing_enable({"use_reentrant": False})
    trio.check(step)


def activated_by(kind):
    def prepare(model):
        for layer in model.model.layers:
            layer.mlp.act_fn = kind()
        return model

    return prepare


@pytest.mark.parametrize("place", ["class", "closure"])
def test_a_value_that_changes_outside_the_layer(place):
    factors = [1.0]

    class Scaled(torch.nn.Module):
        factor = 1.0

        def __init__(self):
            super().__init__()
            self.function = lambda x: x * factors[0]

        def forward(self, x):
            return self.function(x) * self.factor

    trio = Trio("cpu", prepare=activated_by(Scaled)).warm()
    Scaled.factor, factors[0] = (2.0, 1.0) if place == "class" else (1.0, 2.0)
    trio.check(step, 0)


def test_a_layer_that_draws_in_python_is_never_replayed():
    class Skipped(torch.nn.Module):
        def forward(self, x):
            return x * (random.random() > 1e-9)

    trio = Trio("cpu", prepare=activated_by(Skipped))
    for _ in range(3):
        trio.check(step, 0)
    assert "it depends on random" in str(trio.report)


def test_a_layer_that_checkpoints_its_own_dropout_is_never_replayed():
    class Recomputed(torch.nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self[0], x, use_reentrant=False)

    trio = Trio("cpu", prepare=activated_by(lambda: Recomputed(torch.nn.Dropout(0.3))))
    for _ in range(3):
        trio.check(step, 0)


def test_a_layer_that_divides_by_zero_tokens_is_never_replayed():
    trio = Trio("cpu", rms_norm_eps=0.0)
    for _ in range(3):
        trio.check(step, 0)
    assert "NaNs" in str(trio.report)


def test_the_hook_of_an_unused_weight_is_not_called():
    trio = Trio("cpu")
    unused = trio.model.model.layers[0].unused = torch.nn.Parameter(torch.ones(3))
    unused.register_hook(lambda gradient: gradient.clamp(-1, 1))
    trio.warm().check(step)


def with_a_counter(model):
    """As a router that counts its tokens."""
    for layer in model.model.layers:
        layer.mlp.act_fn = Counting(model.device)
    return model


class Counting(torch.nn.SiLU):
    def __init__(self, device):
        super().__init__()
        self.register_buffer("calls", torch.zeros((), device=device))

    def forward(self, x):
        self.calls.add_(1)
        return super().forward(x)


@pytest.mark.parametrize(
    ("reason", "options", "context"),
    [
        ("pass use_cache=False", {"use_cache": True}, contextlib.nullcontext),
        ("hooks", {"output_hidden_states": True}, contextlib.nullcontext),
        ("hooks on saved tensors", {}, torch.autograd.graph.save_on_cpu),
        ("its mask is dense", {"attention_mask": torch.ones(2, 1, 12, 12).tril().bool()}, contextlib.nullcontext),
    ],
)
def test_calls_that_run_eagerly(reason, options, context):
    def run(model):
        with context():
            loss = model(**inputs("cpu") | options).loss
        loss.backward()
        return loss.detach()

    trio = Trio("cpu")
    for _ in range(4):
        trio.check(run, 0)
    assert reason in str(trio.report)


def test_a_layer_that_writes_to_a_buffer_is_never_replayed():
    trio = Trio("cpu", prepare=with_a_counter)
    for _ in range(4):
        trio.check(step, 0)
    assert trio.model.model.layers[0].mlp.act_fn.calls == 4


@pytest.mark.cuda
def test_a_layer_that_waits_for_the_gpu_is_never_replayed():
    model = tiny_moe("mixtral", "cuda", torch.bfloat16)
    report = fusedops.patch(model, moe=False, graphs=True)
    for _ in range(4):
        assert step(model).isfinite()
    assert not report.calls["graphs"].fused and torch.rand(1, device="cuda") < 1, str(report)
    assert "not on a GPU" not in str(report)


def test_the_graphs_are_bounded(monkeypatch):
    assert len({batch.rounded_size(tokens) for tokens in range(1, batch.MOST_TOKENS + 1)}) == 20
    assert all(0 <= batch.rounded_size(tokens) - tokens < max(128, tokens / 4) for tokens in range(1, 8193))
    monkeypatch.setattr(patch, "MOST_KINDS", 1)
    trio = Trio("cpu").warm()
    for _ in range(3):
        trio.check(lambda model: step(model, shape=(5, 40)), 0)
    assert trio.counter.captured == LAYERS and "other sizes and modes" in str(trio.report)


@pytest.mark.cuda
def test_sizes_share_their_memory():
    model = tiny(device="cuda", dtype=torch.bfloat16, hidden_size=512, intermediate_size=4096, num_hidden_layers=4)
    report, held = fusedops.patch(model, graphs=True), []
    for rows in (32, 28, 24, 20):
        for _ in range(4):
            step(model, shape=(rows, 64))
        segments = torch.cuda.memory_snapshot()
        held.append(sum(each["total_size"] for each in segments if any(each["segment_pool_id"])))
    assert report.calls["graphs"].captured == 16 and held[-1] - held[0] < 0.5 * held[0], held


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_has_graphs_of_its_own(duplicate, device):
    trio = Trio(device).warm()
    original, trio.model = trio.model, duplicate(trio.model)
    trio.counter = trio.model._fusedops_patch.stages[-2].counter
    for each in original.parameters():
        each.detach().zero_()
    trio.warm().check(step)


def test_the_graphs_go_with_the_model(device):
    trio = Trio(device).warm()
    weight = weakref.ref(up_proj(trio.model).weight)
    del trio
    gc.collect()
    assert weight() is None


def test_graphs_need_unpadding():
    with pytest.raises(ValueError, match="graphs=True needs attention and unpad"):
        fusedops.patch(tiny(), unpad=False, graphs=True)
