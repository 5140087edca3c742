from collections.abc import Callable, Iterable

ARCHITECTURES: str
CHECKS: dict[str, tuple[tuple[str, str, str, str], ...]]
KERNELS: dict[str, tuple[tuple[str, str, str, str], ...]]

# Each is FO_<name> in csrc/, where it is described.
ADAMW_BLOCK: int
ATTENTION_WIDEST: int
CONV_MOST_TAPS: int
DELTA_CHUNK: int
DELTA_MOST_HEADS: int
DELTA_WIDEST: int
DSCALE_COLUMNS: int
FACTOR_COLUMNS: int
FP8_ALIGNMENT: int
FP8_RUN: int
GEMM_TILE_COLUMNS: int
GEMM_TILE_ROWS: int
LORA_SLOTS: int
MASKED_LABEL: int
MAX_GROUPS: int
MAX_LISTED_GROUPS: int
MOST_EXPERTS: int
MX_BLOCK: int
NF4_BLOCK: int
NORM_FEW_ROWS: int
NORM_OWN_SLOTS: int
NORM_ROPE_MOST_CHANNELS: int
SPARE_SUMS: int
SQUARES_RUN: int
SUM_COLUMNS: int

def launch_each(kernel: Callable[..., None], calls: Iterable[tuple[object, ...]], /) -> None: ...
def set_portable(flag: bool, /) -> bool: ...
def use_producers(describe: Callable[..., object], export: Callable[..., object], /) -> None: ...
def get_portable() -> bool: ...
def cuda_versions() -> tuple[int, int] | None: ...
def cuda_devices() -> list[tuple[str, int, int, int]]: ...
def cuda_refusal(device: int, /) -> str | None: ...
def cublas_lt_search(folders: bytes, /) -> None: ...
def cublas_lt() -> tuple[int, str] | None: ...
def __getattr__(kernel: str) -> Callable[..., None]: ...
