"""Adapters for the tests: PEFT's on a model, 4-bit layers, and the masks of our dropout."""

import contextlib
import copy
import tempfile
from unittest import mock

import peft
import torch
import transformers

import fusedops
from fusedops import _C
from fusedops.ops import lora

ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def quantised(model, **options):
    """As transformers loads it with bitsandbytes."""
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": model.dtype, **options}
    four_bit = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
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
                parameter.normal_(0, 0.1)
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


@contextlib.contextmanager
def recorded_masks():
    """Yields a dict that gets, by the address of each adapter's a, its first mask divided by the share that is kept."""
    masks, factors_of = {}, lora.factors_of

    def record(backend, x, layout, seed):
        for stream, (adapter, *_) in enumerate(layout.parts if layout.drops else ()):
            mask = torch.empty(x.shape, device=x.device)
            _C.dropout(torch.ones_like(mask), seed, mask, stream, adapter.dropout, False)
            masks.setdefault(adapter.a.data_ptr(), mask.double() / (1 - adapter.dropout))
        return factors_of(backend, x, layout, seed)

    with mock.patch.object(lora, "factors_of", record):
        yield masks


def masked(x, mask):
    return (x * mask.view(x.shape)).to(x.dtype)


class _GivenMask(torch.nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def forward(self, x):
        return masked(x, self.mask)


def give_masks(stock, model, masks):
    """Has `stock` drop what its twin did."""
    for name, layer in model.named_modules():
        for key, a in getattr(layer, "_modules", {}).get("lora_A", {}).items():
            if a.weight.data_ptr() in masks:
                stock.get_submodule(name).lora_dropout[key] = _GivenMask(masks[a.weight.data_ptr()])
