// cross_entropy.h's loss of logits = hidden weight^T + bias, rounded to T. The logits exist for only one chunk of
// tokens at a time.
//
// The tokens that count are put first, so that ignored ones fill the last chunks and cost no GEMMs. For a chunk's
// row r, the gradient of its logits is row_scales[r] * factors[r]. That leaves a kernel free to store exponentials
// before their sum is known. A chunk's other arrays are scratch memory, of which the CPU uses only `packed`.
#pragma once

#include "ops/cross_entropy.h"

enum {
  FO_FACTOR_COLUMNS = 64,  // `factors` is padded to a multiple of this
  FO_SUM_COLUMNS = 128,    // one of `sums` covers so many classes; it is no tile's width, so tiles do not change bits
  FO_SPARE_SUMS = 2,
};

// All are contiguous. `counts` has an item for each chunk and one spare, and `order` and it are int32.
#define CHUNK_STATE(ARG, ROLE)            \
  ARG(ROLE, order, "i", "tokens")         \
  ARG(ROLE, counts, "i", "chunks")        \
  ARG(ROLE, factors, "T", "chunk padded") \
  ARG(ROLE, row_scales, "f", "chunk")

// All but `dweight` are contiguous. It is T only where there is one chunk, and otherwise fp32, as `dbias` always is.
// Without `parts`, a GPU rounds dhidden both before and after it scales the rows.
#define HEAD_GRADIENTS(ARG)                                                                              \
  ARG(OPTIONAL_OUT, dhidden, "G", "tokens width")                                                        \
  ARG(OPTIONAL_OUT, dweight, "W", "classes width")                                                       \
  ARG(OPTIONAL_OUT, dbias, "f", "classes")                                                               \
  ARG(OPTIONAL_OUT, packed, "T", "chunk width")       /* rows of `hidden`; for logits and for dweight */ \
  ARG(OPTIONAL_OUT, parts, "f", "splits chunk width") /* for dhidden, whose long sums are split */       \
  ARG(OPTIONAL_OUT, workspace, "f", "room")           /* cuBLASLt's */                                   \
  ARG(FLAG, tf32, "", "")

// Every chunk in turn: the tokens' results, and the gradients of the sum over tokens of
// gain * dlosses / divisor * loss + dentropy * entropy. `factors` is made where there is a gradient or `keep`.
#define HEAD_LOSS(ARG)                                                                             \
  ARG(IN, hidden, "T", "tokens width")                                                             \
  ARG(IN, weight, "T", "classes width")                                                            \
  ARG(OPTIONAL_IN, bias, "T", "classes")                                                           \
  ARG(IN, labels, "i", "tokens")                                                                   \
  ARG(OPTIONAL_IN, dlosses, "f", "incoming?")                                                      \
  ARG(OPTIONAL_IN, divisor, "f", "1?")                                                             \
  ARG(REAL, gain, "", "")                                                                          \
  ARG(OPTIONAL_IN, dentropy, "f", "tokens")                                                        \
  ARG(OPTIONAL_OUT, losses, "f", "tokens")                                                         \
  ARG(OPTIONAL_OUT, entropy, "f", "tokens")                                                        \
  ARG(OPTIONAL_OUT, predicted, "i", "tokens")                                                      \
  CHUNK_STATE(ARG, OUT)                                                                            \
  ARG(FLAG, keep, "", "")                                                                          \
  ARG(OPTIONAL_OUT, sums, "f", "slots chunk") /* ceil(classes / FO_SUM_COLUMNS) + FO_SPARE_SUMS */ \
  HEAD_GRADIENTS(ARG)                                                                              \
  LOSS_SETTINGS(ARG)
FO_DECLARE(head_loss, HEAD_LOSS)

// The gradients from the one chunk that `head_loss` kept, times dlosses / divisor.
// Only dweight needs the values of `hidden`. fp16 is refused: a row of `hidden` times its scale could underflow.
#define HEAD_GRADIENTS_OF_KEPT(ARG)     \
  ARG(IN, hidden, "T", "tokens width")  \
  ARG(IN, weight, "T", "classes width") \
  ARG(IN, dlosses, "f", "incoming?")    \
  ARG(OPTIONAL_IN, divisor, "f", "1?")  \
  CHUNK_STATE(ARG, IN)                  \
  HEAD_GRADIENTS(ARG)
FO_DECLARE(head_gradients_of_kept, HEAD_GRADIENTS_OF_KEPT)

