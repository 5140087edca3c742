"""A small language model learns real text in FP8 as it does in bf16. Run with -s to see the losses."""

import functools
from pydoc_data.topics import topics

import torch
from torch.nn.functional import cross_entropy, gelu

from fusedops import fp8, nn
from tests.support.fp8_reference import each_recipe

STEPS, BATCH, RATE = 300, 64, 1e-3
BYTES, CONTEXT, WIDTH = 128, 8, 128
ALLOWED = 0.02


class _Model(torch.nn.Module):
    """Predicts a byte from those before it. Only the Linears' weights train, so nothing can make up for them."""

    def __init__(self):
        super().__init__()
        self.register_buffer("embedding", torch.randn(BYTES, WIDTH // CONTEXT).bfloat16())
        self.first, self.second, self.head = (
            nn.Linear(WIDTH, outputs, bias=False, params_dtype=torch.bfloat16) for outputs in (WIDTH, WIDTH, BYTES)
        )

    def forward(self, windows):
        hidden = gelu(self.first(self.embedding[windows[:, :-1]].flatten(1)))
        hidden = hidden + gelu(self.second(hidden))
        return cross_entropy(self.head(hidden).float(), windows[:, -1])


@functools.cache
def _final_loss(device, recipe=None, fp8_parameters=False, masters=True):
    """The mean over the last 50 batches, each before it was trained on. Every run has the same start and batches."""
    torch.manual_seed(0)
    text = torch.tensor(list("\n".join(topics.values()).encode("ascii", "ignore")))
    batches = text[torch.randint(len(text) - CONTEXT, (STEPS, BATCH, 1)) + torch.arange(CONTEXT + 1)].to(device)
    with fp8.fp8_model_init(fp8_parameters, recipe):
        model = _Model().to(device)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True), []
    for windows in batches:
        with fp8.fp8_autocast(recipe is not None, recipe):
            loss = model(windows)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        if not masters:
            for parameter, state in optimizer.state.items():
                del state["master_weight"]
                parameter._master.drop()
    assert all(isinstance(each, fp8.Fp8Tensor) == fp8_parameters for each in model.parameters())
    return torch.stack(losses[-50:]).mean().item()


def _excess(device, *settings):
    loss, reference = _final_loss(device, *settings), _final_loss(device)
    print(f"loss {loss:.4f} against bf16's {reference:.4f}: {loss / reference - 1:+.2%}")
    assert reference < 2.9, "the bytes' frequencies alone would give about 3.2"
    return loss / reference - 1


@each_recipe
def test_fp8_gemms(device, recipe):
    assert 0 < abs(_excess(device, recipe)) < ALLOWED


@each_recipe
def test_fp8_parameters(device, recipe):
    assert 0 < abs(_excess(device, recipe, True)) < ALLOWED


@each_recipe
def test_rounding_each_step_to_nearest_would_fail(device, recipe):
    assert _excess(device, recipe, True, False) > 2 * ALLOWED
