"""The `forward` of a whole model, which other libraries look into as they never do a block's."""

import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import nn

from fusedops.hf.core.patch import class_forward, patch_of


class BoundForward:
    """Passes for a method of the model, without the reference to it that would make a cycle.

    Trainers and `generate` choose a model's inputs by its signature, and accelerate binds `__func__` to it again.
    """

    __slots__ = ("__weakref__", "patch")  # `functools.wraps` would copy a `__dict__`.
    __name__ = "forward"

    def __init__(self, patch: Any) -> None:
        self.patch = patch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.patch.run(self.patch.module(), args, kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BoundForward) and other.patch is self.patch

    def __hash__(self) -> int:
        return id(self.patch)

    def __reduce__(self) -> tuple[Any, ...]:
        """Where a wrapper holds it. A copy of the model is blank at that point, so this is the class's forward."""
        return getattr, (self.patch.module(), "forward")

    def __getattr__(self, name: str) -> str:
        if name != "__qualname__":  # A class body cannot give its instances this one.
            raise AttributeError(f"a patched forward has no attribute {name!r}")
        return type(self.patch.module()).forward.__qualname__

    @property
    def __self__(self) -> nn.Module:
        return self.patch.module()

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.patch.inner or class_forward(self.patch.module()))

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads it."""
        return type(self.patch.module()).forward.__code__

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """accelerate follows these to take its mixed precision off, and binds the last one to the model."""
        if self.patch.inner is None:
            raise AttributeError("__wrapped__")
        return self.patch.inner

    @property
    def __func__(self) -> Callable[..., Any]:
        if self.patch.inner is not None:  # That one is bound to this model for good.
            raise AttributeError("__func__")

        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            patch: Any = patch_of(self)  # A copy of the model has a patch of its own.
            if patch is None or patch.inner is not None:
                return type(self).forward(self, *args, **kwargs)
            return patch.run(self, args, kwargs)

        forward.__signature__ = inspect.signature(type(self.patch.module()).forward)  # type: ignore[attr-defined]
        return forward
