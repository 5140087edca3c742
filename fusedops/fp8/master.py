"""The unrounded values behind an FP8 weight, in which updates far smaller than the gap between two codes add up."""

import weakref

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
        self._lent: weakref.ref[Tensor] | None = None
        self.was_read = False  # Until then, what is assigned cannot build on the old values, and so is no update.
        self.stepping = self.was_written = False  # in an optimizer's step

    def find(self, codes: Tensor) -> Tensor | None:
        """The values of `codes`, which are whole rows of its own."""
        values = self.owned if self.owned is not None or self._lent is None else self._lent()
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
        """Keeps the values only for as long as somebody else does."""
        if self.owned is not None:
            self._lent, self.owned = weakref.ref(self.owned), None

    def drop(self) -> None:
        self.owned = self._lent = None
