"""The fused loss inside wrappers and the compiler."""

import copy
import inspect

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fusedops
from fusedops.hf.core.patch import patch_of

from .models import LOSS_ONLY, assert_same, gradients, losses, pickled, small, tiny_config, tokens, train_step, twins


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    accelerate.state.AcceleratorState._reset_state(True)


@pytest.fixture
def one_rank(device):
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(device, (1,))
    dist.destroy_process_group()


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("patch_first", [False, True])
def test_accelerates_mixed_precision(patch_first, accelerator):
    model = small()
    stock = accelerator.prepare(copy.deepcopy(model))
    report = fusedops.patch(model, **LOSS_ONLY) if patch_first else None
    model = accelerator.prepare(model)
    report = report or fusedops.patch(model, **LOSS_ONLY)
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    ours, expected = (each(tokens(), labels=tokens()) for each in (model, stock))
    assert (losses(report), ours.logits.dtype) == ((1, 0, 0), torch.float32)
    assert torch.equal(ours.logits, expected.logits)
    report = fusedops.patch(model, **LOSS_ONLY)
    assert_same({"loss": train_step(model)["loss"]}, {"loss": expected.loss})
    fusedops.unpatch(model)
    assert_same(train_step(model), train_step(stock))
    assert losses(report) == (1, 0, 0)


@pytest.mark.parametrize("patch_first", [False, True])
def test_accelerate_takes_its_mixed_precision_off(patch_first, accelerator):
    model = small()
    expected = train_step(model)
    for action in (accelerator.prepare, fusedops.patch)[:: -1 if patch_first else 1]:
        action(model)
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert_same(train_step(model), expected)
    report = fusedops.patch(model, strict=True)
    assert_same(train_step(model), expected)
    assert losses(report) == (1, 0, 0)


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("offload", [False, True])
def test_device_hooks(offload, patch_first, device):
    model = small(device=device)
    expected = model(tokens(device), labels=tokens(device))
    report = fusedops.patch(model, **LOSS_ONLY) if patch_first else None
    if offload:
        accelerate.cpu_offload(model, torch.device(device))
    else:
        for module in (model, model.lm_head):
            hook = accelerate.hooks.AlignDevicesHook(torch.device(device), io_same_device=True)
            accelerate.hooks.add_hook_to_module(module, hook)
    report = report or fusedops.patch(model, **LOSS_ONLY)
    ours = model(tokens(device), labels=tokens(device))
    assert losses(report) == (1, 0, int(offload))
    assert_same(*({"loss": each.loss, "logits": each.logits} for each in (ours, expected)))


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    ("options", "built"),
    [
        ({"target_modules": ["q_proj"]}, 0),
        ({"target_modules": ["q_proj", "lm_head"]}, 0),
        ({"target_modules": ["q_proj", "lm_head"], "use_dora": True}, 1),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, 0),
    ],
)
def test_lora(options, built, patch_first, device):
    def adapt(model):
        torch.manual_seed(4)
        return peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", r=4, init_lora_weights=False, **options))

    model = small(device=device)
    stock = adapt(copy.deepcopy(model))
    report = fusedops.patch(model, **LOSS_ONLY) if patch_first else None
    model = adapt(model)
    report = report or fusedops.patch(model, **LOSS_ONLY)
    assert_same(train_step(model, device), train_step(stock, device))
    assert (report.counts["loss"], *losses(report)) == (1, 1, 0, built)
    ids = tokens(device)
    with model.disable_adapter(), stock.disable_adapter():
        assert_same(*({"loss": each(ids, labels=ids).loss} for each in (model, stock)))
    assert losses(report) == (2, 0, built)


def test_vision_language_model(device):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision, image_size=8, patch_size=4),
        text_config=tiny_config("llama", num_hidden_layers=1),
        image_token_index=1,
    )
    stock, model, report = twins(transformers.LlavaForConditionalGeneration(config).to(device), **LOSS_ONLY)
    ids = tokens(device)
    ids[:, :4] = 1
    inputs = {"input_ids": ids, "pixel_values": torch.randn(2, 3, 8, 8, device=device)}
    assert_same(train_step(model, device, **inputs), train_step(stock, device, **inputs))
    assert (report.counts["loss"], *losses(report)) == (1, 1, 0, 0)


