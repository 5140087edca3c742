"""A model's dropout and router noise. A patched model draws them as the stock one does only in distribution."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d)
_NEGLIGIBLE = 1e-9


def rates(model: nn.Module) -> list[tuple[Any, str, float]]:
    """Each one that is not zero, after the module or config that holds it, and its name there."""
    holders = {id(each): each for module in model.modules() for each in (module, vars(module).get("config", module))}
    return [
        (holder, name, value)
        for holder in holders.values()
        for name, value in vars(holder).items()
        if type(value) is float and 0 < value < 1
        if "drop" in name or "jitter" in name or (name == "p" and isinstance(holder, _DROPOUTS))
    ]


@contextmanager
def negligible(model: nn.Module) -> Iterator[None]:
    """Nothing is dropped, whatever is drawn. A rate of zero would instead take other code than training does."""
    found = rates(model)
    for holder, name, _ in found:
        setattr(holder, name, _NEGLIGIBLE)
    try:
        yield
    finally:
        for holder, name, value in found:
            setattr(holder, name, value)
