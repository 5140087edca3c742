"""How the Hopper GEMM divides its work into tiles."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KernelConfig:
    """A tile configuration. A field left at 0 is chosen from the shapes. Every configuration gives the same bits.

    A tile is 128 rows by `tile_columns`, 128 or 256. With a `cluster` of 2, two blocks share each load of a weight.
    Tiles are taken `band` at a time down a column before the next column, which decides what stays in the L2 cache.
    """

    tile_columns: int = 0
    cluster: int = 0
    band: int = 0

    def __post_init__(self) -> None:
        for name, allowed in (("tile_columns", (0, 128, 256)), ("cluster", (0, 1, 2)), ("band", range(1025))):
            value = getattr(self, name)
            if type(value) is not int or value not in allowed:
                choices = "from 0 to 1024" if name == "band" else f"one of {allowed}"
                raise ValueError(f"KernelConfig: {name} is {value!r} but must be {choices}")


DEFAULT = KernelConfig()
# What autotuning times.
CANDIDATES = (
    DEFAULT,
    *(KernelConfig(columns, cluster, band) for columns in (256, 128) for cluster in (1, 2) for band in (4, 16)),
)
