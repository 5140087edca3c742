"""A job's stock model and its batch. A matrix's values depend only on its name, so every process gets the same."""

import re
import zlib

import torch

LORA = {"r": 16, "lora_alpha": 8}
IGNORED = -100
_WRAPPERS = re.compile(r"base_model\.model\.|\.base_layer|\._orig_mod")


def matrices(model):
    """By their names in the stock model. Quantised ones are left out."""
    for name, each in model.named_parameters():
        if each.dim() > 1 and each.is_floating_point():
            yield _WRAPPERS.sub("", name), each


def fill(name, tensor):
    """N(0, 0.02), as a model's weights start."""
    return tensor.data.normal_(0, 0.02, generator=torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode())))


def fill_adapters(model):
    """PEFT starts B at zero, which would hide the adapters from the loss."""
    for name, each in matrices(model):
        if ".lora_" in name:
            fill(name, each)
    return model


def causal_lm(model):
    return model.get_base_model() if hasattr(model, "peft_config") else model


def base(job, device, attention=None):
    """Before quantisation and adapters. The default attention is SDPA, where the model takes it."""
    import transformers

    torch.manual_seed(0)
    config, dtype = transformers.AutoConfig.for_model(**job.config), torch.float32 if job.mixed else torch.bfloat16
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
    if device != "meta":
        for name, each in matrices(model):
            fill(name, each)
    return model


def _quantise(model):
    """As BitsAndBytesConfig does for QLoRA, with no checkpoint to load."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    options = {"quant_type": "nf4", "compress_statistics": True}
    for name, linear in list(model.model.named_modules()):
        if isinstance(linear, torch.nn.Linear):
            weight = linear.weight.data
            layer = Linear4bit(linear.in_features, linear.out_features, False, weight.dtype, device="meta", **options)
            layer.weight = Params4bit(weight, requires_grad=False, module=layer, **options).to(weight.device)
            model.model.set_submodule(name, layer)
    model.is_loaded_in_4bit = True  # PEFT chooses its layers by this.


def stock(job, device, attention=None):
    model = base(job, device, attention)
    if job.nf4:
        _quantise(model)
    if job.checkpointed:
        model.gradient_checkpointing_enable()
    if job.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **LORA, **job.lora))
    return (model if device == "meta" else fill_adapters(model)).train()


def save(job, device, folder):
    """The base model and a token's worth of tokenizer. The folder appears only when it is complete."""
    import tokenizers
    import transformers

    partial = folder.with_name(f"{folder.name}.partial")
    base(job, device).save_pretrained(partial, save_original_format=False)
    special = {f"{role}_token": f"<{role}>" for role in ("pad", "bos", "eos", "unk")}
    words = tokenizers.models.WordLevel({token: index for index, token in enumerate(special.values())}, "<unk>")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), **special)
    tokenizer.save_pretrained(partial)
    partial.rename(folder)


def row_lengths(job):
    return torch.linspace(job.length // 8 if job.padded else job.length, job.length, job.batch).round().long()


def batches(job, device):
    """Those that the steps go through in turn. The first has the median length."""
    whole = batch(job, device)
    if not job.changing:
        return [whole]
    found = []
    for sixteenths in (14, 16, 12, 15, 13):
        ids = whole["input_ids"][:, : job.length * sixteenths // 16].contiguous()
        mask = torch.ones_like(ids)
        mask[-1, ids.shape[1] * 7 // 8 :] = 0
        found.append({"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask == 1, IGNORED)})
    return found


def batch(job, device):
    """Random tokens, as the model's keyword arguments."""
    ids = torch.randint(job.config["vocab_size"], (job.batch, job.length), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids, "labels": ids}
    if job.padded:
        mask = torch.arange(job.length) < row_lengths(job)[:, None]
        inputs |= {"attention_mask": mask.long(), "labels": ids.where(mask, IGNORED)}
    if job.documents:
        positions = torch.cat([torch.arange(length) for length in job.documents])[None]
        inputs |= {"position_ids": positions, "labels": ids.where(positions > 0, IGNORED)}
    return {name: each.to(device) for name, each in inputs.items()}
