"""What every kind of patch shares. probe.py finds what a block computes, patch.py takes over its forward (model.py a
whole model's), and at each call guard.py checks the block's code and inputs.py its tensors.
"""

# ruff: noqa: F401
from fusedops.hf.core.guard import Guard
from fusedops.hf.core.inputs import DTYPES, unless_sharded, unsupported, unsupported_gemm
from fusedops.hf.core.patch import Patch, ProbeCache, patch_of
from fusedops.hf.core.probe import UnrecognisedError
