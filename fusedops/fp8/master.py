"""The unrounded values behind an FP8 weight, in which updates far smaller than the gap between two codes add up."""

import torch
from torch import Tensor

from fusedops.arrays.torch import is_capturing
from fusedops.fp8.parameter_codes import decode


class Master:
    """Shared by all the tensors on some codes. While it has values, they are what ops read and write.

    The codes are rounded from them after each write. Only a weight that is being updated has any.
    """

    def __init__(self, codes: Tensor, scales: Tensor, dtype: torch.dtype, values: Tensor | None = None) -> None:
        self.codes, self._scales, self._dtype = codes, scales, dtype
        self.owned = values
        self.lent: Tensor | None = None  # in place of `owned`, once an optimizer's state saves them
        self.was_read = False  # Until then, what is assigned cannot build on the old values, and so is no update.
        self.stepping = self.was_written = False  # in an optimizer's step

    def find(self, codes: Tensor) -> Tensor | None:
        """The values of `codes`, which are whole rows of its own."""
        values = self.lent if self.owned is None else self.owned
        if values is None or codes.shape == values.shape:
            return values
        return values.narrow(0, (codes.storage_offset() - self.codes.storage_offset()) // codes.shape[1], len(codes))

    def get(self, codes: Tensor) -> Tensor:
        """As `find`, but makes them from the codes if there are none."""
        while (values := self.find(codes)) is None:
            if is_capturing(codes):
                raise RuntimeError("update an FP8 weight once before capturing, or every replay would round it away")
            with torch.inference_mode(False):
                self.owned = self.decode()
        return values

    def decode(self) -> Tensor:
        return decode(self.codes, self._scales, self._dtype)

    def lend(self) -> None:
        """They are kept all the same, or each optimizer's last updates would be lost with it."""
        if self.owned is not None:
            self.lent, self.owned = self.owned, None

    def reclaim(self) -> None:
        """Before a write between steps, which state that an optimizer has loaded knows nothing of."""
        if self.lent is not None:
            self.owned, self.lent = self.lent, None

    def drop(self) -> None:
        self.owned = self.lent = None
