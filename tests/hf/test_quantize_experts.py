"""Unpatched models with 4-bit experts, against dense twins that hold the decoded values."""

import copy
import gc
import io
import pickle
import weakref
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import distributed, nn

import fusedops
from fusedops.arrays.torch import backend_of
from fusedops.nn import four_bit
from fusedops.nn.four_bit import FourBitTensor
from fusedops.ops.four_bit import decoded, encoded
from tests.distributed.ranks import only_rank

from .models import LAYERS, TRANSFORMERS_4, assert_same, pickled, step, tiny, tiny_moe, tokens

pytestmark = pytest.mark.skipif(TRANSFORMERS_4, reason="its experts are lists of nn.Linear")

STACKED = ("experts.gate_up_proj", "experts.down_proj")


def rounded(values):
    return decoded(backend_of(values), encoded(backend_of(values), values.detach()))


def experts(model):
    return [weight for name, weight in model.named_parameters() if weight.ndim == 3 and name.endswith("_proj")]


def in_four_bits(model):
    return [type(weight) for weight in experts(model)] == [FourBitTensor] * 2 * LAYERS


def pair(device="cpu", model_type="qwen3_moe", dtype=torch.float32, **changes):
    """A model that was quantised from the CPU, and its dense twin."""
    model = tiny_moe(model_type, "cpu", dtype, attn_implementation="eager", **changes)
    dense = copy.deepcopy(model).to(device)
    for weight in experts(dense):
        weight.requires_grad_(False).copy_(rounded(weight))
    assert fusedops.quantize_experts(model, device) is model and in_four_bits(model)
    return model, dense


def adapted(model, **options):
    torch.manual_seed(3)
    targets = {"target_modules": ["q_proj"], "target_parameters": list(STACKED)}
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets, **options))


def assert_same_step(model, dense, device):
    """A GPU's atomic sums do not give the same bits twice."""
    ours, expected = step(model, device), step(dense, device)
    assert_same(ours, expected)
    assert device != "cpu" or all(torch.equal(ours[name], expected[name]) for name in expected)


def assert_same_state(state, expected):
    assert state.keys() == expected.keys()
    for name, value in state.items():
        assert value.dtype == expected[name].dtype and torch.equal(value.cpu(), expected[name].cpu()), name


def weight_and_values(device, dtype=torch.bfloat16):
    values = torch.randn(3, 7, 11).to(device, dtype)  # Experts begin inside blocks, and inside bytes.
    return nn.Parameter(FourBitTensor.quantize(values), requires_grad=False), rounded(values)


@pytest.fixture
def decodes(monkeypatch):
    """The size of each."""
    sizes = []
    monkeypatch.setattr(
        four_bit, "decoded", lambda backend, part: sizes.append(part.shape[0]) or decoded(backend, part)
    )
    return sizes


@pytest.fixture
def one_rank(device):
    with only_rank("gloo" if device == "cpu" else "nccl"):
        yield


@pytest.mark.parametrize("with_adapter", [False, True])
@pytest.mark.parametrize(
    ("model_type", "implementation"),
    [
        *(("qwen3_moe", each) for each in ("eager", "grouped_mm", "batched_mm")),
        ("gpt_oss", "eager"),
        ("llama4_text", None),
    ],
)
def test_training_matches_the_dense_model(model_type, implementation, with_adapter, device):
    model, dense = pair(device, model_type, experts_implementation=implementation or "eager")
    if with_adapter:
        model, dense = adapted(model), adapted(dense)
    assert_same_step(model, dense, device)
    assert in_four_bits(model) and {each.device.type for each in model.parameters()} == {device}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_inference_in_bf16(implementation, mode, device):
    models = [adapted(each) for each in pair(device, dtype=torch.bfloat16, experts_implementation=implementation)]
    with mode():
        assert_same(*({"logits": each(tokens(device)).logits.float()} for each in models))
        with models[0].disable_adapter(), models[1].disable_adapter():
            assert_same(*({"logits": each(tokens(device)).logits.float()} for each in models))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "llama4_text"])
def test_beneath_adapters_and_twice(model_type, device):
    model = adapted(tiny_moe(model_type, attn_implementation="eager"))
    dense, originals = copy.deepcopy(model), [weakref.ref(each) for each in experts(model)]
    for weight in experts(dense):
        weight.copy_(rounded(weight))
    weights = experts(fusedops.quantize_experts(model))
    assert not any(each() is not None for each in originals)
    fusedops.quantize_experts(model, device)
    assert in_four_bits(model) and all(a is b for a, b in zip(weights, experts(model), strict=True))
    for each in (model, dense.to(device)):
        each.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_step(model, dense, device)


