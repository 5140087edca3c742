"""One valid call of each raw kernel."""

import copy
import dataclasses
import functools

import pytest
import torch

import fusedops
from fusedops import _C
from fusedops.arrays.torch import DIRECT
from fusedops.ops import four_bit, fp8, gate_pass, routing
from fusedops.ops.gemm import Gate
from tests.support import attention, convolution, gated_delta_rule
from tests.support.accuracy import run
from tests.support.gemm_checks import GEMM_KERNELS
from tests.support.gemm_draws import GemmDraw
from tests.support.memory import recorded_launches
from tests.support.ops import OPS, random_grads

INPUTS, IN_PLACE = ("in", "optional_in", "list_in", "optional_list_in"), ("in_out", "optional_in_out")
OUTPUTS = ("out", "optional_out", "list_out", *IN_PLACE)

each_kernel = pytest.mark.parametrize("kernel", sorted(_C.KERNELS))


def _route_and_combine():
    x, weights = torch.randn(9, 8), torch.randn(9, 2)
    with_partials = dataclasses.replace(DIRECT, traced=True)
    routed = routing.route(with_partials, torch.randint(4, (9, 2)), weights, 4, needs_slots=True)
    rows = routing.gather_rows(DIRECT, x, routed.token_of_row, routed.scales)
    routing.combine(DIRECT, rows, routed.row_of_slot, routed.scales, torch.empty_like(x), addend=x)
    # Without dscales, for which no width is wrong.
    routing.weight_gradient(DIRECT, weights, routed.row_of_slot, None, x, x[:4], routed.offsets)


def _pass_through_a_gate():
    pre, gate = torch.randn(9, 16), Gate(layout="interleaved")
    gate_pass.backward(DIRECT, gate_pass.forward(DIRECT, pre, None, gate), pre, None, gate)


def _add_up_splits():
    offsets = torch.empty(3, dtype=torch.int32)
    DIRECT.kernels.split_offsets(torch.tensor([2, 3, 4]), offsets, 9)
    DIRECT.kernels.host_split_offsets([2, 3, 4], offsets, 9)
    DIRECT.kernels.check_offsets(offsets, torch.empty_like(offsets), 9)


def _cast_and_multiply_fp8():
    x, weight, offsets = torch.randn(9, 16), torch.randn(2, 32, 16), torch.tensor([4, 9])
    scales, amax = torch.ones(2), torch.zeros(2)
    rows = fp8.cast(DIRECT, x, offsets, scales, amax, gather=torch.arange(9), transposed=True)
    codes, _, inverse_scales = fp8.cast_weight(DIRECT, weight, scales, amax, transposed=True)
    fp8.update_scales(DIRECT, amax[None], torch.zeros(1, 2, 4), scales[None], inverse_scales=inverse_scales[None])
    fp8.arrange_codes(DIRECT, codes, inverse_scales, transposed=True)
    fp8.dequantize(DIRECT, codes, inverse_scales, torch.float32)
    fp8.gemm(DIRECT, rows.codes, rows.inverse_scales, codes, inverse_scales, offsets, x.dtype, torch.randn(2, 32))
    fp8.weight_gradient(DIRECT, *rows[1:], *rows[1:], offsets, 9, torch.empty(2, 16, 16))
    gate, scalings = torch.randn(9, 16), [(torch.ones(1), torch.zeros(1)) for _ in range(3)]
    fp8.gate_forward(DIRECT, gate, x, "silu", *scalings[0], transposed=True)
    fp8.gate_backward(DIRECT, torch.randn(9, 16), gate, x, "silu", scalings[1:], transposed=True)
    fp8.norm_forward(DIRECT, x, gate, torch.randn(16), torch.empty_like(x), torch.ones(1), 1e-6, transposed=True)
    # Without offsets, for which no length is wrong.
    fp8.round_blocks(DIRECT, x, None, x.dtype, gather=torch.arange(9), along_columns=True)
    fp8.round_weight_blocks(DIRECT, weight, x.dtype, along_columns=True)
    fp8.dequantize_blocks(DIRECT, *fp8.quantize_blocks(DIRECT, x), x.dtype)


