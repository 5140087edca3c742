"""Optimizers for torch's parameters."""

from fusedops.optim.adamw import AdamW

__all__ = ["AdamW"]