class Outer(transformers.LlamaForCausalLM):
    def get_output_embeddings(self):
        return self.language_model.lm_head if hasattr(self, "language_model") else None

    def forward(self, input_ids, labels=None, use_cache=False, pass_on=False):
        output = self.language_model(input_ids, labels=labels if pass_on else None)
        return (output.loss if pass_on else self.loss_function(output.logits, labels, self.config.vocab_size),)


@pytest.mark.parametrize("pass_on", [False, True])
def test_a_language_model_within_another(pass_on, device):
    model = Outer(small().config)
    model.language_model = small()
    stock, model, report = twins(model.to(device), **LOSS_ONLY)
    assert_same(train_step(model, device, pass_on=pass_on), train_step(stock, device, pass_on=pass_on))
    assert (report.counts["loss"], *losses(report)) == (1, 1, 0, 0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_copies_fuse_their_own_loss(duplicate, device):
    stock, model, report = twins(small(device=device), **LOSS_ONLY, strict=True)
    clone = duplicate(model)
    model.lm_head.weight.detach().zero_()
    del model
    assert_same(train_step(clone, device), train_step(stock, device))
    counter = patch_of(clone).counter
    assert (losses(report), counter.fused, counter.built.total()) == ((0, 0, 0), 1, 0)
    fusedops.unpatch(clone)
    assert not {"forward", "_loss_function"} & vars(clone).keys()


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"static_graph": True}])
def test_ddp(options, one_rank, device):
    stock, model, report = twins(small("gemma2", device), **LOSS_ONLY)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, **options)
    for _ in range(2):
        train_step(wrapped, device)
        train_step(stock, device)
        assert_same(gradients(model), gradients(stock))
    assert losses(report) == (2, 0, 0)


@pytest.mark.parametrize("own_unit", [False, True])
def test_fsdp2(own_unit, one_rank, device):
    stock, model, report = twins(small("granite", device, logits_scaling=2.0), **LOSS_ONLY)
    for module in (*model.model.layers, *[model.lm_head] * own_unit, model):
        fully_shard(module, mesh=one_rank, reshard_after_forward=True, mp_policy=MixedPrecisionPolicy())
    ids = tokens(device)
    for auxiliary in (False, True):
        outputs = []
        for each in (stock, model):
            each.zero_grad()
            outputs.append(output := each(ids, labels=ids, use_cache=False))
            (output.loss + output.logits.square().mean() if auxiliary else output.loss).backward()
        assert losses(report) == (1 + auxiliary, 0, 2 * auxiliary)
        assert_same({name: each.full_tensor() for name, each in gradients(model).items()}, gradients(stock))
        assert_same({"logits": outputs[1].logits}, {"logits": outputs[0].logits})
    with torch.no_grad():
        output = model(ids, labels=ids)
    assert_same({"loss": output.loss}, {"loss": outputs[0].loss})
    torch.optim.AdamW(model.parameters(), fused=True).step()
    assert_same({"logits": output.logits}, {"logits": outputs[0].logits})


def test_compiled_model_keeps_the_loss_fused(compiler, device):
    stock, model, report = twins(small("granite", device, logits_scaling=2.0), **LOSS_ONLY, strict=True)
    graphs = []
    model.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    for _ in range(2):
        assert_same(train_step(model, device), train_step(stock, device))
    assert (len(graphs), losses(report)) == (1, (2, 0, 0))


@pytest.mark.parametrize("labelled", [False, True])
def test_export(labelled):
    stock, model, _ = twins(small(use_cache=False).eval())
    ids = torch.arange(16).view(2, 8)
    options = {"labels": ids} if labelled else {}
    exported = torch.export.export(model, (ids,), options).module()
    torch.testing.assert_close(exported(ids, **options)[0], stock(ids, **options)[0])