def test_ties_and_modules_to_save_are_kept():
    model = tiny_moe("qwen3_moe")
    first, second = (layer.mlp.experts for layer in model.model.layers)
    second.down_proj = first.down_proj
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["experts"]))
    fusedops.quantize_experts(model)
    assert type(first.down_proj) is FourBitTensor and first.down_proj is second.down_proj
    assert sum(each.requires_grad for each in experts(model)) == 2 * LAYERS


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_reads(mode, device, decodes):
    weight, values = weight_and_values(device)
    reads = [
        *(lambda w: w, lambda w: w[1], lambda w: w[2, 3:, ::2], lambda w: w.mT, lambda w: w.mT.reshape(-1)),
        *(lambda w: w[3:], lambda w: w[[2, 0]], lambda w: w.unbind(1)[4], lambda w: w.double(), lambda w: w[1, 2, 3]),
        *(lambda w: torch.cat([w, w]), lambda w: w[:1].expand(2, 7, 11), lambda w: torch.zeros_like(w).add_(w)),
    ]
    with mode():
        for read in reads:
            assert torch.equal(read(weight), read(values)) and read(weight).tolist() == read(values).tolist()
        decodes.clear()
        weight[2].sum()
    assert len(decodes) == 1 and decodes[0] < 7 * 11 + 64


def test_copies_stay_in_four_bits_and_are_independent(device):
    weight, values = weight_and_values(device)
    copies = [weight.clone(), copy.deepcopy(weight), pickled(weight), weight.to("cpu", copy=True).to(device)]
    copies.append(weight.float().bfloat16())
    aliases, view = [weight, weight.detach(), weight.data], weight[1]
    weight.copy_(2 * values)
    for each, expected in [*((each, values) for each in copies), *((each, 2 * values) for each in aliases)]:
        assert type(each) is FourBitTensor and torch.equal(decoded(backend_of(values), each.four_bit), expected)
    assert torch.equal(view, 2 * values[1])
    assert [isinstance(each, nn.Parameter) for each in copies[:3]] == [False, True, True]


@pytest.mark.parametrize("convert", [nn.Module.float, peft.prepare_model_for_kbit_training])
def test_a_model_moves_and_changes_dtype(convert, device):
    model, _ = pair(device, dtype=torch.bfloat16)
    model = pickled(copy.deepcopy(convert(model.cpu()).to(device)))
    assert in_four_bits(model)
    for weight in experts(model):
        assert (weight.four_bit.shape, weight.four_bit.dtype) == (weight.shape, torch.float32)
        assert (weight.dtype, weight.device.type, weight.four_bit.codes.device) == (
            torch.float32,
            device,
            weight.device,
        )
    assert model(tokens(device)).logits.isfinite().all()

    state, other = model.state_dict(), tiny_moe("qwen3_moe", device)
    model.load_state_dict(other.state_dict())  # Its scales need fp32.
    assert all(torch.equal(a, rounded(b)) for a, b in zip(experts(model), experts(other), strict=True))
    assert_same_state(state, dict(model.named_parameters()))


WRITES = {
    "add_": lambda w: w.add_(1),
    "data": lambda w: w.data.mul_(2),
    "one expert": lambda w: w[0].copy_(w[1]),
    "setitem": lambda w: w.__setitem__([0, 2], 0),
    "transposed": lambda w: w.mT.zero_(),
    "out": lambda w: torch.neg(w, out=w),
    "foreach": lambda w: torch._foreach_mul_([w], 2),
    "init": nn.init.normal_,
    "reshape in place": lambda w: w.transpose_(1, 2),
    "assign data": lambda w: setattr(w, "data", w + 1),
    "requires_grad_": lambda w: w.requires_grad_(),
    "requires_grad": lambda w: setattr(w, "requires_grad", True),
    "address": lambda w: w.data_ptr(),
}


@pytest.mark.parametrize("name", WRITES)
def test_other_writes_are_refused(name, device):
    weight, values = weight_and_values(device)
    with pytest.raises(RuntimeError, match=r"4-bit weight.*dequantize\(\)"):
        WRITES[name](weight)
    assert torch.equal(weight, values) and not weight.requires_grad


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("method", ["merge_adapter", "merge_and_unload"])
def test_merging_gives_exact_dense_weights(method, safe_merge, device):
    model, dense = (adapted(each) for each in pair(device))
    before, view = model(tokens(device)).logits, experts(model)[-1][0]  # What refers to a weight must not hinder it.
    with pytest.warns(UserWarning, match="become dense"):
        getattr(model, method)(safe_merge=safe_merge)
    getattr(dense, method)(safe_merge=safe_merge)
    assert {type(each) for each in experts(model)} == {nn.Parameter}
    assert_same_state(model.state_dict(), dense.state_dict())
    assert_same({"logits": model(tokens(device)).logits}, {"logits": before})
    assert view.isfinite().all()


def test_an_adapter_saves_without_decoding_and_loads_on_either_model(device, tmp_path, decodes):
    model, dense = pair(device)
    other, model = copy.deepcopy(model), adapted(model)
    model.save_pretrained(tmp_path)
    assert not decodes
    for base in (dense, other):
        loaded = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True, torch_device=device)
        assert_same_step(model, loaded.train(), device)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_save_pretrained_writes_the_dense_model(model_type, device, tmp_path):
    model, dense = pair(device, model_type, torch.bfloat16)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_same_state(loaded.state_dict(), dense.state_dict())
    assert in_four_bits(model)


