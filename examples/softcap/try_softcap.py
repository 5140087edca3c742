"""Calls the new op. First, from the root of a checkout:

    cp -r examples/softcap/{csrc,cuda,fusedops} . && python setup.py build_ext --inplace
    python -m examples.softcap.try_softcap

A real op would also get:

- a function in fusedops/functional/, its names in the __init__.py files, and an entry in the manual;
- an eager reference in tests/support/references.py and an entry in OPS in tests/support/ops.py, which put it through
  the tests that all ops share, and its own cases in tests/ops/;
- if it is not in OPS, a line in tests/support/cases.py, the table for the tests of compilation, opcheck and CUDA
  graphs. Those fail if a public function, a module or a kernel has no case. Without a GPU, a stand-in for the graph
  replays the recorded launches on the same memory;
- entries in tests/support/array_steps.py and array_cases.py (other array libraries), tests/sanitize/ and
  benchmarks/cases/.
"""

import numpy as np
import torch
from fusedops.autograd.softcap import SoftcapFunction

from fusedops.ops import softcap

x = torch.tensor([[0.0, 30.0]], requires_grad=True)
y = SoftcapFunction.apply(x, 30.0)
y.sum().backward()
print(f"y = {y[0, 1]:.3f}; dx = {x.grad[0, 0]:.3f}, {x.grad[0, 1]:.3f}")
print(f"in NumPy, y = {softcap.forward(np.float32([30]), 30.0)[0]:.3f}")

try:
    SoftcapFunction.apply(x, -1.0)
except ValueError as error:
    print(error)
