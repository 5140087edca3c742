"""Causal attention. "eager" is SDPA as transformers calls it, and "flash" is torch's FlashAttention-2."""

import itertools

import torch
import torch.nn.functional as F

import fusedops
from benchmarks.building import leaf
from benchmarks.case import Built, Case, Op, Variant
from benchmarks.targets import Speedup, Time

_DOCUMENTS = (244, 239, 492, 425, 1186, 1046, 467, 110, 778, 219, 796, 770, 662, 1619, 1470, 493, 203, 154, 947, 1135)
_DOCUMENTS += (971, 173, 458, 1327)


def _inputs(device, tokens, sequences, heads, kv_heads, width):
    return [leaf(device, sequences, tokens // sequences, count, width) for count in (heads, kv_heads, kv_heads)]


def _attention(window=None, documents=()):
    def ends(q):
        """Documents are cut off at the batch's end, which comes early on the CPU."""
        return [
            min(end, len(q) * q.shape[1]) for end in itertools.accumulate(documents or [q.shape[1]] * len(q), initial=0)
        ]

    def boundaries(q):
        return torch.tensor(ends(q), dtype=torch.int32, device=q.device)

    def ours(q, k, v):
        cu_seqlens = boundaries(q) if documents else None
        return lambda q, k, v: fusedops.attention(q, k, v, causal=True, window=window, cu_seqlens=cu_seqlens)

    def sdpa(q, k, v):
        mask, key = None, torch.arange(q.shape[1], device=q.device)
        if window or documents:
            document = torch.bucketize(key, boundaries(q), right=True)
            mask = (key <= key[:, None]) & (key > key[:, None] - (window or len(key))) & (document == document[:, None])
        # Only the causal kernels up to a width of 256 take grouped heads.
        repeats = 1 if mask is None and q.shape[3] <= 256 else q.shape[2] // k.shape[2]

        def call(q, k, v):
            k, v = (x.repeat_interleave(repeats, 2) if repeats > 1 else x for x in (k, v))
            by_head = [x.transpose(1, 2) for x in (q, k, v)]
            y = F.scaled_dot_product_attention(*by_head, mask, is_causal=mask is None, enable_gqa=repeats == 1)
            return y.transpose(1, 2)

        return call

    def flash(q, k, v):
        from torch.nn.attention.varlen import varlen_attn

        bounds, longest, reach = boundaries(q), max(documents or [q.shape[1]]), (window or 0) - 1
        return lambda *qkv: varlen_attn(
            *(x.flatten(0, 1) for x in qkv), bounds, bounds, longest, longest, window_size=(reach, 0)
        )

    def flops(q, k, v):
        lengths = [end - start for start, end in itertools.pairwise(ends(q))]
        pairs = sum(min(position + 1, window or length) for length in lengths for position in range(length))
        return 14 * pairs * q.shape[2] * q.shape[3]  # Two products in forward, and at least five in backward.

    return Op(
        inputs=_inputs,
        ours=Built(ours),
        eager=Built(sdpa),
        traffic=lambda q, k, v: 3 * (2 * q.nbytes + k.nbytes + v.nbytes),
        flops=flops,
        flash=Built(flash),
        variants={"portable": Variant(Built(ours), fusedops.portable_kernels)},
        shares_inputs=True,
    )


def _case(name, sequences, positions, heads, kv_heads, width, *targets, **mask):
    sizes = {"sequences": sequences, "heads": heads, "kv_heads": kv_heads, "width": width}
    without = ("compile", "flash") if width > 256 else ("compile",)
    return Case(f"attention {name}", _attention(**mask), sequences * positions, sizes, targets, without=without)


_PORTABLE = Speedup(0.91, over="flash", of="portable")

CASES = [
    _case("4x2048x64", 4, 2048, 32, 8, 64, Time(0.90), _PORTABLE),
    _case("2x4096x128", 2, 4096, 32, 8, 128, Time(2.04), _PORTABLE),
    _case("1x32768x128", 1, 32768, 32, 8, 128, Time(54)),
    _case("2x4096x256", 2, 4096, 16, 4, 256, Time(2.9)),
    _case("24 documents", 1, sum(_DOCUMENTS), 16, 8, 128, Time(0.94), documents=_DOCUMENTS),
    _case("window 512", 2, 4096, 8, 4, 256, Time(0.62), window=512),
    _case("2x4096x512", 2, 4096, 8, 4, 512, Speedup(3, over="eager")),
]
