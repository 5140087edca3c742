"""What the matrix kernels refuse beyond their tables, and a failure of the CPU's BLAS."""

import math
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.support.gemm_checks import assert_only_written, launch, memories_of
from tests.support.gemm_draws import GemmDraw
from tests.support.manual import ROOT

PLAIN = {"sizes": (20, 30), "rest": 0, "inputs": 8, "outputs": 16, "dtype": torch.bfloat16, "layout": "halves"}
PLAIN |= dict.fromkeys(("gathered", "scattered", "biased", "scaled", "separate", "wide", "accumulate"), False)


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


def index(count):
    return torch.zeros(count, dtype=torch.int32)


def update_faults(outputs, short_low):
    low, low_weight = ones(50, 4), ones(2, outputs, 4)
    return [
        ({"low": low}, "low and low_weight must be given together"),
        ({"low_weight": low_weight}, "low and low_weight must be given together"),
        ({"low": low[1:], "low_weight": low_weight}, short_low),
        ({"low": low[:, 1:], "low_weight": low_weight}, "low_weight has 4 rank but low has 3"),
        ({"low": low, "low_weight": low_weight[0]}, "low_weight has 1 groups but weight has 2"),
        ({"low": low, "low_weight": low_weight[:, 1:]}, "low_weight has"),
        ({"low": low.float(), "low_weight": low_weight}, "low has dtype float32"),
    ]


FAULTS = {
    "grouped_gemm": [
        ({"offsets": None}, "weight has 2 groups but there are no offsets"),
        ({"y": ones(49, 16)}, "y has 49 rows but x has 50"),
        ({"gather": index(51)}, "y has 50 rows but gather has 51"),
        ({"scatter": index(51)}, "scatter has 51 rows but x has 50"),
        ({"tile_columns": 64}, "tile_columns is 64"),
        ({"cluster": 3}, "cluster is 3"),
        ({"band": -1}, "band is -1"),
        *update_faults(16, "low has 49 rows but x has 50"),
    ],
    "grouped_weight_gradient": [
        ({"offsets": None}, "dweight has 2 groups but there are no offsets"),
        ({"x": ones(49, 8)}, "dy has 50 rows but x has 49"),
        ({"x_gather": index(51)}, "dy has 50 rows but x_gather has 51"),
        ({"dy_gather": index(50), "x_gather": index(50)}, "dy_gather and x_gather are both given"),
        ({"accumulate": True}, "dweight has dtype bfloat16 but must be float32 to accumulate"),
        ({"dweight": ones(2, 16, 8, dtype=torch.float16)}, "dweight has dtype float16"),
        ({"band": 1025}, "band is 1025"),
    ],
    "grouped_bias_gradient": [
        ({"offsets": None}, "dbias has 2 groups but there are no offsets"),
        ({"scales": torch.ones(49)}, "scales has 49 rows but dy has 50"),
    ],
    "grouped_gate_forward": [
        ({"offsets": None}, "weight has 2 groups but there are no offsets"),
        ({"x": ones(49, 8)}, "pre has 50 rows but x has 49"),
        ({"weight": ones(2, 31, 8)}, "weight has 31 outputs, which is not even"),
        ({"weight": ones(2, 30, 8)}, "pre has 32 columns but weight has 30 outputs"),
        ({"up_weight": ones(2, 32, 8)}, "pre has 32 columns but weight and up_weight each have 32 outputs"),
        ({"up_weight": ones(2, 32, 8), "layout": "interleaved"}, "up_weight is given but layout is not 'halves'"),
        ({"layout": "ungated"}, "pre has 32 columns but must have just the 16 of hidden"),
        ({"limit": math.nan}, "limit is nan"),
        ({"up_offset": math.inf}, "up_offset is inf"),
        ({"cluster": -1}, "cluster is -1"),
        *update_faults(32, "pre has 50 rows but low has 49"),
    ],
    "grouped_gate_backward": [
        ({"offsets": None}, "weight has 2 groups but there are no offsets"),
        ({"dy": ones(49, 8)}, "pre has 50 rows but dy has 49"),
        ({"weight": ones(2, 15, 8), "scaled_hidden": None}, "pre has 32 columns but must have twice the 15 of weight"),
        ({"dscales": torch.ones(50, 2)}, "dscales has 2 parts but weight's 16 columns make 1"),
        ({"limit": -1.0}, "limit is -1"),
        ({"tile_columns": 512}, "tile_columns is 512"),
        *update_faults(16, "pre has 50 rows but low has 49"),
    ],
    "dense_gemm": [({"y": ones(56, 16, dtype=torch.float16)}, "y has dtype float16")],
}


def plain_call(kernel):
    return getattr(GemmDraw(0, "cpu", **PLAIN), kernel)()


@pytest.mark.parametrize("kernel", FAULTS)
def test_refusals(kernel):
    for fault, message in FAULTS[kernel]:
        call = plain_call(kernel) | fault
        memories = memories_of(call)
        with pytest.raises(TypeError if "dtype" in message else ValueError, match=re.escape(message)):
            launch(kernel, call)
        assert_only_written(call, memories, {})


_WITH_A_FAILING_MATMUL = """
import sys
from unittest import mock
import numpy as np, pytest

with mock.patch("numpy.matmul", wraps=np.matmul) as matmul:  # The extension looks it up once, when it loads.
    import fusedops
from tests.kernels.test_gemm_kernels_bad_input import plain_call
from tests.support.gemm_checks import check_call, launch

for kernel in sys.argv[1:]:
    matmul.reset_mock()
    matmul.side_effect = MemoryError
    with pytest.raises(MemoryError):
        launch(kernel, plain_call(kernel))
    assert matmul.call_count == 1
    matmul.side_effect = None
    check_call(kernel, plain_call(kernel))
"""


def test_a_failure_inside_numpy_is_raised():
    kernels = FAULTS.keys() - {"grouped_bias_gradient"}
    done = subprocess.run(
        [sys.executable, "-c", _WITH_A_FAILING_MATMUL, *kernels], capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 0, done.stderr


def test_numpy_neither_reports_overflow_nor_changes_its_settings():
    call = plain_call("dense_gemm") | {"x": ones(56, 8) * 3e38, "weight": ones(16, 8)}
    with np.errstate(all="raise"):
        assert launch("dense_gemm", call)["y"].isinf().all()
        assert set(np.geterr().values()) == {"raise"}
