"""`nn.Llama4MoE` against Llama4TextMoe. Runs under transformers 4.57 and 5."""

import itertools
from dataclasses import astuple
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from transformers import Llama4TextConfig
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

import fusedops
from fusedops import KernelConfig
from fusedops.autograd import autotune
from fusedops.kernel_config import CANDIDATES
from fusedops.nn import Llama4MoE
from tests.support.accuracy import assert_accurate, assert_allclose, assert_same_bits, assert_same_results, run
from tests.support.memory import arguments_of, recorded_launches
from tests.support.moe_references import ROUTED
from tests.support.ops import each_dtype
from tests.support.refusals import assert_refused

TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 1e-3, torch.float32: 1e-5}
EXPLICIT = {
    "kernel_config_fwd": KernelConfig(128, 1, 4),
    "kernel_config_bwd_dX": KernelConfig(256, 2, 8),
    "kernel_config_bwd_dW": KernelConfig(128, 2, 2),
}
REFERENCE_OPTIONS = [
    {"overlap_router_shared": overlap, "permute_y": permute_y, **tiles}
    for overlap, permute_y, tiles in itertools.product((False, True), (False, True), ({"autotune": True}, EXPLICIT))
]
GATE_UP, DOWN = "experts.gate_up_proj", "experts.down_proj"
SHARED = [f"shared_expert.{name}_proj.weight" for name in ("gate", "up", "down")]


def small(top_k=1):
    return Llama4TextConfig(hidden_size=80, intermediate_size=128, num_local_experts=4, num_experts_per_tok=top_k)


def on(device, dtype, module_class, config, **options):
    """With weights that are not yet set, and were never anywhere else."""
    with torch.device("meta"):
        return module_class(config, **options).to(dtype).to_empty(device=device)


def reference_block(config, device, dtype=torch.bfloat16, std=0.1):
    theirs = on(device, dtype, Llama4TextMoe, config)
    for module in theirs.modules():
        if isinstance(module, torch.nn.Linear):
            module.reset_parameters()
    for weight in theirs.experts.parameters():
        weight.data.normal_(0, std)
    return theirs


def copy_of(theirs, config, **options):
    weight = theirs.router.weight
    return on(weight.device, weight.dtype, Llama4MoE, config, **options).copy_weights(theirs)


def sample(tokens, config, device, dtype=torch.bfloat16):
    """x and dout."""
    shapes = (1, tokens, config.hidden_size), (tokens, config.hidden_size)
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def results_of(block, x, dout, call=None):
    x, weights = x.detach().requires_grad_(), dict(block.named_parameters())
    out, logits = (block if call is None else call)(x)
    dx, *gradients = torch.autograd.grad(out, [x, *weights.values()], dout)
    results = {"out": out.detach(), "logits": logits.detach(), "dx": dx.view(out.shape)}
    return results | dict(zip(weights, gradients, strict=True))


def exact_expert(x, dout, gate_up, down, chosen, scores):
    """One expert's results in float64, and their terms. The slots that did not choose it are remote."""
    gate_up, down = (weight.detach().double()[None].requires_grad_() for weight in (gate_up, down))
    inputs = {"x": x, "gate_up": gate_up, "down": down, "top_k_index": (~chosen).long(), "top_k_scores": scores}
    with torch.no_grad():
        terms = ROUTED.terms([dout], *inputs.values())
    return run(ROUTED.reference, inputs, [dout]), terms


def assert_block_accurate(theirs, ours, eager, x, dout):
    """Expert by expert, since Scout's weights and gradients in float64 would not fit at once."""
    weights = {name: weight.detach() for name, weight in theirs.named_parameters()}
    x, dout, router = x[0].double().requires_grad_(), dout.double(), weights["router.weight"].double()
    index = eager["logits"].topk(theirs.top_k).indices
    scores = (x.detach() @ router.T).gather(1, index).sigmoid().requires_grad_()
    sums = {name: [0, 0] for name in ("out0", "dx", "dtop_k_scores")}

    def add_expert(gate_up, down, chosen, scores, summed):
        results = exact_expert(x, dout, gate_up, down, chosen, scores)
        for name in summed:
            sums[name] = [total + each[name] for total, each in zip(sums[name], results, strict=True)]
        return [[each[name][0] for each in results] for name in ("dgate_up", "ddown")]

    for expert in range(theirs.num_experts):
        gradients = add_expert(weights[GATE_UP][expert].T, weights[DOWN][expert].T, index == expert, scores, sums)
        for name, (exact, terms) in zip((GATE_UP, DOWN), gradients, strict=True):
            assert_accurate(ours[name][expert].T, eager[name][expert].T, exact, terms, name=f"{name}[{expert}]")

    gate, up, down = (weights[name] for name in SHARED)
    ones = torch.ones_like(scores[:, :1])
    dgate_up, ddown = add_expert(torch.cat([gate, up]), down, ones.bool(), ones, ("out0", "dx"))
    expected = dict(zip(SHARED, [*zip(*(each.chunk(2) for each in dgate_up), strict=True), ddown], strict=True))

    x, slope = x.detach(), (scores * (1 - scores)).detach()
    dlogits, terms = (x.new_zeros(len(x), len(router)).scatter(1, index, d * slope) for d in sums["dtop_k_scores"])
    expected["router.weight"] = dlogits.T @ x, terms.T @ x.abs()
    expected["dx"] = sums["dx"][0] + dlogits @ router, sums["dx"][1] + terms @ router.abs()
    for name, (exact, terms) in {"out": sums["out0"], **expected}.items():
        assert_accurate(ours[name], eager[name], exact, terms, name=name)


