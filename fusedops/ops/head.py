"""The kernels of a language model's head, which work through the tokens in chunks, and the memory that they need.

Here `hidden` is a matrix. The labels and the other arrays by token may have any one shape.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusedops import _C
from fusedops.arrays import Array, Backend
from fusedops.ops import dense
from fusedops.ops.loss_options import Options, by_token, token_results

# Each chunk reads and writes all of an fp32 dweight, and only a long chunk's GEMMs hide that cost.
TRAINED_CHUNK, FROZEN_CHUNK = 4096, 2048

_FACTOR_COLUMNS, _SUM_COLUMNS, _SPARE_SUMS = _C.FACTOR_COLUMNS, _C.SUM_COLUMNS, _C.SPARE_SUMS
_TILE_ROWS, _TILE_COLUMNS, _BUSY_TILES = _C.GEMM_TILE_ROWS, _C.GEMM_TILE_COLUMNS, 256
_WIDE = 4096  # From here on, half of dweight's columns are multiplied as fast as all of them.
_MOST_SPLITS, _LEAST_SPLIT_CLASSES = 32, 2048

Gradients = tuple[Array | None, ...]  # (dhidden, dweight, dbias)
Flags = Sequence[bool]  # which of those are needed
Incoming = tuple[Array, Array | None]  # (dloss, divisor)


class Head(NamedTuple):
    hidden: Array
    weight: Array
    bias: Array | None
    labels: Array


class TokenResults(NamedTuple):
    losses: Array | None = None
    entropy: Array | None = None
    predicted: Array | None = None


class Kept(NamedTuple):
    """The last chunk's state: see csrc/ops/linear_cross_entropy.h. With one chunk, backward can start from it."""

    order: Array
    counts: Array
    factors: Array
    row_scales: Array


def _ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def chunk_size(hidden: Array, needs_dweight: bool, chunk_tokens: int | None) -> int:
    tokens, width = hidden.shape
    if chunk_tokens is None:
        if not needs_dweight:
            chunk_tokens = FROZEN_CHUNK
        elif tokens > TRAINED_CHUNK + 2 * width:
            chunk_tokens = TRAINED_CHUNK
        else:  # A lone chunk needs no fp32 copy of dweight, which saves as much memory as the extra logits take.
            chunk_tokens = tokens
    elif not isinstance(chunk_tokens, int):  # NumPy's narrow integers would overflow in the buffers' sizes.
        chunk_tokens = int(chunk_tokens)
    return max(tokens, 1) if tokens <= chunk_tokens else chunk_tokens


