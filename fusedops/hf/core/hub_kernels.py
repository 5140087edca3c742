"""With the `kernels` package installed, a loaded model chooses its hub kernels again at every `train()` and `eval()`.

Where there is no such kernel that resets the instance's forward, and a patch would go with it. So does turning hub
kernels off, as `Trainer` does for `DataParallel`, or on.
"""

import sys
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from fusedops.hf.core.patch import class_forward, forward_slot, patch_of

_METHODS = ("set_use_kernels", "reset_kernels")


class _KeepingPatches:
    """Calls one such method of a model, then puts the patches back. A strong reference would make a cycle."""

    def __init__(self, model: nn.Module, method: str) -> None:
        self.owner: Callable[[], Any] = weakref.ref(model)
        self.method = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.owner()
        result = getattr(type(model), self.method)(model, *args, **kwargs)
        for module in model.modules():
            # A reset deletes the patch's forward or, within accelerate's hooks, puts the class's in its place.
            was_reset = vars(module).get(forward_slot(module)) in (None, class_forward(module))
            if was_reset and (block := patch_of(module)) is not None:
                block.take_forward(module)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """As the class's own method. Patching the copy replaces that again."""
        return getattr, (self.owner(), self.method)


def keep_patches(model: nn.Module) -> None:
    installed = "kernels" in sys.modules  # transformers imports it with any model that could use it.
    for module in model.modules():
        for method in _METHODS:
            if hasattr(type(module), method) and (installed or vars(module).get("_use_kernels")):
                own, stock = vars(module).get(method), MethodType(getattr(type(module), method), module)
                if own in (None, stock) or isinstance(own, _KeepingPatches):
                    vars(module)[method] = _KeepingPatches(module, method)


def release(module: nn.Module) -> None:
    for method in _METHODS:
        if isinstance(vars(module).get(method), _KeepingPatches):
            del vars(module)[method]