def assert_within_tolerance(ours, eager, names):
    for name in names:
        tolerance = TOLERANCES[ours[name].dtype]
        for part, wanted in zip(ours[name].chunk(16), eager[name].chunk(16), strict=True):
            assert_allclose({name: part}, {name: wanted}, tolerance, tolerance)


def assert_reference_case(config, tokens, device, dtype, all_options):
    """With the routed experts at zero, as in the original case, and then with weights."""
    for std in (0.0, 0.02):
        torch.manual_seed(42)
        theirs, (x, dout) = reference_block(config, device, dtype, std), sample(tokens, config, device, dtype)
        eager, passed = results_of(theirs, x, dout), None
        for options in all_options:
            block = copy_of(theirs, config, **options)
            ours = results_of(block, x, dout)
            with torch.no_grad():
                _, index, scores = block.route(x[0])
                dense_scores = torch.zeros_like(ours["logits"]).scatter(1, index, scores)
                assert_same_bits(dense_scores, theirs.router(x[0])[0], name="scores")
            if passed is None or not all(torch.equal(ours[name], passed[name]) for name in ours):
                passed = ours  # Equal results need not be judged again.
                assert_within_tolerance(ours, eager, ours.keys() - {"dx"} if std == 0 else ("out", "logits"))
                assert_block_accurate(theirs, ours, eager, x, dout)
            del block, ours
        del theirs, eager, passed


@pytest.mark.cuda
def test_scout():
    """One test, so that parallel workers do not each hold a copy."""
    try:
        assert_reference_case(Llama4TextConfig(), 1024, "cuda", torch.bfloat16, REFERENCE_OPTIONS)
    finally:
        torch.cuda.empty_cache()


@each_dtype
def test_scout_scaled_down(kernel_device, dtype):
    assert_reference_case(small(), 256, kernel_device, dtype, [*REFERENCE_OPTIONS, {"permute_x": True}])


@pytest.mark.parametrize("top_k", [2, 3])
def test_more_than_top_1(kernel_device, top_k):
    assert_reference_case(small(top_k), 256, kernel_device, torch.bfloat16, [{}, {"permute_y": False}])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_autocast(device, dtype):
    config = small()
    theirs, (x, dout) = reference_block(config, device, torch.float32), sample(256, config, device, dtype)
    ours, eager = (
        results_of(block, x, dout.bfloat16(), torch.autocast(device, torch.bfloat16)(block.__call__))
        for block in (copy_of(theirs, config, overlap_router_shared=True), theirs)
    )
    assert_block_accurate(theirs, ours, eager, x, dout.bfloat16())


def launched(block, x, dout):
    """The results, and each launch's arguments by name."""
    with recorded_launches() as launches:
        results = results_of(block, x, dout)
    return results, [{"kernel": launch[0], **arguments_of(launch)} for launch in launches]


def tiles_of(launches):
    return [(each["tile_columns"], each["cluster"], each["band"]) for each in launches if "band" in each]


def test_each_option_changes_the_path_but_not_the_bits(device):
    config = small()
    theirs, inputs = reference_block(config, device), sample(300, config, device)
    expected = results_of(copy_of(theirs, config), *inputs)
    for permute_x, permute_y in itertools.product((False, True), repeat=2):
        results, launches = launched(
            copy_of(theirs, config, permute_x=permute_x, permute_y=permute_y, **EXPLICIT), *inputs
        )
        assert_same_results(results, expected)
        up, down, through_down, *_ = (each for each in launches if "band" in each)
        assert (up["gather"] is not None) == permute_x
        assert (down["scatter"] is not None) == (through_down["gather"] is not None) == permute_y
        forward, dx, dw = (astuple(each) for each in EXPLICIT.values())
        assert tiles_of(launches) == [forward, forward, dx, dw, dx, dw]