def _parts(backend: Backend, weight: Array, chunk: int, dhidden: Array, on_hopper: bool) -> Array | None:
    """fp32 room for a split-K GEMM of dhidden, which may have too few tiles to fill the GPU. None if not needed."""
    classes, width = weight.shape
    on_gpu, splits = backend.on_gpu(weight), 1
    tiles = _ceil_div(chunk, _TILE_ROWS) * _ceil_div(width, _TILE_COLUMNS)
    if dhidden.dtype == weight.dtype and (not on_gpu or (on_hopper and tiles >= _BUSY_TILES and not is_fp16(weight))):
        return None
    if on_gpu and weight.dtype != backend.float32:
        splits = max(1, min(_ceil_div(_BUSY_TILES, tiles), _MOST_SPLITS, classes // _LEAST_SPLIT_CLASSES))
    return backend.empty(weight, (splits, chunk, width), backend.float32)


def scratch(backend: Backend, weight: Array, chunk: int, packed: bool, dhidden: Array | None) -> tuple[Any, ...]:
    """The kernels' arguments from `packed` to `tf32`."""
    classes, width = weight.shape
    # A traced call allocates what every kernel may need, so that one graph serves any token count.
    may_ask = backend.on_gpu(weight) and weight.dtype != backend.float32 and not backend.traced
    on_hopper = may_ask and backend.suit_hopper((weight,))
    return (
        backend.empty(weight, (chunk, width)) if packed else None,
        None if dhidden is None else _parts(backend, weight, chunk, dhidden, on_hopper),
        None if on_hopper else dense.scratch(backend, weight, (chunk + classes) * width)[0],
        weight.dtype == backend.float32 and backend.allows_tf32(),
    )


def empty_gradients(
    backend: Backend, hidden: Array, weight: Array, needed: Flags, dhidden_dtype: Any, dweight_dtype: Any
) -> Gradients:
    return (
        backend.empty(hidden, hidden.shape, dhidden_dtype) if needed[0] else None,
        backend.empty(hidden, weight.shape, dweight_dtype) if needed[1] else None,
        backend.empty(hidden, (weight.shape[0],), backend.float32) if needed[2] else None,
    )


def empty_results(backend: Backend, head: Head, entropy: bool = False, predicted: bool = False) -> TokenResults:
    return TokenResults(*token_results(backend, head.hidden, head.labels, entropy, predicted))


def empty_state(backend: Backend, hidden: Array, classes: int, chunk: int) -> Kept:
    tokens = hidden.shape[0]
    chunks = 1 if tokens <= chunk else _ceil_div(tokens, chunk)
    return Kept(
        backend.empty(hidden, (tokens,), backend.int32),
        backend.empty(hidden, (chunks + 1,), backend.int32),
        backend.empty(hidden, (chunk, _ceil_div(classes, _FACTOR_COLUMNS) * _FACTOR_COLUMNS)),
        backend.empty(hidden, (chunk,), backend.float32),
    )


def run(
    backend: Backend,
    head: Head,
    options: Options,
    chunk: int,
    results: TokenResults,
    gradients: Gradients = (None, None, None),
    *,
    dlosses: Array | None = None,
    gain: float = 1.0,
    dentropy: Array | None = None,
    keep: bool = False,
) -> Kept:
    """Fills `results`, and the `gradients` of the sum of gain * dlosses * losses + dentropy * entropy."""
    hidden, weight = head.hidden, head.weight
    classes = weight.shape[0]
    state, sums = empty_state(backend, hidden, classes, chunk), None
    if backend.on_gpu(hidden):
        sums = backend.empty(hidden, (_ceil_div(classes, _SUM_COLUMNS) + _SPARE_SUMS, chunk), backend.float32)
    room = scratch(backend, weight, chunk, True, gradients[0])
    inputs = hidden, weight, head.bias, by_token(head.labels), by_token(dlosses), None, gain, by_token(dentropy)
    outputs = [by_token(each) for each in results]
    backend.kernels.head_loss(*inputs, *outputs, *state, keep, sums, *gradients, *room, *options)
    return state


def scaled(
    backend: Backend,
    values: Array,
    dtype: Any,
    gain: float = 1.0,
    dloss: Array | None = None,
    divisor: Array | None = None,
) -> Array:
    """values * gain * dloss / divisor, as a new array. `values` is fp32 and contiguous."""
    result = backend.empty(values, values.shape, dtype)
    backend.kernels.scale_gradient(by_token(values), dloss, divisor, gain, by_token(result))
    return result


def forward_only(
    backend: Backend, head: Head, options: Options, chunk_tokens: int | None, results: TokenResults
) -> None:
    run(backend, head, options, chunk_size(head.hidden, False, chunk_tokens), results)


def log_probs(backend: Backend, results: TokenResults) -> Array:
    return scaled(backend, results.losses, None, -1.0)


def narrowed(backend: Backend, gradient: Array | None, dtype: Any) -> Array | None:
    return gradient if gradient is None or gradient.dtype == dtype else scaled(backend, gradient, dtype)


def is_fp16(array: Array) -> bool:
    return str(array.dtype).rpartition(".")[2] == "float16"


def forward_of_sum(
    backend: Backend, head: Head, options: Options, chunk_tokens: int | None, results: TokenResults, needed: Flags
) -> Kept | Gradients:
    """Fills `results`, and returns what spares the backward pass of their sum from computing the logits again."""
    chunk = chunk_size(head.hidden, needed[1], chunk_tokens)
    # A frozen head's only gradient is far smaller than a chunk, which would be held until backward.
    if not any(needed) or (head.hidden.shape[0] <= chunk and not is_fp16(head.hidden) and not only_hidden(needed)):
        return run(backend, head, options, chunk, results, keep=any(needed))
    return early_gradients(backend, head, options, chunk, results, needed)


def kept_parameter_gradients(
    backend: Backend, hidden: Array, weight: Array, kept: Kept, incoming: Incoming, needed: Flags
) -> tuple[Array | None, Array | None]:
    """(dweight, dbias). A step's memory peaks here, so the scaled copy of a wide `hidden` is made a half at a time."""
    _, dweight, dbias = empty_gradients(backend, hidden, weight, (False, *needed[1:]), None, None)

    def launch(hidden: Array, weight: Array, dweight: Array | None, dbias: Array | None) -> None:
        room = scratch(backend, weight, kept.factors.shape[0], True, None)
        backend.kernels.head_gradients_of_kept(hidden, weight, *incoming, *kept, None, dweight, dbias, *room)

    if dweight is not None and hidden.shape[1] >= _WIDE and not backend.traced:
        half = _ceil_div(hidden.shape[1], 2 * _TILE_COLUMNS) * _TILE_COLUMNS
        launch(hidden[:, :half], weight[:, :half], dweight[:, :half], dbias)
        launch(hidden[:, half:], weight[:, half:], dweight[:, half:], None)
    elif needed[1] or needed[2]:
        launch(hidden, weight, dweight, dbias)
    return dweight, narrowed(backend, dbias, hidden.dtype)


def kept_hidden_gradient(backend: Backend, weight: Array, kept: Kept, incoming: Incoming) -> Array:
    """dhidden. It does not read `hidden`, so the caller may free that first."""
    dhidden = backend.empty(weight, (kept.order.shape[0], weight.shape[1]))
    shaped_as_hidden = weight[:1].expand_as(dhidden)
    room = scratch(backend, weight, kept.factors.shape[0], False, dhidden)
    backend.kernels.head_gradients_of_kept(shaped_as_hidden, weight, *incoming, *kept, dhidden, None, None, *room)
    return dhidden


def kept_gradients(
    backend: Backend, hidden: Array, weight: Array, kept: Kept, incoming: Incoming, needed: Flags
) -> Gradients:
    dweight, dbias = kept_parameter_gradients(backend, hidden, weight, kept, incoming, needed)
    return kept_hidden_gradient(backend, weight, kept, incoming) if needed[0] else None, dweight, dbias


def early_gain(hidden: Array, options: Options) -> float:
    """What gradients are multiplied by while the loss's own is unknown. In fp16, small probabilities would underflow.

    A logit's gradient is at most |logit_scale| (1 + 2 z_loss |lse|), which this keeps finite for an lse up to 4000.
    """
    if not is_fp16(hidden):
        return 1.0
    gain, growth = 1024.0, max(1.0, abs(options.logit_scale)) * max(1.0, 128 * options.z_loss)
    while gain * growth > 1024:
        gain /= 2
    return gain


def early_gradients(
    backend: Backend, head: Head, options: Options, chunk: int, results: TokenResults, needed: Flags
) -> Gradients:
    """Fills `results`, and returns the fp32 gradients of the sum of the losses, for `finished_gradients` to scale."""
    gradients = empty_gradients(backend, head.hidden, head.weight, needed, backend.float32, backend.float32)
    run(backend, head, options, chunk, results, gradients, gain=early_gain(head.hidden, options))
    return gradients


def finished_gradients(
    backend: Backend, early: Sequence[Array | None], dtype: Any, gain: float, incoming: Incoming
) -> Gradients:
    """From `early` ones, which are too large by `gain`."""
    return tuple([None if each is None else scaled(backend, each, dtype, 1 / gain, *incoming) for each in early])


def only_hidden(needed: Flags) -> bool:
    """Then no gradient is a sum over tokens, so the early one holds each token's direction, whatever the reduction."""
    return needed[0] and not needed[1] and not needed[2]


def scaled_directions(
    backend: Backend, directions: Array, dtype: Any, gain: float, dlosses: Array, labels: Array, ignore_index: int
) -> Array:
    """dhidden, from an early gradient and each token's incoming one."""
    dhidden = backend.empty(directions, directions.shape, dtype)
    backend.kernels.scale_directions(directions, by_token(dlosses), gain, by_token(labels), ignore_index, dhidden)
    return dhidden


def empty_late_gradients(backend: Backend, hidden: Array, weight: Array, chunk: int, needed: Flags) -> Gradients:
    """For a pass that knows the incoming gradients. Only what is summed over chunks needs fp32."""
    dweight_dtype = hidden.dtype if hidden.shape[0] <= chunk else backend.float32
    return empty_gradients(backend, hidden, weight, needed, None, dweight_dtype)


def recomputed_gradients(
    backend: Backend,
    head: Head,
    options: Options,
    chunk_tokens: int | None,
    dlosses: Array | None,
    gain: float,
    dentropy: Array | None,
    needed: Flags,
) -> Gradients:
    """Of the sum of gain * dlosses * losses + dentropy * entropy. A term whose array is None is left out."""
    hidden = head.hidden
    chunk = chunk_size(hidden, needed[1], chunk_tokens)
    gradients = empty_late_gradients(backend, hidden, head.weight, chunk, needed)
    if any(needed):
        gain = 0.0 if dlosses is None else gain
        run(backend, head, options, chunk, TokenResults(), gradients, dlosses=dlosses, gain=gain, dentropy=dentropy)
    return tuple([narrowed(backend, each, hidden.dtype) for each in gradients])
