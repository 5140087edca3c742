"""The optimizer's kernels, on whole, ragged and unaligned arrays, against the CPU's."""

import pytest
import torch

from fusedops.optim import AdamW
from tests.support.optimizers import FORMS, master, off_alignment, parameters, set_gradients

pytestmark = [pytest.mark.cuda, pytest.mark.sanitize]


@pytest.mark.parametrize(("dtype", "bits"), FORMS.values(), ids=FORMS)
def test_adamw(dtype, bits):
    def run(device):
        weights = parameters(device, dtype)
        weights.append(torch.nn.Parameter(off_alignment(weights[-1])))
        set_gradients(weights, 0)
        weights[-1].grad = off_alignment(weights[-1].grad)
        (optimizer := AdamW(weights, max_grad_norm=1.0, state_bits=bits)).step()
        (other := AdamW(weights, state_bits=40 - bits)).load_state_dict(optimizer.state_dict())
        return [optimizer.grad_norm, *(master(other, each) for each in weights)]

    torch.testing.assert_close(run("cuda"), run("cpu"), check_device=False, atol=2e-9, rtol=1e-6)