// scaled = gradient * gain * dloss / divisor, for gradients that were formed before `dloss` was known.
// An absent array counts as 1. `gradient` and `scaled` are contiguous.
#define SCALE_GRADIENT(ARG)            \
  ARG(IN, gradient, "f", "elements")   \
  ARG(OPTIONAL_IN, dloss, "f", "1?")   \
  ARG(OPTIONAL_IN, divisor, "f", "1?") \
  ARG(REAL, gain, "", "")              \
  ARG(OUT, scaled, "T", "elements")
FO_DECLARE(scale_gradient, SCALE_GRADIENT)

// dhidden[token] = directions[token] * gain * dlosses[token]. A token's direction is the gradient of its own loss for
// its row of `hidden`, which is zeros if it is ignored.
#define SCALE_DIRECTIONS(ARG)              \
  ARG(IN, directions, "f", "tokens width") \
  ARG(IN, dlosses, "f", "tokens")          \
  ARG(REAL, gain, "", "")                  \
  ARG(IN, labels, "i", "tokens")           \
  ARG(INTEGER, ignore_index, "", "")       \
  ARG(OUT, dhidden, "T", "tokens width")
FO_DECLARE(scale_directions, SCALE_DIRECTIONS)

// An ignored token's incoming gradient may be NaN.
FO_INLINE float fo_direction_scale(const scale_directions_args *args, int64_t token) {
  bool ignored = fo_load_index(&args->labels, token) == args->ignore_index;
  return ignored ? 0.0f : args->gain * fo_token_value(&args->dlosses, token);
}

// One chunk's share of the arrays, for the GEMMs of backward. All but `count` may be read on the host.
typedef struct {
  fo_tensor hidden, weight;
  const int32_t *order, *count;  // a token for each of its rows, and how many of those count
  fo_tensor factors;             // [rows, classes], without the padding
  float *row_scales;
  fo_incoming late;  // what row_scales is yet to be multiplied by
  bool accumulate;   // into dweight and dbias
  fo_tensor dhidden, dweight, dbias, packed, parts, workspace;
  bool tf32;
} fo_head_chunk;

// There is one even with no tokens, since it is what zeroes the gradients.
FO_INLINE int64_t fo_chunk_count(int64_t tokens, int64_t chunk) {
  return tokens > chunk ? fo_ceil_div(tokens, chunk) : 1;
}

static inline fo_tensor fo_first_rows(const fo_tensor *matrix, int64_t rows) {
  fo_tensor part = *matrix;
  if (fo_given(matrix)) part.shape[0] = rows;
  return part;
}

// For the arguments of either kernel.
#define HEAD_CHUNK_OF(args, index, late_incoming)                                                                  \
  fo_narrow_chunk(                                                                                                 \
      (fo_head_chunk){(args)->hidden, (args)->weight, (const int32_t *)(args)->order.data,                         \
                      (const int32_t *)(args)->counts.data, (args)->factors, (float *)(args)->row_scales.data,     \
                      late_incoming, (index) > 0, (args)->dhidden, (args)->dweight, (args)->dbias, (args)->packed, \
                      (args)->parts, (args)->workspace, (args)->tf32},                                             \
      index)

static inline fo_head_chunk fo_narrow_chunk(fo_head_chunk chunk, int64_t index) {
  int64_t first = index * chunk.factors.shape[0], rows = fo_min(chunk.factors.shape[0], chunk.hidden.shape[0] - first);
  if (first > 0) chunk.order += first;
  chunk.count += index;
  chunk.factors = fo_first_rows(&chunk.factors, rows);
  chunk.factors.shape[1] = chunk.weight.shape[0];
  chunk.packed = fo_first_rows(&chunk.packed, rows);
  return chunk;
}

static inline bool fo_wants_factors(const head_loss_args *args) {
  return args->keep || fo_given(&args->dhidden) || fo_given(&args->dweight) || fo_given(&args->dbias);
}

// The pass that turns a chunk's logits, in `factors`, into the tokens' results and into factors.
static inline fo_logit_rows fo_chunk_logit_rows(const head_loss_args *args, const fo_head_chunk *chunk) {
  fo_logit_rows rows = {
      .logits = chunk->factors,
      .labels = args->labels,
      .settings = LOSS_SETTINGS_OF(args),
      .order = chunk->order,
      .count = chunk->count,
      .results = {args->losses, args->entropy, args->predicted},
      .incoming = {args->dlosses, args->divisor, args->gain},
      .dentropy = args->dentropy,
      .row_scales = chunk->row_scales,
  };
  if (fo_wants_factors(args)) rows.dlogits = chunk->factors;
  return rows;
}
