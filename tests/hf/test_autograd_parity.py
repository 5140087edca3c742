"""What autograd allows on the stock model: writing to what it does not save, empty gradients and idle experts."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

import fusedops

from .models import assert_same, calls, gradients, small, tiny, tiny_config, tiny_moe, tokens, twins
from .test_layer_fusion_patterns import load
from .test_moe_blocks import ListBlock, llama4, moe_step

pytestmark = pytest.mark.usefixtures("any_size_is_enough")
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])


def assert_close(ours, stock):
    """To bf16's rounding. A gradient from overwritten values is off by its own size."""
    assert ours.keys() == stock.keys()
    for name, expected in stock.items():
        assert (ours[name] - expected).float().norm() <= 0.06 * expected.float().norm(), name


def written_after_forward(block, samples, target, frozen, autocast):
    """The gradients if one input or parameter is overwritten between the passes."""
    block.zero_grad()
    block.requires_grad_(frozen != "parameters")
    leaves = [each.clone().requires_grad_(frozen != "inputs" and each.is_floating_point()) for each in samples]
    inputs = [each.clone() for each in leaves]
    with torch.autocast(samples[0].device.type, torch.bfloat16, enabled=autocast):
        y = block(*inputs)
    y = y[0] if isinstance(y, tuple) else y
    with torch.no_grad():
        written = [*inputs, *block.parameters()][target]
        before = written.clone()
        written.fill_(1)
        try:
            y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(3)).to(y))
        finally:
            written.copy_(before)
    return gradients(block) | {place: each.grad for place, each in enumerate(leaves) if each.grad is not None}


def rows(count=1):
    return [torch.randn(2, 68, 64) for _ in range(count)]


def experts():
    block = tiny_moe("mixtral").model.layers[0].mlp.experts
    return block, [torch.randn(136, 64), torch.rand(136, 4).topk(2).indices, torch.rand(136, 2)]


def adapted_mlp():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, target_modules=["gate_proj", "up_proj", "down_proj"], init_lora_weights=False)
    return peft.inject_adapter_in_model(config, LlamaMLP(tiny_config("llama")))


BLOCKS = {
    "llama norm": lambda: (LlamaRMSNorm(64), rows()),
    "gemma norm": lambda: (GemmaRMSNorm(64), rows()),
    "layer norm": lambda: (nn.LayerNorm(64), rows()),
    "hand-written layer norm": lambda: (CohereLayerNorm(64), rows()),
    "gated norm": lambda: (Qwen3NextRMSNormGated(64), rows(2)),
    "mlp": lambda: (LlamaMLP(tiny_config("llama")), rows()),
    "list of experts": lambda: (ListBlock(), rows()),
    "llama 4": lambda: (llama4(), rows()),
}
if not transformers.__version__.startswith("4."):
    BLOCKS["experts"] = experts


def assert_writes_work_as_on_stock(block, stock, samples, autocast):
    compared = 0
    for frozen in (None, "inputs", "parameters"):
        for target in range(len(samples) + len(list(stock.parameters()))):
            try:
                expected = written_after_forward(stock, samples, target, frozen, autocast)
            except RuntimeError as error:
                if "inplace operation" not in str(error):
                    raise
                continue
            assert_close(written_after_forward(block, samples, target, frozen, autocast), expected)
            compared += 1
    return compared


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.bfloat16, False), (torch.float32, False), (torch.float32, True)]
)
def test_what_stock_does_not_save_may_be_written_to(name, dtype, autocast, device):
    block, samples = BLOCKS[name]()
    stock, block, report = twins(block.to(device, dtype))
    samples = [each.to(device, dtype if each.is_floating_point() else None) for each in samples]
    compared = assert_writes_work_as_on_stock(block, stock, samples, autocast)
    block(*samples)
    assert all(fused > compared and not fallbacks for fused, fallbacks in calls(report).values()) and calls(report)


@each_dtype
@pytest.mark.parametrize("gemma", [False, True])
def test_our_rms_norm_module_allows_the_same_writes(gemma, dtype, device):
    stock = (GemmaRMSNorm if gemma else LlamaRMSNorm)(64).to(device, dtype)
    ours = fusedops.nn.RMSNorm(64, offset=float(gemma), weight_in_fp32=gemma, device=device, dtype=dtype)
    assert assert_writes_work_as_on_stock(ours, stock, [rows()[0].to(device, dtype)], False)


def step_of(forward, module, x):
    x = x.clone().requires_grad_()
    forward(x * 1).float().square().sum().backward()
    return {"dx": x.grad, **gradients(module)}


def test_the_input_of_fp32_adapters_may_be_written_to(device):
    mlp = adapted_mlp().to(device)
    for parameter in mlp.parameters():
        parameter.data = parameter.data if parameter.requires_grad else parameter.data.bfloat16()
    stock, mlp, report = twins(mlp)
    x = rows()[0].to(device, torch.bfloat16)
    assert_close(*[step_of(lambda x, each=each: x.add_(each(x)), each, x) for each in (mlp, stock)])
    assert report.joins.joined["lora"] == 3


