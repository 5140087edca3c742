"""What matters here of torch's SDPA, which picks one of several kernels at each call."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusedops import _torch
from fusedops.arrays.torch import capability, runs_hopper_kernels
from fusedops.hf.core import probe

_probing = threading.Lock()  # torch's choice of kernels is global, and two probes could each restore the other's.


def is_faster(positions: int, width: int, value_width: int, causal: bool, on_hopper: bool) -> bool:
    """Whether cuDNN or flash attention beats our Hopper kernel, or our portable one, on a call with no mask."""
    # Our backward takes seven products to their five, which tells only where the products take all the time.
    is_long = positions > 8192 if on_hopper and (causal or width != value_width) else positions >= 1024
    return is_long and max(width, value_width) <= 256


class SpeedRule:
    """Applies `is_faster` to the calls of one model."""

    def __init__(self) -> None:
        self.settings: dict[torch.device, tuple[bool, bool]] = {}

    def prefers_sdpa(self, device: torch.device, positions: int, width: int, value_width: int, causal: bool) -> bool:
        if device.type != "cuda":
            return False
        # A checkpoint must recompute as its forward ran, even if that was within a `with` block that has ended.
        if _torch.backward_id() < 0 or device not in self.settings:
            self.settings[device] = _has_fast_kernel(device), runs_hopper_kernels(device)
        has_fast_kernel, on_hopper = self.settings[device]
        return has_fast_kernel and is_faster(positions, width, value_width, causal, on_hopper)


def _has_fast_kernel(device: torch.device) -> bool:
    if torch.are_deterministic_algorithms_enabled():  # That rules cuDNN out, and slows flash attention's backward.
        return False
    # Before Hopper, torch tries cuDNN only after its slower kernels.
    return cuda.flash_sdp_enabled() or (cuda.cudnn_sdp_enabled() and capability(device) >= (9, 0))


@contextmanager
def without_cudnn() -> Iterator[None]:
    """For a CUDA graph's capture. cuDNN may fail to start within one, and a warm-up on our kernel did not start it."""
    if not (cuda.cudnn_sdp_enabled() and cuda.mem_efficient_sdp_enabled()):
        yield
        return
    cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(True)


def gives_zeros(device: torch.device) -> bool:
    """To a query that sees no key, from every kernel that torch may now pick, so that the call's shape is no matter."""
    kernels = {SDPBackend.MATH: cuda.math_sdp_enabled()}
    if device.type == "cuda":  # Flash attention takes no mask there.
        call = cuda.SDPAParams(*_keyless_call(device, torch.float16), 0.0, False, False)
        kernels[SDPBackend.EFFICIENT_ATTENTION] = cuda.can_use_efficient_attention(call)
        kernels[SDPBackend.CUDNN_ATTENTION] = cuda.can_use_cudnn_attention(call)
    else:
        kernels[SDPBackend.FLASH_ATTENTION] = cuda.flash_sdp_enabled()
    return all(_gives_zeros(kernel, device) for kernel, is_usable in kernels.items() if is_usable)


@functools.cache
def _gives_zeros(kernel: SDPBackend, device: torch.device) -> bool:
    def find() -> bool:
        calls = [_keyless_call(device, dtype) for dtype in (torch.bfloat16, torch.float16)]
        with _probing, sdpa_kernel(kernel):
            return not any(nn.functional.scaled_dot_product_attention(*call).any() for call in calls)

    return probe.in_own_thread(find) is True


def _keyless_call(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Of a shape that every kernel takes."""
    x = torch.ones(1, 2, 64, 64, dtype=dtype, device=device)
    return x, x, x, torch.zeros(1, 1, 64, 64, dtype=torch.bool, device=device)
