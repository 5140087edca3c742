"""Where a model's own code is expected to be faster than the expert kernels. The MLPs' threshold is in nn/plain.py."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedops.autograd.backend import is_hopper
from fusedops.ops.routing import MOST_EXPERTS

# Where the portable kernel still wins, because launches and passes over memory set the stock time, not the products.
SMALL_WORK = 2**28  # rows x the elements of one expert
MANY_EXPERTS = 32
SMALL_EXPERT = 2**21  # elements
PORTABLE_SLOWDOWN = 6  # of its products, against cuBLAS

# A loop over experts spends on each visit as long as copying this many bytes of weights for both passes takes.
VISIT_BYTES = 2**26


def slower_reason(
    rows: int, experts: int, weights: tuple[Tensor, ...], *, stock_rows: int = 0, stacked: bool = False
) -> str | None:
    """Why ours should be slower on `rows` (tokens x top k); None if it should not.

    `weights` ends with down, and holds all the experts or, if they must first be `stacked`, one of them.
    `stock_rows` is how many rows the stock code computes, if that is more.
    """
    if experts > MOST_EXPERTS:
        return f"the kernels take no more than {MOST_EXPERTS} experts"
    down = weights[-1]
    hidden, width = down.shape[-2:]
    elements = sum([weight.shape[-2] * weight.shape[-1] for weight in weights])
    if stacked:
        saved = min(rows, experts) * VISIT_BYTES + rows * (2 * width + 4 * hidden) * down.element_size()
        if experts * elements * down.element_size() > saved:
            return "stacking the experts' weights would take longer than calling them one by one"
    if not down.is_cuda or _suits_hopper(weights, stacked):
        return None
    if rows * elements <= SMALL_WORK or stock_rows >= PORTABLE_SLOWDOWN * rows:
        return None
    if experts >= MANY_EXPERTS and elements <= SMALL_EXPERT:
        return None
    return "the portable kernel would be slower: the fast one needs Hopper, 16 bits and sizes that are multiples of 8"


def _suits_hopper(weights: tuple[Tensor, ...], stacked: bool) -> bool:
    first = weights[0]
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else first.dtype
    if dtype == torch.float32 or not is_hopper(first.device):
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
