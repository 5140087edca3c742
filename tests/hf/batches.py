"""A batch with labels for a tiny model of any type."""

import torch

from .config_changes import IMAGE_TOKEN, VISION_START
from .models import TRANSFORMERS_4, tokens


def text_batch(model):
    ids = tokens().clamp(max=VISION_START - 1)
    labels = ids.clone()
    labels[0, :3] = -100
    batch = {"input_ids": ids, "labels": labels, "use_cache": False}
    model_type = model.config.model_type
    if model_type == "git":  # It takes no loss without an image.
        return batch | _pixels()
    if model_type.startswith("musicgen"):
        codes = labels[..., None].repeat(1, 1, model.config.num_codebooks)
        return batch | {"input_ids": ids.repeat_interleave(model.config.num_codebooks, 0), "labels": codes}
    if model_type.endswith("_assistant"):  # A draft model, which reads the states of a larger one and has no loss.
        widths = {"sliding_attention": 16, "full_attention": 32}
        states = {kind: _noise(2, 2, 2, 12, width) for kind, width in widths.items()}
        return {"inputs_embeds": _noise(2, 12, 2 * model.config.backbone_hidden_size), "shared_kv_states": states}
    return batch


def image_batch(model):
    """Each sequence has one image, which takes four of its tokens."""
    batch = text_batch(model)
    batch["input_ids"][:, 1] = VISION_START
    batch["input_ids"][:, 2:6] = IMAGE_TOKEN
    batch["labels"][:, :6] = -100
    return batch | VISION_LANGUAGE[model.config.model_type]((batch["input_ids"] == IMAGE_TOKEN).long())


def laid_out(batch, layout):
    """The same tokens "full", padded on the "right" or the "left", or "packed". Only a packed batch has no cache."""
    batch = {name: value for name, value in batch.items() if name != "use_cache" or layout == "packed"}
    sequences, length = batch.get("input_ids", batch.get("inputs_embeds")).shape[:2]
    places = torch.arange(length).repeat(sequences, 1)
    if layout == "packed":
        batch["position_ids"] = torch.where(places < 7, places, places - 7)
        batch["position_ids"][0, 10:] -= 3
    elif layout != "full":
        batch["attention_mask"] = torch.ones_like(places)
        batch["attention_mask"][0, slice(7, None) if layout == "right" else slice(1)] = 0
        if "labels" in batch:
            batch["labels"] = batch["labels"].clone()
            batch["labels"][0, slice(7, None) if layout == "right" else slice(2)] = -100
    return batch


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(4))


def _pixels(is_image=None):
    return {"pixel_values": _noise(2, 3, 16, 16)}


def _patches(is_image):
    marks = {} if TRANSFORMERS_4 else {"mm_token_type_ids": is_image}
    return {"pixel_values": _noise(32, 3 * 2 * 4 * 4), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2), **marks}


# How each takes its images, given which tokens stand for them.
VISION_LANGUAGE = {
    "gemma3": lambda is_image: _pixels() | {"token_type_ids": is_image},
    "idefics3": lambda is_image: {"pixel_values": _noise(2, 1, 3, 16, 16)},
    "llama4": _pixels,
    "llava": _pixels,
    "mistral3": lambda is_image: _pixels() | {"image_sizes": torch.tensor([[16, 16]] * 2)},
    "paligemma": lambda is_image: _pixels() | {"token_type_ids": (is_image.flip(1).cumsum(1).flip(1) == 0).long()},
    "qwen2_5_vl": _patches,
    "qwen2_vl": _patches,
    "qwen3_5": _patches,
    "qwen3_vl": _patches,
    "qwen3_vl_moe": _patches,
}
