"""The guard of a block whose own code calls `F.linear`."""

from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from fusedops import _torch
from fusedops.hf.core import Guard
from fusedops.nn import zero


class LinearGuard(Guard):
    """Takes torch's `F.linear` and ZeRO-3's for the same, whichever was in place when the block was probed."""

    def __init__(
        self, module: nn.Module, settings: Collection[str] = (), replaced: Iterable[Any] | None = None
    ) -> None:
        with zero.torch_linear():
            super().__init__(module, settings, replaced)
        others = [each for each in self.attributes if each[0] is not nn.functional or each[2] is not _torch.linear]
        self.reads_linear, self.attributes = len(others) < len(self.attributes), tuple(others)

    def changed(self, module: Any = None) -> str | None:
        linear = nn.functional.linear
        if self.reads_linear and linear is not _torch.linear and not zero.is_linear(linear):
            return "`linear` changed after patching"
        return Guard.changed(self, module)
