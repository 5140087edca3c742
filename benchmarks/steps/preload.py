"""What the fork server imports, so that no contender has to. Nothing here may start CUDA, which a fork would break."""

import contextlib
import gc
import importlib
import sys

from benchmarks.steps import worker  # noqa: F401
from benchmarks.steps.jobs import JOBS

_FAMILIES = {job.config["model_type"].removesuffix("_text") for job in JOBS}

sys.modules["torchao"] = None  # transformers imports it if it is installed, and that starts CUDA.
for _name in (
    *(f"transformers.models.{family}.modeling_{family}" for family in sorted(_FAMILIES)),
    "transformers.models.auto.modeling_auto",
    "torch._inductor.compile_fx",
):
    with contextlib.suppress(ImportError):
        importlib.import_module(_name)
gc.freeze()
