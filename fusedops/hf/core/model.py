"""The one patch of a whole model. Whatever needs to see the model's call is a stage of it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import nn

from fusedops.hf.core.bound_forward import BoundForward
from fusedops.hf.core.patch import Patch, Recogniser, class_forward, forward_slot, patch_of


class Stage(Recogniser):
    """Wraps the model's forward. It holds no reference to the model, so replicas can share it."""

    def attach(self, model: nn.Module) -> None:
        """Called when the patch is installed, and again once a trainer may have changed the model."""
        raise NotImplementedError

    def run(self, forward: Callable[..., Any], model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Serves one call. `forward(model, args, kwargs)` runs the later stages and the model's own code."""
        raise NotImplementedError


class ModelPatch(Patch):
    kind: ClassVar[str] = "model"

    def __init__(self, model: nn.Module, stages: Sequence[Stage]) -> None:
        super().__init__(model, stages[0].counter)
        self.stages = tuple(stages)
        self.inner: Callable[..., Any] | None = None  # a forward that the instance had already

    def counted_kinds(self) -> list[str]:
        return [stage.kind for stage in self.stages if stage.counted]

    @property
    def forward(self) -> BoundForward:  # type: ignore[override]
        return BoundForward(self)

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward: Callable[..., Any] = self._stock
        for stage in self.stages if self.installed else ():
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
        """Any forward will do as the model's own: this one calls it."""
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
