"""Every public op as one table, for the tests of NumPy, CuPy and JAX arrays."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.support import attention, convolution, divergence, gated_delta_rule, head
from tests.support.accuracy import assert_results_accurate
from tests.support.linear_ops import GROUPED_LINEAR, MLPS
from tests.support.losses import ALL_OPTIONS, CROSS_ENTROPY
from tests.support.moe_references import GPT_OSS, MOE, sample_moe
from tests.support.ops import OPS, SIZES, Op, random_grads

ON_GPU = ("cupy", "jax-cuda")


def each_library(*libraries):
    marked = [pytest.param(each, marks=[pytest.mark.cuda] if each in ON_GPU else []) for each in libraries]
    return pytest.mark.parametrize("library", marked)


def device_of(library):
    """No extra installs the GPU libraries, as their packages depend on the version of CUDA."""
    if library not in ON_GPU:
        return "cpu"
    module = pytest.importorskip(library.partition("-")[0])
    if library == "jax-cuda" and module.default_backend() == "cpu":
        pytest.skip("JAX is installed without CUDA")
    return "cuda"


def to_numpy(tensor):
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def from_numpy(array):
    assert type(array) is np.ndarray
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class Drawn(NamedTuple):
    case: "Case"
    inputs: dict
    grads: list

    def arguments(self, export=to_numpy):
        """Those of `array_steps.step`."""
        inputs, grads = ([export(tensor) for tensor in each] for each in (self.inputs.values(), self.grads))
        return self.case.name.partition("-")[0], inputs, grads, self.case.options

    def assert_accurate(self, arrays, restore=from_numpy):
        names = [f"out{index}" for index in range(len(self.grads))]
        names += [f"d{name}" for name, tensor in self.inputs.items() if tensor.requires_grad]
        results = {name: restore(each).to(self.grads[0].device) for name, each in zip(names, arrays, strict=True)}
        try:
            assert_results_accurate(self.case.op, results, self.inputs, self.grads, **self.case.options)
        except AssertionError as error:
            raise AssertionError(f"{self.case.name}: {error}") from error


class Case(NamedTuple):
    name: str  # The public name, then any variant after a "-".
    op: Op
    sample: Callable
    options: dict

    def draw(self, dtype=torch.float32, device="cpu", size=SIZES["fast"]):
        """With int32 indices, as JAX has by default."""
        inputs = self.sample(*size, dtype, device)
        inputs = {name: each.int() if each.dtype == torch.int64 else each for name, each in inputs.items()}
        return Drawn(self, inputs, random_grads(self.op, inputs, **self.options))


def _case(op, variant="", sample=None, **options):
    name = getattr(op.fused, "func", op.fused).__name__ if op in OPS else op.name
    return Case(name + variant, op, sample or op.sample, getattr(op.fused, "keywords", {}) | options)


def _batched(sample):
    """The first input and the others by token get two leading dimensions, which the op has to take views of."""

    def batched(rows, *arguments):
        inputs = sample(2 * rows, *arguments)
        names = {next(iter(inputs)), "labels", "teacher_hidden", "mask"} & inputs.keys()
        return inputs | {name: inputs[name].unflatten(0, (2, rows)) for name in names}

    return batched


def _head(tokens, width, dtype, device):
    return head.sample(tokens, width, head.SIZES[device][2], dtype, device)


def _two_heads(tokens, width, dtype, device):
    return divergence.sample(tokens, width, head.SIZES[device][2], dtype, device)


def _biased_experts(tokens, width, dtype, device):
    return sample_moe(tokens, width, dtype, device, bias=True)


CASES = [
    *map(_case, (*OPS, GROUPED_LINEAR)),
    *(_case(op, sample=_batched(op.sample)) for op in MLPS),
    _case(attention.ATTENTION, sample=attention.sample_packed, causal=True),
    _case(convolution.CONVOLUTION, activation="silu"),
    _case(gated_delta_rule.GATED_DELTA_RULE, normalize_qk=True),
    _case(MOE, sample=_biased_experts),
    _case(MOE, "-gpt_oss", _biased_experts, **GPT_OSS),
    _case(CROSS_ENTROPY),
    _case(CROSS_ENTROPY, "-unreduced", _batched(CROSS_ENTROPY.sample), reduction="none", **ALL_OPTIONS),
    _case(head.LOSS, sample=_head),
    _case(head.LOSS, "-chunks", _batched(_head), reduction="none", chunk_tokens=48, softcap=20.0),
    _case(head.LOG_PROBS, sample=_batched(_head), return_entropy=True),
    _case(divergence.DIVERGENCE, sample=_two_heads),
    _case(divergence.DIVERGENCE, "-chunks", _batched(_two_heads), reduction="none", chunk_tokens=48, beta=0.0),
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
