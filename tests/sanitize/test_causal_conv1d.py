"""The convolution's kernels for each number of taps that has its own, over several runs and blocks."""

import pytest

from tests.sanitize.checks import MARKS, check_on
from tests.support.convolution import CONVOLUTION, sample, sample_packed
from tests.support.ops import each_dtype

pytestmark = MARKS


@each_dtype
@pytest.mark.parametrize(("width", "taps"), [(516, 4), (2048, 3), (12, 3), (12, 8), (7, 4)])
def test_causal_conv1d(kernel_device, dtype, width, taps):
    for make in (sample, sample_packed):
        check_on(kernel_device, CONVOLUTION, make(75, width, dtype, taps=taps), activation="silu")
