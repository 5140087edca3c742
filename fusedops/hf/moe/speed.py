"""Where a model's own code is expected to be faster than the expert kernels. The MLPs' threshold is in nn/plain.py."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedops import _torch
from fusedops.arrays.torch import DIRECT, capability, is_hopper
from fusedops.ops.routing import MOST_EXPERTS

# Where the portable kernel still wins, because launches and passes over memory set the stock time, not the GEMMs.
SMALL_WORK = 2**28  # rows x the elements of one expert
MANY_EXPERTS = 32
SMALL_EXPERT = 2**21  # elements
PORTABLE_SLOWDOWN = 6  # of its GEMMs, against cuBLAS

# The work (rows x one expert's bytes) that the portable kernel does in the time a Python loop spends on one expert.
LOOP_WORK = 2**33
TILE_ROWS = 128  # The kernel pays for at least so many rows of each expert that has any.

# Stacking this many bytes of weights, forward and backward, takes as long as a Python loop spends on one expert.
VISIT_BYTES = 2**26


def slower_reason(
    rows: int, experts: int, weights: tuple[Tensor, ...], stock: str | None = "grouped_mm", *, stock_rows: int = 0
) -> str | None:
    """Why ours should be slower on `rows` (tokens x top k); None if it should not.

    `stock` is what the model would run: one of transformers' experts implementations, "bmm", or "list" for a loop over
    modules. `weights` ends with down, and holds all the experts or, for a list, which must be stacked, one of them.
    `stock_rows` is how many rows the stock code computes, if that is more.
    """
    if experts > MOST_EXPERTS:
        return f"the kernels take no more than {MOST_EXPERTS} experts"
    down, stacked = weights[-1], stock == "list"
    hidden, width = down.shape[-2:]
    elements = sum([weight.shape[-2] * weight.shape[-1] for weight in weights])
    if stacked:
        saved = min(rows, experts) * VISIT_BYTES + rows * (2 * width + 4 * hidden) * down.element_size()
        if experts * elements * down.element_size() > saved:
            return "stacking the experts' weights would take longer than calling them one by one"
    if not down.is_cuda or stock == "batched_mm":  # which copies an expert for each row
        return None
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else down.dtype
    if _suits_hopper(weights, dtype, stacked):
        return None
    if rows * elements <= SMALL_WORK or stock_rows >= PORTABLE_SLOWDOWN * rows:
        return None
    if experts >= MANY_EXPERTS and elements <= SMALL_EXPERT:
        return None
    grouped = stock in ("grouped_mm", "auto")
    if grouped and down.dtype == torch.float32 != dtype and not DIRECT.allows_tf32():
        return None  # `grouped_mm` ignores autocast, so it would do without tensor cores.
    loops = down.dtype not in _native_dtypes(down.device) if grouped else stock in (None, "eager", "list")
    if loops and max(rows, TILE_ROWS * min(rows, experts)) * elements * dtype.itemsize <= experts * LOOP_WORK:
        return None
    return "the portable kernel would be slower: the fast one needs Hopper, 16 bits and sizes that are multiples of 8"


@torch.compiler.assume_constant_result
def _native_dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
    """Those for which `grouped_mm` is one kernel. For others it waits for the offsets and loops over the experts."""
    major, cuda = capability(device)[0], tuple(map(int, (torch.version.cuda or "0").split(".")))
    in_cublas = major in (9, 10, 11) and cuda >= (13, 3) and _torch.has_cublas_grouped_gemm()
    return (torch.bfloat16,) * (major in (9, 10)) + (torch.float16,) * in_cublas


def _suits_hopper(weights: tuple[Tensor, ...], dtype: torch.dtype, stacked: bool) -> bool:
    if dtype == torch.float32 or not is_hopper(weights[0].device):
        return False
    for weight in weights:
        if weight.shape[-1] % 8 or weight.shape[-2] % 8:
            return False
        if stacked or weight.dtype != dtype:  # the kernel gets a fresh copy
            continue
        groups, outputs, inputs = weight.stride()
        if groups % 8 or not ((inputs == 1 and outputs % 8 == 0) or (outputs == 1 and inputs % 8 == 0)):
            return False
        if not is_dynamo_compiling() and weight.data_ptr() % 16:
            return False
    return True