WRITES = {
    "x += self.q(self.norm(x)); return x": None,
    "x = x + x.cos(); y = self.norm(x); x += self.q(y); return x": None,
    "x = x + x.cos(); r = x; x = self.norm(x); r += self.q(x); return r": None,
    "r = x; y = self.norm(x); x += self.q(y); return r + x": None,
    "z = x; r = x; x = self.norm(x); x = r + self.q(x); z *= 2; return x + z": "residual_norm",
    "z = x.sin(); q = self.norm(x); k = self.k_norm(z); q, k = apply_rotary_pos_emb(q, k, cos, sin)\n"
    "x += q; z += k; return x * z": "norm_rope",
}


@pytest.mark.parametrize("statements", WRITES)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_forward_that_writes_to_a_norms_input(statements, checkpointed, device, tmp_path):
    """A checkpoint turns off autograd's check, so there the gradients would be silently wrong."""
    toy = load(tmp_path / "toy.py", statements.replace("x.cos()", "x * 2").replace("x.sin()", "x * 3"))[1]
    stock, toy, report = twins(toy.to(device, torch.bfloat16), mlp=False)
    x = torch.randn(2, 3, 8, 8).to(device, torch.bfloat16)

    def step(module):
        if checkpointed:
            return step_of(lambda x: checkpoint(lambda x: module(x * 1), x, use_reentrant=False), module, x)
        return step_of(module, module, x)

    assert_close(step(toy), step(stock))
    assert report.calls["norm"].fused and list(report.joins.joined) == [*filter(None, [WRITES[statements]])]


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text"])
@pytest.mark.parametrize("watched", ["layers.0", "layers.1", "q_proj", "o_proj", "down_proj", "embed_tokens"])
def test_a_result_that_a_hook_keeps_may_be_written_to(model_type, watched, device):
    stock, model, report = twins(tiny(model_type, device, torch.bfloat16, attn_implementation="eager"))

    def step(model):
        kept, ids = [], tokens(device)
        for name, module in model.named_modules():
            if name.endswith(watched):
                module.register_forward_hook(lambda _, args, y: kept.append(y[0] if isinstance(y, tuple) else y))
        loss = model(ids, labels=ids, use_cache=False).loss
        for each in kept:
            each.detach().fill_(1)
        loss.backward()
        return gradients(model)

    assert_close(step(model), step(stock))
    assert report.joins.joined["residual_norm"] and calls(report)["norm"][1] == 0


def test_a_gradient_with_no_memory(device):
    model = small("qwen3", device).model
    report = fusedops.patch(model, strict=True)
    model(tokens(device)).last_hidden_state.sgn().sum().backward()
    assert report.calls["norm"].fused and not any(each.grad.any() for each in model.parameters())


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_block_has_stocks_gradients(strict, device):
    stock, block, _ = twins(nn.Sequential(LlamaRMSNorm(64), LlamaMLP(tiny_config("llama"))).to(device))
    x = rows()[0].to(device)
    exported = torch.export.export(block, (x,), strict=strict).module()
    assert_same(step_of(exported, exported, x), step_of(stock, stock, x))


class SkippingBlock(ListBlock):
    """Skips idle experts, as transformers 4's Mixtral does. Its OLMoE, like `ListBlock`, calls them on no tokens."""

    def forward(self, x):
        flat = x.view(-1, x.shape[-1])
        logits = self.gate(flat)
        scores, index = self.weigh(logits).topk(self.top_k)
        y = torch.zeros_like(flat)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(index == number)
            if len(rows):
                y.index_add_(0, rows, expert(flat[rows]) * scores[rows, slots, None].to(x.dtype))
        return y.view(x.shape), logits


LISTS = {"skipping": lambda: SkippingBlock(8, 32), "calling": lambda: ListBlock(8, 32)}
if transformers.__version__.startswith("4."):
    LISTS["mixtral"] = lambda: tiny_moe("mixtral", num_local_experts=8).model.layers[0].block_sparse_moe.eval()
    LISTS["qwen3_moe"] = lambda: tiny_moe("qwen3_moe", moe_intermediate_size=32).model.layers[0].mlp
    LISTS["olmoe"] = lambda: tiny("olmoe", num_experts=8, num_experts_per_tok=2).model.layers[0].mlp


@pytest.mark.parametrize("name", LISTS)
@pytest.mark.parametrize("fp8", [None, fusedops.fp8.DelayedScaling()], ids=["fp32", "fp8"])
def test_an_idle_expert_has_a_gradient_only_if_stocks_has(name, fp8, device):
    stock, block, report = twins(LISTS[name]().to(device), fp8=fp8)
    expected, ours = moe_step(stock, device, tokens=2), moe_step(block, device, tokens=2)
    assert ours.keys() == expected.keys()
    assert any(each.grad is None for each in stock.parameters()) == (name not in ("calling", "olmoe"))
    if fp8 is None:
        assert_same(ours, expected)
    assert calls(report)["moe"] == (1, 0)


def test_an_idle_expert_does_not_move(device):
    stock, block, _ = twins(SkippingBlock(8).to(device), strict=True)
    initial = copy.deepcopy(stock.state_dict())
    for each, run in ((stock, stock), (block, torch.compile(block, backend="aot_eager"))):
        moe_step(run, device, tokens=1)
        torch.optim.AdamW(each.parameters(), weight_decay=10).step()
    moved = [{name for name, w in each.named_parameters() if not w.equal(initial[name])} for each in (stock, block)]
    assert moved[0] == moved[1] and len(moved[0]) == 1 + 2 * 3
