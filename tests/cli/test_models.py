"""The models that `fusedops compare` trains: adapted, quantised, checkpointed, with dropout or with a vision tower."""

import json
import sys

import bitsandbytes
import peft
import pytest
import torch
import transformers

import fusedops
from fusedops.cli import training
from tests.cli.jobs import BRIEF, chat, prepared, save_records, save_tokenizer, save_uneven
from tests.hf.models import MOE_CONFIGS, TRANSFORMERS_4, small, tiny_config
from tests.hf.shrinking import tiny_model


def test_lora_as_asked_for(folder, compare, device):
    options = [
        folder,
        *BRIEF,
        "--lora",
        4,
        "--lora-alpha",
        12,
        "--lora-dropout",
        0.1,
        "--lora-targets",
        "q_proj,o_proj",
    ]
    layer = prepared(*options).model.base_model.model.model.layers[0].self_attn.q_proj
    assert (layer.scaling["default"], layer.lora_dropout["default"].p) == (3, 0.1)
    status, result = compare(*options, "--device", device)
    assert (status, result["trained_parameters"], len(result["gradients"])) == (0, 2 * 2 * 2 * 4 * 64, 8)
    assert result["lora"] == {"rank": 4, "alpha": 12, "dropout": 0.1, "targets": ["q_proj", "o_proj"]}
    assert result["calls"]["norm"] == {"fused": 10, "fell_back": 0}
    assert device == "cuda" or result["joined"]["lora"]  # A GPU leaves such small products to PEFT.


@pytest.mark.parametrize(("options", "factor"), [("--dtype float32", 1.01), ("--dtype bfloat16 --4bit", 0.5)])
def test_a_fault_shows_though_b_is_zero_and_dropout_draws_otherwise(options, factor, folder, compare, monkeypatch):
    name = "base_model.model.model.layers.1.mlp.up_proj.lora_A.default.weight"
    patch, seen = fusedops.hf.patch, []

    def faulty_patch(model, **options):
        model.get_parameter(name).register_hook(lambda gradient: factor * gradient)
        layer = model.get_submodule(name.partition(".lora_A")[0])
        seen.append((layer.lora_dropout["default"].p, bool(layer.lora_B["default"].weight.any())))
        return patch(model, **options)

    monkeypatch.setattr(fusedops.hf, "patch", faulty_patch)
    status, result = compare(folder, *BRIEF, "--data", save_uneven(folder), "--lora-dropout", 0.5, *options.split())
    assert status == 1
    assert [each["name"] for each in result["gradients"] if each["gap"] > each["allowed"]] == [name]
    assert seen[0][0] > 0  # The check runs dropout's code,
    assert seen[1] == (0.5, False)  # and training is the user's own.


def test_other_draws_of_dropout_are_no_disagreement(tmp_path, compare, monkeypatch):
    tiny_config("llama", attention_dropout=0.7, initializer_range=0.5).save_pretrained(tmp_path)
    train = training.train

    def with_other_draws(label, job, **options):
        return train(label, job, seed=7) if label == "patched" else train(label, job, **options)

    monkeypatch.setattr(training, "train", with_other_draws)
    status, result = compare(tmp_path, *BRIEF, "--device", "cpu")
    assert status == 0
    assert 0.01 < result["largest_gap"] < result["tolerance"]


def test_the_options_combine(tmp_path, compare, capsys, device):
    small().save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    data = save_records(tmp_path / "data", {"messages": chat("a", "b c")}, {"messages": chat("c", "a")})
    options = [tmp_path, *BRIEF, "--data", data, "--packed", "--4bit", "--gradient-checkpointing", "--fp8", "current"]
    assert sum(isinstance(each, bitsandbytes.nn.Linear4bit) for each in prepared(*options).model.modules()) == 7
    status, result = compare(*options, "--device", device)
    assert (status, result["four_bit"], result["lora"]["rank"], result["lr"]) == (0, True, 16, 2e-4)
    assert result["calls"]["norm"] == {"fused": 2 * (3 + 2), "fell_back": 0}  # The layer's two run again.
    assert (result["fp8"], result["tolerance"]) == (None, 0.01)
    assert "going on without --fp8" in capsys.readouterr().err


