"""Linear layers with Transformer Engine's keywords and parameter names."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fusedops._C import MAX_LISTED_GROUPS
from fusedops.nn.linear_base import Device, LinearBase, require_count
from fusedops.nn.parallel import Group


class Linear(LinearBase):
    """As `torch.nn.Linear`, with FP8 and `main_grad`."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    _takes_splits = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: Device = None,
        fuse_wgrad_accumulation: bool = False,
        *,
        tp_group: Group = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
    ) -> None:
        options = bias, params_dtype, parallel_mode, device, fuse_wgrad_accumulation
        super().__init__([""], 1, in_features, out_features, *options, tp_group, tp_size, sequence_parallel)

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        return self._forward(x, None, is_first_microbatch)


class BatchedLinear(LinearBase):
    """`num_gemms` Linears on consecutive rows. GEMM i * batch_count + j is row block j of `weight{i}` and `bias{i}`."""

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: Device = None,
        fuse_wgrad_accumulation: bool = False,
        batch_count: int | None = None,
        *,
        tp_group: Group = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
    ) -> None:
        name = type(self).__name__
        if batch_count is None:
            setting = os.environ.get("NVTE_MOE_BATCHCOUNT", "2")
            if not setting.isdecimal():
                raise ValueError(f"{name}: NVTE_MOE_BATCHCOUNT is {setting!r} but must be a positive integer")
            batch_count = int(setting)
        require_count(f"{name}: num_gemms", num_gemms, 1)
        require_count(f"{name}: batch_count", batch_count, 1)
        if num_gemms % batch_count:
            raise ValueError(f"{name}: num_gemms is {num_gemms} but must be a multiple of batch_count, {batch_count}")
        if num_gemms > MAX_LISTED_GROUPS:
            raise ValueError(
                f"{name}: num_gemms is {num_gemms} but may be at most {MAX_LISTED_GROUPS}; "
                "use several layers, or fusedops.grouped_linear on one stacked weight"
            )
        suffixes = [str(index) for index in range(num_gemms // batch_count)]
        options = bias, params_dtype, parallel_mode, device, fuse_wgrad_accumulation
        super().__init__(
            suffixes, batch_count, in_features, out_features, *options, tp_group, tp_size, sequence_parallel
        )
        self.num_gemms, self.batch_count = num_gemms, batch_count

    def forward(self, x: Tensor, m_splits: Sequence[int] | Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        """`m_splits` holds each GEMM's number of rows, with x's leading dimensions flattened."""
        return self._forward(x, m_splits, is_first_microbatch)

    def extra_repr(self) -> str:
        batch = f", batch_count={self.batch_count}" if self.batch_count > 1 else ""
        return f"num_gemms={self.num_gemms}, {super().extra_repr()}{batch}"


class GroupedLinear(BatchedLinear):
    """`num_gemms` Linears on consecutive rows, each with its own `weight{i}` and `bias{i}`."""

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: Device = None,
        fuse_wgrad_accumulation: bool = False,
        *,
        tp_group: Group = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
    ) -> None:
        options = bias, params_dtype, parallel_mode, device, fuse_wgrad_accumulation
        parallel = {"tp_group": tp_group, "tp_size": tp_size, "sequence_parallel": sequence_parallel}
        super().__init__(num_gemms, in_features, out_features, *options, 1, **parallel)
