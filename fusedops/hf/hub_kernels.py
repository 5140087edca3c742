"""With the `kernels` package installed, a loaded model chooses its hub kernels again at every `train()` and `eval()`.

Where there is no such kernel that deletes the instance's forward, and a patch would go with it.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from .base import forward_slot, patch_of

_METHOD = "set_use_kernels"


class _KeepingPatches:
    """Stands for that method of one model, without the reference to it that would make a cycle."""

    def __init__(self, model: nn.Module) -> None:
        self.owner: Callable[[], Any] = weakref.ref(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.owner()
        result = getattr(type(model), _METHOD)(model, *args, **kwargs)
        for module in model.modules():
            if (block := patch_of(module)) is not None and forward_slot(module) not in vars(module):
                block.take_forward(module)
        return result

    def __getstate__(self) -> dict[str, Any]:
        return {"owner": self.owner()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.owner = weakref.ref(state["owner"])


def keep_patches(model: nn.Module) -> None:
    for module in model.modules():
        if vars(module).get("_use_kernels") and hasattr(type(module), _METHOD):
            vars(module).setdefault(_METHOD, _KeepingPatches(module))


def release(module: nn.Module) -> None:
    if isinstance(vars(module).get(_METHOD), _KeepingPatches):
        del vars(module)[_METHOD]