def test_a_checkpoint_that_is_in_4_bits_gets_adapters(folder, tmp_path):
    prepared(folder, *BRIEF, "--4bit").model.unload().save_pretrained(tmp_path / "quantised")
    setup = prepared(tmp_path / "quantised", *BRIEF).setup
    assert setup.four_bit and setup.lora and not setup.random_weights


def test_checkpointed_experts_keep_their_routing(tmp_path, compare, device):
    tiny_config("mixtral", **MOE_CONFIGS["mixtral"]).save_pretrained(tmp_path)
    options = ["--padded", "--checkpointing", "--dtype", "bfloat16", "--device", device]
    _, result = compare(tmp_path, "--steps", 2, "--batch-size", 4, *options)
    assert result["calls"]["norm"]["fused"] == 2 * (5 + 4)
    assert all(each["gap"] <= each["allowed"] < 0.5 for each in result["gradients"]), result["gradients"]


@pytest.fixture
def adapter(tmp_path):
    """A trained one, saved with the tokenizer that its base lacks. Returns the adapted model."""
    small().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    save_tokenizer(tmp_path / "adapter")
    return model


def test_an_adapters_folder(adapter, tmp_path, compare):
    data, ids = save_records(tmp_path / "data", {"text": "a b"}), torch.tensor([[1, 6, 7, 2]])
    status, result = compare(tmp_path / "adapter", *BRIEF, "--data", data, "--device", "cpu")
    assert (status, result["base_model"], result["trained_parameters"]) == (0, str(tmp_path / "base"), 2 * (64 + 32))
    assert result["stock"]["losses"][0] == pytest.approx(adapter(ids, labels=ids).loss.item(), rel=1e-5)
    assert result["joined"]["lora"]


def test_an_adapters_config_alone_starts_a_new_one(adapter, tmp_path):
    (tmp_path / "adapter" / "adapter_model.safetensors").unlink()
    assert prepared(tmp_path / "adapter", *BRIEF).setup.trained_parameters == 2 * (64 + 32)


def test_an_adapter_that_cannot_be_used(adapter, tmp_path, refused):
    path = tmp_path / "adapter" / "adapter_config.json"
    assert "leave out the --lora options" in refused(path.parent, "--lora", 8)
    for each in (path, tmp_path / "base" / "config.json"):
        assert "would overwrite the input" in refused(path.parent, "--json", each)
    settings = json.loads(path.read_text())
    for change, cause in [
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "./moved"}, f"cannot load ./moved, the base model in {path}"),
        ({"target_modules": ["q_proj"]}, "does not fit its base model"),
    ]:
        path.write_text(json.dumps(settings | change))
        assert cause in refused(path.parent, *BRIEF)


@pytest.mark.parametrize(("option", "package"), [("--lora", "peft"), ("--4bit", "bitsandbytes")])
def test_a_missing_package_is_named(option, package, folder, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    assert refused(folder, *BRIEF, option).endswith(f"needs {package}: pip install {package}")


@pytest.mark.parametrize("name", ["Gemma3ForConditionalGeneration", "LlavaForConditionalGeneration"])
def test_a_vision_language_model(name, tmp_path, compare, capsys):
    (model := tiny_model(getattr(transformers, name))).save_pretrained(tmp_path)
    status, result = compare(tmp_path, *BRIEF, "--device", "cpu", "--data", save_uneven(tmp_path))
    assert (status, result["parameters"]) == (0, model.num_parameters())
    assert result["calls"]["mlp"]["fused"] and (result["calls"]["attention"]["fused"] or TRANSFORMERS_4)
    assert "only the language model is run" in capsys.readouterr().out