def _take_losses():
    """With no padding and no ignored token, every element of every output is written."""
    hidden, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((9, 8), (64, 8), (64,)))
    labels, logged = torch.randint(8, (9,)), {"return_entropy": True, "return_predicted": True}
    fusedops.cross_entropy(hidden, labels, **logged)[0].backward()
    for chunk_tokens in (None, 3):
        fusedops.linear_cross_entropy(hidden, weight, labels, bias, chunk_tokens=chunk_tokens, **logged)[0].backward()
    teacher, biases = (torch.randn(9, 16), torch.randn(64, 16)), {"bias": bias, "teacher_bias": torch.randn(64)}
    fusedops.linear_divergence(hidden, weight, *teacher, labels + 1, **biases, chunk_tokens=3, return_entropy=True)
    DIRECT.kernels.scale_directions(torch.randn(9, 8), torch.randn(9), -1.0, labels, -100, torch.empty(9, 8))


def _attend():
    ranges = torch.tensor([0, 9]).repeat(1, 9, 1)
    attention.fused(**attention.sample_packed(9, 8, sequences=1), key_ranges=ranges).sum().backward()


def _recur():
    y, state = gated_delta_rule.fused(**gated_delta_rule.sample(9, 8), keeps_state=True)
    (y.sum() + state.sum()).backward()
    gated_delta_rule.DECAY_GATE.fused(*gated_delta_rule.DECAY_GATE.sample(9, 8).values()).sum().backward()
    convolution.fused(**convolution.sample_packed(9, 8), activation="silu").sum().backward()


def _adapt():
    x, weight, bias, low, low_weight = (torch.randn(shape) for shape in ((9, 8), (4, 8), (4,), (9, 2), (4, 2)))
    DIRECT.kernels.lora_slots(x, torch.empty(9, 2), 2, 0.5, False)
    DIRECT.kernels.lora_gemm(x, weight, bias, low, low_weight, torch.empty(9, 4), None, False)
    DIRECT.kernels.dropout(x, torch.tensor([5]), torch.empty_like(x), 0.25, False)


def _encode_and_decode_four_bits():
    weight = four_bit.encoded(DIRECT, torch.randn(9, 8))
    twice = {"scale_codes": weight.codes[:2].clone(), "scale_levels": torch.rand(256), "scale_offset": torch.ones(1)}
    four_bit.decoded(DIRECT, weight._replace(scales=torch.ones(1), scale_block=8, **twice))


def optimize(device="cpu"):
    """Each of the optimizer's kernels. The last step has codes."""
    weight = torch.nn.Parameter(torch.randn(9, 8, device=device))
    weight.grad = torch.randn_like(weight)
    plain, coded = (fusedops.optim.AdamW([weight], max_grad_norm=1.0, state_bits=bits) for bits in (32, 8))
    plain.step()
    coded.load_state_dict(plain.state_dict())
    plain.load_state_dict(coded.state_dict())
    coded.load_state_dict(copy.deepcopy(coded.state_dict()))  # The step must leave those calls' arrays as they are.
    coded.grad_scale, coded.found_inf = torch.ones((), device=device), torch.zeros((), device=device)
    coded.step()


def _gemm_call(kernel):
    """Every row of every output is written."""
    fixed = dict.fromkeys(("gathered", "biased", "scaled", "separate", "all_outputs", "updated"), True)
    fixed |= dict.fromkeys(("scattered", "accumulate", "bad_indices", "workspace"), False)
    sizes = {"sizes": (4, 5), "rest": 0, "inputs": 8, "outputs": 16, "rank": 3}
    call = getattr(GemmDraw(0, "cpu", **fixed, **sizes, dtype=torch.float32, layout="halves"), kernel)()
    arguments = [call[name] for name, *_ in _C.KERNELS[kernel]]
    arguments = [arg.contiguous() if torch.is_tensor(arg) else arg for arg in arguments]
    getattr(_C, kernel)(*arguments)
    return arguments


@functools.cache
def valid_calls():
    """{kernel: its arguments}, as CPU tensors that must be left as they are. Outputs hold their right answers."""
    torch.manual_seed(0)
    with recorded_launches() as launches:
        for op in OPS:
            inputs = op.sample(9, 8)
            run(op.fused, inputs, random_grads(op, inputs))
        _route_and_combine()
        _cast_and_multiply_fp8()
        _add_up_splits()
        _pass_through_a_gate()
        _take_losses()
        _attend()
        _recur()
        _adapt()
        optimize()
        _encode_and_decode_four_bits()
        dy, x, weight = torch.randn(9, 4), torch.randn(9, 8), torch.randn(4, 8)
        DIRECT.kernels.dense_gradients(dy, x, weight, torch.empty_like(x), torch.empty_like(weight), None, False, False)
    return dict(launches) | {kernel: _gemm_call(kernel) for kernel in GEMM_KERNELS}