def test_autotuning_times_each_gemm_once_for_a_bucket(device, monkeypatch):
    """The clock is a mock, and favours one candidate."""
    timed, fastest = [], CANDIDATES[3]

    def milliseconds(launch, configs, device):
        timed.append(configs)
        return [1.0 if config == fastest else 2.0 for config in configs]

    monkeypatch.setattr(autotune, "chosen", {})
    monkeypatch.setattr(autotune, "_milliseconds", milliseconds)
    monkeypatch.setattr(autotune, "_has_tiles", lambda x: True)
    config, given = small(), EXPLICIT["kernel_config_bwd_dW"]
    theirs = reference_block(config, device)
    for tokens, tuned, timings in ((70, False, 0), (70, True, 4), (128, True, 4), (129, True, 8)):
        block = copy_of(theirs, config, autotune=tuned, kernel_config_bwd_dW=given)
        _, launches = launched(block, *sample(tokens, config, device))
        chosen, dw = astuple(fastest if tuned else KernelConfig()), astuple(given)
        assert tiles_of(launches) == [chosen, chosen, chosen, dw, chosen, dw]
        assert len(timed) == timings
    assert all(set(configs) == set(CANDIDATES) for configs in timed)


@pytest.mark.cuda
@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_shared_expert_runs_on_a_second_stream(checkpointed):
    """Each stream in turn is held up, forward and backward, so that a missing wait or early reuse of memory shows."""
    config = small()
    theirs, streams = reference_block(config, "cuda"), []
    plain, block = (copy_of(theirs, config, overlap_router_shared=overlap) for overlap in (False, True))
    call = partial(checkpoint, block, use_reentrant=False) if checkpointed else block

    def hold_up(module, inputs, output):
        streams.append(torch.cuda.current_stream())
        torch.cuda._sleep(10_000_000)
        output.register_hook(lambda _: torch.cuda._sleep(10_000_000))

    for module in (block.shared_expert, block.router):
        with module.register_forward_hook(hold_up):
            for _ in range(3):
                x, dout = sample(300, config, "cuda")
                ours = results_of(block, x, dout, lambda x: call(x * 1))  # An input that only the block keeps alive.
                assert_same_results(ours, results_of(plain, x, dout))
    assert streams[0] != torch.cuda.current_stream() == streams[-1]


@pytest.mark.cuda
def test_graph_capture_turns_off_the_second_stream_and_timing(monkeypatch):
    config = small()
    theirs, (x, dout) = reference_block(config, "cuda"), sample(300, config, "cuda")
    plain, block = copy_of(theirs, config), copy_of(theirs, config, overlap_router_shared=True, autotune=True)
    with torch.cuda.stream(stream := torch.cuda.Stream()):  # torch's cuBLAS needs a warm-up, for the router.
        stream.wait_stream(torch.cuda.default_stream())
        results_of(plain, x, dout)
    monkeypatch.setattr(autotune, "chosen", {})
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        replayed = results_of(block, x, dout)
    x.normal_()
    graph.replay()
    assert_same_results(replayed, results_of(plain, x, dout))
    assert not autotune.chosen


def test_a_projection_that_is_not_plain_is_called(device):
    config = small()
    theirs, inputs = reference_block(config, device, torch.float32), sample(40, config, device, torch.float32)
    block = copy_of(theirs, config)
    for each in (block, theirs):
        each.shared_expert.up_proj.register_forward_hook(lambda module, inputs, output: 3 * output)
    results, launches = launched(block, *inputs)
    assert_allclose(results, results_of(theirs, *inputs), 1e-4, 1e-4)
    assert [each["kernel"] for each in launches if "dense" in each["kernel"]] == ["dense_gemm"] * 2 + [
        "dense_gradients"
    ] * 2


def test_no_tokens(device):
    config = small()
    results = results_of(copy_of(reference_block(config, device), config), *sample(0, config, device))
    assert (results["out"].shape, results["logits"].shape) == ((0, 80), (0, 4))
    assert not any(result.any() for result in results.values())


def test_copying_and_checking_weights():
    theirs, block = reference_block(small(), "cpu", torch.float32), fusedops.nn.Llama4MoE(small()).bfloat16()
    assert_refused(block.check_weights, [theirs], "router.weight", ValueError)
    block.copy_weights(theirs).check_weights(theirs)
    theirs.load_state_dict(block.state_dict())
    theirs.experts.down_proj.data[1, 2, 3] += 1
    assert assert_refused(block.check_weights, [theirs], DOWN, ValueError).endswith(f"differ in {DOWN}")
    assert_refused(block.copy_weights, [theirs.experts], "router.weight", ValueError)
    theirs.router = torch.nn.Linear(80, 1, bias=False)  # It would broadcast.
    assert_refused(block.copy_weights, [theirs], "router.weight", ValueError)


def test_bad_options_and_input():
    assert_refused(Llama4MoE, [small(2)], "permute_x", ValueError, permute_x=True)
    assert_refused(ROUTED.fused, list(ROUTED.sample(5, 8).values()), "permute_x", ValueError, permute_x=True)
    for name in EXPLICIT:
        assert_refused(Llama4MoE, [small()], name, TypeError, **{name: (128, 1, 4)})
    assert_refused(KernelConfig, [64], "tile_columns", ValueError)
    assert_refused(Llama4MoE(small()), [torch.ones(3, 160)], "hidden_states", ValueError)
