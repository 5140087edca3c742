"""What the cases build their inputs and contenders from."""

import importlib
from functools import cache

import torch

LIGER_TUNING = "LIGER_FUSED_MOE_AUTOTUNE"  # Liger reads this from the environment when it is imported.


@cache
def liger(module, function):
    """Imported at first use, since Liger-Kernel is optional."""
    return getattr(importlib.import_module(f"liger_kernel.ops.{module}"), function).apply


def liger_swiglu(gate, up):
    return liger("swiglu", "LigerSiLUMulFunction")(gate, up)


def leaf(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


def parameter(device, *shape, dtype=torch.bfloat16):
    """N(0, 0.02), as a model's weights start."""
    return torch.nn.Parameter(torch.empty(shape, dtype=dtype, device=device).normal_(0, 0.02))


def holding(parameters, module_class, config, **options):
    """A module whose parameters are these very tensors, by name, with none of its own ever allocated."""
    with torch.device("meta"):
        module = module_class(config, **options)
    module.load_state_dict(parameters, assign=True)
    return module
