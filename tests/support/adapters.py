"""Adapters for the tests: PEFT's on a model, 4-bit layers, and the masks of our dropout."""

import copy
import tempfile

import peft
import safetensors.torch
import torch
import transformers

import fusedops
from fusedops import _C

ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def quantised(model, **options):
    """As transformers loads it with bitsandbytes."""
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": model.dtype, **options}
    four_bit = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    with tempfile.TemporaryDirectory() as folder:
        model.config.to_json_file(f"{folder}/config.json")  # `save_pretrained` would write on one rank alone.
        safetensors.torch.save_model(model, f"{folder}/model.safetensors", {"format": "pt"})
        loaded = type(model).from_pretrained(
            folder, quantization_config=four_bit, dtype=model.dtype, device_map={"": model.device}
        )
    for layer in loaded.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):  # Or inference would repack the weights for good.
            layer.support_avx512bf16_for_cpu = False
    return loaded.train()


def config(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **options})


def adapted(model, **options):
    torch.manual_seed(1)
    model = peft.get_peft_model(model, config(**options))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:  # It starts at 0, which would hide most faults.
                parameter.copy_(0.1 * torch.randn(parameter.shape))
    return model.train()


def pair(base, **options):
    """(stock, patched before the adapters came, the report)."""
    stock = adapted(copy.deepcopy(base), **options)
    report = fusedops.patch(base)
    return stock, adapted(base, **options), report


def add_second(model, **options):
    torch.manual_seed(3)
    model.add_adapter("second", config(**{"r": 3, "init_lora_weights": False, **options}))
    model.base_model.set_adapter(["default", "second"])


def joins(report, kind="lora"):
    return report.joins.joined[kind], report.joins.apart[kind]


def checkpointed(reentrant, *models):
    for each in models:
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
        each.enable_input_require_grads()


def mask_like(x, rate):
    """The next that our dropout would draw."""
    mask = torch.ones(x.shape, device=x.device)
    rows, seed = mask.view(-1, x.shape[-1]), torch.empty(1, dtype=torch.int64, device=x.device).random_()
    _C.dropout(rows, seed, rows, rate, False)
    return mask.bool()


def dropped(x, rate):
    return x.where(mask_like(x, rate), 0) / (1 - rate)


class _OurDropout(torch.nn.Dropout):
    def forward(self, x):
        return dropped(x, self.p) if self.training else x


def with_our_masks(stock):
    for name, module in stock.named_modules():
        if ".lora_dropout." in name and type(module) is torch.nn.Dropout:
            module.__class__ = _OurDropout
    return stock
