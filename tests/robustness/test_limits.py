"""Each limit of docs/limits.md: the op is right at it, and refuses one more. Vast inputs are broadcast."""

import numpy as np
import pytest
import torch

import fusedops
from fusedops import _C, nn
from fusedops.hf.moe import speed
from fusedops.ops.gemm import Gate
from tests.support import head, layers
from tests.support.accuracy import assert_same_results, run
from tests.support.memory import recorded_allocations
from tests.support.moe_references import MOE
from tests.support.ops import NORM_ROPE, NORMS, RMS_NORM, ROPE, check, each_of, randn


def vast(device, *shape, dtype=torch.float32):
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def assert_refused_at_once(message, function, *arguments):
    with recorded_allocations() as allocated, pytest.raises(ValueError, match=message):
        function(*arguments)
    assert sum(each.nbytes for each in allocated) < 2**20


@pytest.mark.parametrize(("experts", "k"), [(4096, 2), (512, 16), (64, 32)])
def test_many_experts(device, experts, k):
    """A few, spread from the first place to the last among idle ones, give the bits that they give alone."""
    few = MOE.sample(40, 8, torch.float32, device, experts=k + 2, k=k)
    grads, places = [torch.randn_like(few["x"])], torch.linspace(0, experts - 1, k + 2, device=device).round().long()

    def spread(stack):
        return stack.new_zeros(experts, *stack.shape[1:]).index_copy(0, places, stack)

    expected = check(MOE, few, grads).ours
    many = few | {name: spread(few[name]) for name in MOE.parameters} | {"top_k_index": places[few["top_k_index"]]}
    expected |= {f"d{name}": spread(expected[f"d{name}"]) for name in MOE.parameters}
    assert_same_results(run(MOE.fused, many, grads), expected)


def test_too_many_experts(device):
    inputs = MOE.sample(4, 8, device=device, experts=4097)
    assert_refused_at_once("4097 experts but must have from 1 to 4096", fusedops.moe_experts, *inputs.values())


def test_a_patched_block_with_too_many_experts_is_left_to_its_own_code(device):
    weights = vast(device, 16, 8), vast(device, 8, 8)
    assert speed.slower_reason(8, 4096, weights) is None
    assert "no more than 4096 experts" in speed.slower_reason(8, 4097, weights)


def test_slots(device):
    def routed(tokens, k):
        return vast(device, tokens, 8), vast(device, tokens, k, dtype=torch.int64), vast(device, tokens, k)

    weights = vast(device, 16, 16, 8), vast(device, 16, 8, 8)
    x, *routing = routed(2**31 - 1, 1)
    _C.moe_experts(x, *weights, *routing, None, None, *Gate())
    x, *routing = routed(2**27, 16)
    assert_refused_at_once(r"134217728 tokens of 16 slots.*2\^31", fusedops.moe_experts, x, *weights, *routing)


