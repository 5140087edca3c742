"""The losses. "eager" widens the logits to fp32, as Hugging Face does, and "native" is `F.linear_cross_entropy`."""

import importlib
import math
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

import fusedops
from benchmarks.building import leaf, liger, parameter
from benchmarks.case import Built, Case, Op, Variant
from benchmarks.targets import Memory, Speedup

_IGNORED = -100
# torch's default chunks are a few hundred tokens, too few to hide that each one rereads the weight's gradient.
_NATIVE_CHUNK_TOKENS = 4096


def _inputs(device, tokens, hidden, vocabulary, half_ignored=False, frozen=False):
    weight = parameter(device, vocabulary, hidden).requires_grad_(not frozen)
    labels = torch.randint(vocabulary, (tokens,))
    if half_ignored:
        labels[torch.randperm(tokens)[: tokens // 2]] = _IGNORED
    return [leaf(device, tokens, hidden), weight, labels.to(device)]


def _eager(hidden, weight, labels, reduction="mean"):
    return F.cross_entropy(F.linear(hidden, weight).float(), labels, reduction=reduction)


def _native(hidden, weight, labels, reduction="mean"):
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=_NATIVE_CHUNK_TOKENS)
    return F.linear_cross_entropy(hidden, weight, labels, reduction=reduction, options=options)


def _liger(hidden, weight, labels, reduction="mean"):
    function = liger("fused_linear_cross_entropy", "LigerFusedLinearCrossEntropyFunction")
    return function(hidden, weight, labels, None, None, _IGNORED, 0.0, 0.0, reduction)[0]


def _log_probs(loss):
    return lambda hidden, weight, labels: -loss(hidden, weight, labels, "none")


def _with_all_labels(hidden, weight, labels):
    every = labels.where(labels != _IGNORED, torch.randint_like(labels, len(weight)))
    return lambda hidden, weight, labels: fusedops.linear_cross_entropy(hidden, weight, every)


def _flops(hidden, weight, labels, labelled=1.0):
    return (6 if weight.requires_grad else 4) * labelled * len(hidden) * weight.numel()


def _two_heads(device, tokens, hidden, teacher_hidden, vocabulary):
    student = [leaf(device, tokens, hidden), parameter(device, vocabulary, hidden)]
    teacher = leaf(device, tokens, teacher_hidden), parameter(device, vocabulary, teacher_hidden)
    return student + [each.detach() for each in teacher]


def _eager_divergence(hidden, weight, teacher_hidden, teacher_weight, beta):
    log_p = F.linear(hidden, weight).float().log_softmax(-1)
    log_q = F.linear(teacher_hidden, teacher_weight).float().log_softmax(-1)
    kl = partial(F.kl_div, reduction="batchmean", log_target=True)
    if beta == 0:
        return kl(log_p, log_q)
    log_m = torch.logaddexp(log_p + math.log(1 - beta), log_q + math.log(beta))
    return beta * kl(log_m, log_q) + (1 - beta) * kl(log_m, log_p)


def _trl_divergence(hidden, weight, teacher_hidden, teacher_weight, beta):
    function = importlib.import_module("trl.trainer.distillation_trainer")._chunked_divergence_loss
    mask = torch.ones(1, len(hidden), dtype=torch.int64, device=hidden.device)
    return function(hidden[None], teacher_hidden[None], weight, teacher_weight, mask, beta)[0]


def _divergence(beta):
    return Op(
        inputs=_two_heads,
        ours=partial(fusedops.linear_divergence, beta=beta),
        eager=lambda *heads: _eager_divergence(*heads, beta),
        traffic=lambda hidden, weight, *teacher: 3 * (hidden.nbytes + weight.nbytes) + sum(t.nbytes for t in teacher),
        flops=lambda hidden, weight, _, teacher_weight: len(hidden) * (6 * weight.numel() + 2 * teacher_weight.numel()),
        liger=lambda *heads: liger("fused_linear_jsd", "LigerFusedLinearJSDFunction")(
            *heads, None, beta, _IGNORED, 1.0
        ),
        trl=partial(_trl_divergence, beta=beta),
        shares_inputs=True,
        cpu_sizes={"hidden": 32, "teacher_hidden": 64, "vocabulary": 100},
    )


_HAS_NATIVE = hasattr(F, "linear_cross_entropy")

LINEAR_CROSS_ENTROPY = Op(
    inputs=_inputs,
    ours=fusedops.linear_cross_entropy,
    eager=_eager,
    traffic=lambda hidden, weight, labels: 3 * (hidden.nbytes + weight.nbytes),
    flops=_flops,
    native=_native if _HAS_NATIVE else None,
    liger=_liger,
    shares_inputs=True,
    cpu_sizes={"hidden": 32, "vocabulary": 100},
)
HALF_IGNORED = replace(
    LINEAR_CROSS_ENTROPY,
    inputs=partial(_inputs, half_ignored=True),
    flops=partial(_flops, labelled=0.5),
    variants={"all-labels": Variant(Built(_with_all_labels))},
)
TOKEN_LOG_PROBS = replace(
    LINEAR_CROSS_ENTROPY,
    ours=fusedops.token_log_probs,
    eager=_log_probs(_eager),
    native=_log_probs(_native) if _HAS_NATIVE else None,
    liger=_log_probs(_liger),
)
CROSS_ENTROPY = Op(
    inputs=lambda device, tokens, vocabulary: [
        leaf(device, tokens, vocabulary),
        torch.randint(vocabulary, (tokens,), device=device),
    ],
    ours=fusedops.cross_entropy,
    eager=lambda logits, labels: F.cross_entropy(logits.float(), labels),
    traffic=lambda logits, labels: 3 * logits.nbytes,  # A read in each direction, and the gradient.
    liger=lambda logits, labels: liger("cross_entropy", "LigerCrossEntropyFunction")(logits, labels, None)[0],
    cpu_sizes={"vocabulary": 100},
)

_LLAMA, _QWEN3 = {"hidden": 4096, "vocabulary": 128256}, {"hidden": 1024, "vocabulary": 151936}
_DISTILLED = _QWEN3 | {"teacher_hidden": 4096}
_faster, _smaller = partial(Speedup, over="compile"), partial(Memory, over="compile")

CASES = [
    Case("loss 8192x4096x128256", LINEAR_CROSS_ENTROPY, 8192, _LLAMA, (_faster(1.02), _smaller(1.05))),
    Case("loss 16384x1024x151936", LINEAR_CROSS_ENTROPY, 16384, _QWEN3, (_faster(1.12), _smaller(0.4))),
    Case("loss half ignored 8192x4096", HALF_IGNORED, 8192, _LLAMA, (_faster(1.6),)),
    Case("loss half ignored 16384x1024", HALF_IGNORED, 16384, _QWEN3, (_faster(1.6),)),
    Case("loss frozen head 8192x4096", LINEAR_CROSS_ENTROPY, 8192, _LLAMA | {"frozen": True}),
    Case("loss token_log_probs 16384x1024", TOKEN_LOG_PROBS, 16384, _QWEN3),
    Case("loss token_log_probs frozen head", TOKEN_LOG_PROBS, 16384, _QWEN3 | {"frozen": True}, (_faster(1.1),)),
    Case("loss divergence 8192x1024x151936", _divergence(0.5), 8192, _DISTILLED, (Speedup(1.15), _smaller(0.5))),
    Case("loss divergence forward KL", _divergence(0.0), 8192, _DISTILLED),
    Case("loss cross_entropy 8192x128256", CROSS_ENTROPY, 8192, {"vocabulary": 128256}),
]