def test_a_state_dict_is_saved_dense(device):
    model, dense = pair(device, dtype=torch.bfloat16)
    state, file = model.state_dict(), io.BytesIO()
    torch.save(state, file)
    assert b"fusedops" not in file.getvalue() and b"fusedops" not in pickle.dumps(copy.deepcopy(state))
    assert_same_state(torch.load(io.BytesIO(file.getvalue())), dense.state_dict())
    assert_same_state(safetensors.torch.load(safetensors.torch.save(state)), dense.state_dict())

    name = "model.layers.0.mlp.experts.down_proj"
    with pytest.raises(RuntimeError, match="4-bit weight"):
        state[name].zero_()
    for each in (state, dense.state_dict()):
        each[name].copy_(2 * each[name])
    assert_same_state(dict(model.named_parameters()), dense.state_dict())
    assert_same_state(safetensors.torch.load(safetensors.torch.save(state)), dense.state_dict())


@pytest.mark.cuda
def test_the_gpu_never_holds_all_the_dense_experts(tmp_path):
    model = tiny_moe("qwen3_moe", dtype=torch.bfloat16, num_hidden_layers=8, moe_intermediate_size=1024)
    dense_bytes = sum(each.nbytes for each in experts(model))
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fusedops.quantize_experts(model, "cuda").save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    assert torch.cuda.max_memory_allocated() - before < 0.5 * dense_bytes


@pytest.mark.usefixtures("one_rank")
def test_ddp(device):
    model, dense = (adapted(each) for each in pair(device))
    assert_same_step(*(nn.parallel.DistributedDataParallel(each) for each in (model, dense)), device)
    weight, values = weight_and_values(device)
    distributed.broadcast(weight.view(-1), 0)  # as DDP sends a weight that fills a bucket
    with pytest.raises(RuntimeError, match="4-bit weight"):
        distributed.all_reduce(weight)
    assert in_four_bits(model) and torch.equal(weight, values)


@pytest.mark.usefixtures("one_rank")
def test_fsdp_must_ignore_the_experts(device):
    from torch.distributed.fsdp import fully_shard

    (model, dense), mesh = pair(device), distributed.init_device_mesh(device, (1,))
    with pytest.raises(RuntimeError, match=r"FSDP.*ignored_params"):
        fully_shard(copy.deepcopy(model), mesh=mesh)
    fully_shard(model, mesh=mesh, ignored_params=set(experts(model)))
    assert_same({"loss": step(model, device)["loss"]}, {"loss": step(dense, device)["loss"]})
    with pytest.raises(ValueError, match="DTensor"):
        fusedops.quantize_experts(fully_shard(dense, mesh=mesh))


def test_with_bitsandbytes_linear_layers(device, tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    pair(dtype=torch.bfloat16)[1].save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    options = {"quantization_config": config, "device_map": "cpu", "dtype": torch.bfloat16}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options, experts_implementation="eager")
    model = adapted(fusedops.quantize_experts(model, device)).train()
    assert in_four_bits(model) and any(isinstance(each, bitsandbytes.nn.Params4bit) for each in model.parameters())
    assert {each.device.type for each in model.parameters()} == {device}
    results = step(model, device)
    assert any("experts" in name for name in results) and all(each.isfinite().all() for each in results.values())


REFUSALS = {
    "float64": lambda last: last.double(),
    "offloaded or on the meta device": lambda last: last.to("meta"),
    "parametrized": lambda last: nn.utils.parametrize.register_parametrization(last, "down_proj", nn.Identity()),
    "three dimensions": lambda last: setattr(last, "down_proj", nn.Parameter(torch.empty(0))),
    "device_map": lambda last: setattr(last, "_hf_hook", object()),
    "part of the model": lambda last: last.register_buffer("extra", torch.empty(1, device="meta")),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_change_nothing(message):
    model = tiny_moe("qwen3_moe")
    REFUSALS[message](model.model.layers[-1].mlp.experts)
    with pytest.raises(ValueError, match=message):
        fusedops.quantize_experts(model, "cpu")
    assert all(type(each) is nn.Parameter and each.requires_grad for each in model.parameters())


def test_other_refusals():
    with pytest.raises(TypeError, match="Module"):
        fusedops.quantize_experts("a model's name")
    with pytest.raises(ValueError, match="no stacked experts"):
        fusedops.quantize_experts(tiny())
    with pytest.raises(ValueError, match="bitsandbytes"):
        fusedops.quantize_experts(nn.ModuleDict({"experts": nn.ModuleList([nn.Linear(2, 2)])}))
    with pytest.raises(ValueError, match="cannot be encoded on meta"):
        fusedops.quantize_experts(tiny_moe("qwen3_moe"), "meta")


def test_a_stored_pickle_opens():
    saved = torch.load(Path(__file__).parents[1] / "data" / "four_bit_weight_v1.pt")
    assert type(saved["weight"]) is FourBitTensor and torch.equal(saved["weight"], saved["values"])
