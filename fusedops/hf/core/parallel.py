"""transformers' tensor and expert parallelism wrap a module's forward in collectives. A patch goes inside those."""

from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from fusedops.hf.core.patch import Patch, class_forward, patch_of


class InnerPatch(Patch):
    """For the kinds of block that may be wrapped so. Inputs and weights are then DTensors, or this rank's shards."""

    def has_stock_forward(self) -> bool:
        module = self.owner()
        earlier = patch_of(module)
        wrapped = _holders(module, class_forward(module) if earlier is None else earlier.forward)
        return bool(wrapped) or super().has_stock_forward()

    def take_forward(self, module: nn.Module) -> None:
        holders = _holders(module, class_forward(module))
        for holder, name in holders:
            setattr(holder, name, self.forward)
        if not holders:
            super().take_forward(module)

    def remove(self) -> None:
        module = self.owner()
        for holder, name in _holders(module, self.forward):
            setattr(holder, name, class_forward(module))
        super().remove()


def _holders(module: nn.Module, forward: Callable[..., Any]) -> list[tuple[Any, str]]:
    """Each (object, attribute) where a wrapper that transformers made for this one instance keeps `forward`."""
    wrapper = vars(module).get("forward")
    if not isinstance(wrapper, FunctionType) or not str(wrapper.__module__).startswith("transformers."):
        return []
    places: list[tuple[Any, str]] = [(cell, "cell_contents") for cell in wrapper.__closure__ or ()]
    # Expert parallelism keeps it in an object that exchanges the tokens, and that one may choose among others.
    exchanges = [cell.cell_contents for cell, _ in places]
    for exchange in exchanges:
        if "experts_forward" in getattr(exchange, "__dict__", ()):
            places.append((exchange, "experts_forward"))
            exchanges += [part for part in vars(exchange).values() if all(part is not seen for seen in exchanges)]
    return [place for place in places if isinstance(held := getattr(*place), MethodType) and held == forward]
