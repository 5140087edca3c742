"""What the files of this folder share."""

import pytest

from tests.support.accuracy import assert_results_accurate, run
from tests.support.ops import both_cuda_kernels, random_grads

MARKS = [
    pytest.mark.cuda,
    pytest.mark.sanitize,
    both_cuda_kernels,
]


def check_on(device, op, inputs, **options):
    grads = random_grads(op, inputs, **options)
    moved = {
        name: t if t is None else t.detach().to(device).requires_grad_(t.requires_grad) for name, t in inputs.items()
    }
    results = run(op.fused, moved, [grad.to(device) for grad in grads], **options)
    assert_results_accurate(op, {name: tensor.cpu() for name, tensor in results.items()}, inputs, grads, **options)