def assert_exports_without_a_bound(function, draw, least):
    class Module(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    sample, inputs = draw(least + 3), draw(least + 8)
    shapes = ({0: torch.export.Dim("tokens", min=least)},) * len(sample)
    exported = torch.export.export(Module(), sample, dynamic_shapes=(shapes,)).module()
    assert torch.equal(exported(*inputs), function(*inputs))


def test_the_limit_on_slots_does_not_bound_an_exported_size():
    gate_up, down = torch.randn(4, 16, 8), torch.randn(4, 8, 8)
    assert_exports_without_a_bound(
        lambda x, *routing: fusedops.moe_experts(x, gate_up, down, *routing),
        lambda tokens: (torch.randn(tokens, 8), torch.randint(4, (tokens, 2)), torch.rand(tokens, 2)),
        2,
    )


def test_the_head_s_limit_does_not_bound_an_exported_size():
    weight = torch.randn(10, 8)
    assert_exports_without_a_bound(
        lambda hidden, labels: fusedops.token_log_probs(hidden, weight, labels, chunk_tokens=4),
        lambda tokens: (torch.randn(tokens, 8), torch.randint(10, (tokens,))),
        16,
    )


def test_groups(device):
    most = _C.MAX_GROUPS
    weight = torch.arange(most + 1.0, device=device).view(-1, 1, 1)
    offsets = torch.zeros(most + 1, dtype=torch.int32, device=device)
    offsets[most - 2 :] = torch.tensor([1, 2, 2])
    x = torch.ones(2, 1, device=device)
    assert fusedops.grouped_linear(x, weight[:most], offsets[:most]).tolist() == [[most - 2], [most - 1]]
    message = "1048577 groups but may have at most 1048576"
    assert_refused_at_once(message, fusedops.grouped_linear, x, weight, offsets)


def test_a_layer_s_gemms(device):
    layer = layers.build("grouped", 8, 8, torch.float32, device, gemms=256)
    layers.check(layer, *layers.sample(layer, 512), splits=[2] * 256)
    with pytest.raises(ValueError, match="257 but may be at most 256"):
        nn.GroupedLinear(257, 2**20, 2**20, device=device)


def test_a_layer_s_rows(device):
    offsets = torch.empty(1, dtype=torch.int32, device=device)
    _C.host_split_offsets([2**31 - 1], offsets, 2**31 - 1)
    assert offsets.item() == 2**31 - 1
    layer = layers.build("grouped", 8, 8, torch.float32, device, gemms=2)
    for splits in ([2**30] * 2, torch.tensor([2**30] * 2, device=device)):
        assert_refused_at_once(r"2147483648 rows.*2\^31", layer, vast(device, 2**31, 8), splits)


@pytest.mark.parametrize("name", ["tokens", "classes", "columns"])
@pytest.mark.parametrize("function", [fusedops.linear_cross_entropy, fusedops.token_log_probs])
def test_the_head_s_sizes(device, function, name):
    def inputs(size):
        tokens, classes, columns = ({"tokens": 2, "classes": 2, "columns": 2} | {name: size}).values()
        return vast(device, tokens, columns), vast(device, classes, columns), vast(device, tokens, dtype=torch.int64)

    hidden, weight, labels = inputs(2**31 - 1)
    _C.linear_cross_entropy(hidden, weight, None, labels, None, None)
    assert_refused_at_once(rf"2147483648 {name}.*2\^31", function, *inputs(2**31))


@pytest.mark.parametrize("name", ["tokens", "classes", "columns"])
def test_a_teacher_s_sizes(device, name):
    tokens, classes, columns = ({"tokens": 2, "classes": 2, "columns": 2} | {name: 2**31}).values()
    inputs = [vast(device, rows, width) for width in (2, columns) for rows in (tokens, classes)]
    assert_refused_at_once(rf"2147483648 {name}.*2\^31", fusedops.linear_divergence, *inputs)


def test_the_classes_of_logits(device):
    ignored = torch.full((2,), -100, device=device)
    assert fusedops.cross_entropy(vast(device, 2, 2**31 - 1), ignored, reduction="sum") == 0
    assert_refused_at_once("2147483648 classes", fusedops.cross_entropy, vast(device, 2, 2**31), ignored)


def test_a_vocabulary_beyond_any_model_s(device):
    inputs = head.sample(8, 16, 2**19 + 3, torch.float32, device)
    check(head.LOSS, inputs, head.grads_for(inputs))


def test_a_chunk_size_that_numpy_would_overflow():
    inputs = head.sample(9, 16, 203).values()
    ours, expected = (fusedops.linear_cross_entropy(*inputs, chunk_tokens=size) for size in (np.int8(3), 3))
    assert ours == expected


def test_a_normed_head_s_channels(device):
    check(NORM_ROPE, NORM_ROPE.sample(3, 4096, torch.bfloat16, device))
    inputs = NORM_ROPE.sample(1, 4097, device=device)
    assert_refused_at_once("4097 channels but a head may have at most 4096", fusedops.norm_rope, *inputs.values())


@each_of(NORMS)
def test_a_row_may_be_of_any_width(device, op):
    check(op, op.sample(3, 2**17 + 8, torch.bfloat16, device))


def test_rope_takes_more_heads_than_a_grid_has_rows(device):
    inputs = ROPE.sample(1, 16, torch.bfloat16, device) | {"q": randn((2, 2**16 + 1, 1, 16), torch.bfloat16, device)}
    check(ROPE, inputs)


def test_leading_dimensions_that_cannot_be_merged(device):
    def strided(rank):
        return torch.randn((2,) * rank + (8,), device=device).permute(*reversed(range(rank)), rank)

    check(RMS_NORM, {"x": strided(8).requires_grad_(), "weight": randn(8, device=device)})
    assert_refused_at_once("too many leading dimensions", fusedops.rms_norm, strided(9), None)


def test_rank():
    x = np.full((1,) * 63 + (4,), 2, np.float32)
    np.testing.assert_array_equal(fusedops.rms_norm(x, None, 0.0), x / 2)
    assert_refused_at_once("65 dimensions", fusedops.rms_norm, torch.ones((1,) * 65), None)


def test_an_fp8_cast_s_tiles(device):
    def find_amax(*shape):
        amax, inverse_scales = torch.ones(1, device=device), torch.ones(shape[0], device=device)
        _C.fp8_cast_weight(vast(device, *shape), None, amax, None, None, inverse_scales, "e4m3", False)

    assert_refused_at_once(r"at most 2\^30 tiles", find_amax, 1, 2**22, 2**22 + 1)
