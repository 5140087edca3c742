"""Stores a model's stacked experts in NF4. bitsandbytes replaces only `nn.Linear`, and so leaves them in 16 bits."""

from typing import TypeVar

import torch
from torch import nn

from fusedops import _torch, runtime
from fusedops.arrays.dlpack import is_dtensor_type
from fusedops.hf.moe.experts import in_interface
from fusedops.hf.moe.llama4 import LLAMA4_CHILDREN
from fusedops.nn.four_bit import DTYPES, FourBitTensor, save_as_dense

Model = TypeVar("Model", bound=nn.Module)

_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


def quantize_experts(model: Model, device: torch.device | str | int | None = None) -> Model:
    """Freeze the stacked weights of a model's experts and store them in NF4, in place. Returns the model.

    Each weight in turn goes to `device` and is encoded there, so the dense model need not fit. The rest of the model
    follows. Without a `device`, everything stays where it is.

    Adapters train, save and load as usual. Saving the base model writes the rounded values as ordinary dense weights,
    not the originals and not 4 bits. Merging an adapter into a weight makes that weight dense again.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_experts: model must be a torch.nn.Module, not {type(model).__name__}")
    _torch.require(_torch.FOUR_BIT)
    device = None if device is None else torch.device(device)
    places = _find(model)
    if reason := _refusal(model, places, device):
        raise ValueError(f"quantize_experts: {reason}")

    owners: dict[int, list[tuple[nn.Module, str]]] = {}  # by id, which keeps ties but does not keep originals alive
    for module, name in places.values():
        if type(getattr(module, name)) is not FourBitTensor:
            owners.setdefault(id(getattr(module, name)), []).append((module, name))
    for tied in owners.values():
        weight = nn.Parameter(FourBitTensor.quantize(getattr(*tied[0]).detach().to(device)), requires_grad=False)
        for module, name in tied:
            setattr(module, name, weight)
            if save_as_dense not in _torch.state_dict_hooks(module):
                module.register_state_dict_post_hook(save_as_dense)
    return model if device is None else model.to(device)


def _find(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The module and attribute of each weight, by its full name."""
    blocks = [each for each in model.modules() if each._modules.keys() == LLAMA4_CHILDREN]
    llama4 = {module for block in blocks for module in block.get_submodule("experts").modules()}
    return {
        f"{path}.{name}".lstrip("."): (module, name)
        for path, module in model.named_modules()
        # PEFT's `modules_to_save` are copies that the user asked to train.
        if (in_interface(module) or module in llama4) and "modules_to_save" not in path.split(".")
        for name in _WEIGHTS
        if isinstance(getattr(module, name, None), torch.Tensor)
    }


def _refusal(model: nn.Module, places: dict[str, tuple[nn.Module, str]], device: torch.device | None) -> str | None:
    if not places:
        lists = [getattr(each, "experts", None) for each in model.modules()]
        if any(isinstance(each, nn.ModuleList | nn.ModuleDict) for each in lists):
            return "this model's experts are lists of nn.Linear. bitsandbytes quantises those: use `load_in_4bit=True`"
        return f"{type(model).__name__} has no stacked experts of transformers' experts interface or of Llama 4"
    for path, (module, name) in places.items():
        if reason := _weight_refusal(module, name, device):
            return f"`{path}` {reason}"
    if device is not None:
        if any(hasattr(each, "_hf_hook") for each in model.modules()):
            return "a model that a `device_map` has spread or offloaded cannot move. Load it without, or omit `device`"
        if any(each.is_meta for each in (*model.parameters(), *model.buffers())):
            return f"part of the model is on the meta device, and cannot move to {device}"
    return None


def _weight_refusal(module: nn.Module, name: str, device: torch.device | None) -> str | None:
    weight = module._parameters.get(name)
    if weight is None:
        return "is parametrized, or is not a parameter"
    if is_dtensor_type(type(weight)):
        return "is a DTensor, and 4-bit weights cannot be sharded. Use DDP"
    if type(weight) not in (nn.Parameter, FourBitTensor):
        return f"is a {type(weight).__name__}, not a plain parameter"
    if weight.is_meta:
        return "has no values, as it is offloaded or on the meta device. Load the whole model on the CPU"
    if weight.dtype not in DTYPES:
        return f"is {weight.dtype}, but must be bfloat16, float16 or float32"
    if weight.ndim != 3:
        return f"has shape {list(weight.shape)}, not three dimensions. Is it sharded?"
    place = device or weight.device
    reason = runtime.unusable_reason(place.type, place.index)
    return reason and f"cannot be encoded on {place}, as {reason}"
