"""The one patch of a whole model. Whatever needs to see the model's call is a stage of it."""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, ClassVar, TypeVar

from torch import nn

from fusedops.hf.core.patch import Patch, Recogniser, class_forward, forward_slot, patch_of


class Stage(Recogniser):
    """Wraps the model's forward. It holds no reference to the model, so replicas can share it."""

    counted = True  # False if the report counts another stage for the same block.

    def attach(self, model: nn.Module) -> None:
        """Called when the patch is installed, and again once a trainer may have changed the model."""

    def run(self, forward: Callable[..., Any], model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Serves one call. `forward(model, args, kwargs)` runs the later stages and the model's own code."""
        raise NotImplementedError


def is_backbone(module: nn.Module) -> bool:
    """Whether it is a model of transformers' with no language head."""
    return hasattr(type(module), "config_class") and not hasattr(type(module), "generate")


S = TypeVar("S", bound=Stage)


def stage_of(module: nn.Module, kind: type[S]) -> S | None:
    for stage in getattr(patch_of(module), "stages", ()):
        if isinstance(stage, kind):
            return stage
    return None


class BoundForward:
    """A patched model's `forward`. It imitates a bound method, without the reference that would make a cycle.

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
        """Reached if a wrapper holds it. The model's copy has no attributes yet, so this gives the class's forward."""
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


class ModelPatch(Patch):
    kind: ClassVar[str] = "model"

    def __init__(self, model: nn.Module, stages: Sequence[Stage]) -> None:
        super().__init__(model, stages[0].counter)
        self.stages = tuple(stages)
        self.inner: Callable[..., Any] | None = None  # a forward that the instance had already

    @property
    def forward(self) -> BoundForward:  # type: ignore[override]
        return BoundForward(self)

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward: Callable[..., Any] = self._stock
        for stage in self.stages if patch_of(module) is self else ():
            forward = functools.partial(stage.run, forward)
        return forward(module, args, kwargs)

    def _stock(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return type(module).forward(module, *args, **kwargs) if self.inner is None else self.inner(*args, **kwargs)

    def add_model_tags(self, tags: Any) -> None:
        """The one call that TRL's trainers make on a model between replacing its forward and training it."""
        module = self.module()
        type(module).add_model_tags(module, tags)
        for stage in self.stages:
            stage.attach(module)

    def take_forward(self, module: nn.Module) -> None:
        """Unlike a block's patch, this calls the model's forward, so one that the instance already has is kept."""
        for stage in self.stages:
            stage.attach(module)
        attributes, slot = vars(module), forward_slot(module)
        attributes.setdefault("add_model_tags", self.add_model_tags)
        if attributes.get(slot) != class_forward(module):
            self.inner = attributes.get(slot)
        attributes[slot] = self.forward

    def strip(self, attributes: dict[str, Any]) -> None:
        for slot in ("forward", "_old_forward"):
            if self.inner is not None and attributes.get(slot) == self.forward:
                attributes[slot] = self.inner
        if attributes.get("add_model_tags") == self.add_model_tags:
            del attributes["add_model_tags"]
        super().strip(attributes)

    def replicate(self) -> nn.Module:
        replica = super().replicate()
        for slot in ("forward", "_old_forward"):
            if vars(replica).get(slot) == self.forward:
                vars(replica)[slot] = BoundForward(patch_of(replica))
        return replica
