// Attention. For each query, with the keys and values of head / group that the mask lets it see:
//
//   s = softcap tanh(scale q.k / softcap)     y = sum(exp(s) v) / (sum(exp(s)) + exp(sink))
//
// `log_sums` is the log of that denominator. A query that sees no key gives zeros. An infinite softcap is none.
// Nothing of one document enters the arithmetic of another, so a NaN stays where it is.
#pragma once

#include "ops/attention_mask.h"

enum { FO_ATTENTION_WIDEST = 512 };

#define ATTENTION_INPUTS(ARG)                                \
  ARG(IN, q, "T", "sequences positions heads channels")      \
  ARG(IN, k, "T", "sequences positions kv_heads channels")   \
  ARG(IN, v, "T", "sequences positions kv_heads v_channels") \
  ARG(OPTIONAL_IN, sinks, "S", "heads")                      \
  ARG(REAL, scale, "", "")                                   \
  ARG(REAL, softcap, "", "")

#define ATTENTION_FORWARD(ARG)                             \
  ATTENTION_INPUTS(ARG)                                    \
  ARG(IN, spans, "i", "sequences positions 4")             \
  ARG(OPTIONAL_IN, bounds, "i", "bounds")                  \
  ARG(OUT, y, "T", "sequences positions heads v_channels") \
  ARG(OUT, log_sums, "f", "sequences heads positions")
FO_DECLARE(attention_forward, ATTENTION_FORWARD)

// `deltas` is scratch, for each query's y.dy.
#define ATTENTION_GRADIENTS(ARG)                                        \
  ATTENTION_INPUTS(ARG)                                                 \
  ARG(IN, spans, "i", "sequences positions 4")                          \
  ARG(OPTIONAL_IN, bounds, "i", "bounds")                               \
  ARG(IN, y, "T", "sequences positions heads v_channels")               \
  ARG(IN, log_sums, "f", "sequences heads positions")                   \
  ARG(IN, dy, "T", "sequences positions heads v_channels")              \
  ARG(OUT, deltas, "f", "sequences heads positions")                    \
  ARG(OPTIONAL_OUT, dq, "T", "sequences positions heads channels")      \
  ARG(OPTIONAL_OUT, dk, "T", "sequences positions kv_heads channels")   \
  ARG(OPTIONAL_OUT, dv, "T", "sequences positions kv_heads v_channels") \
  ARG(OPTIONAL_OUT, dsinks, "S", "heads")
FO_DECLARE(attention_gradients, ATTENTION_GRADIENTS)

// Every pass holds some tokens' `own` rows, and walks over the `other` rows that the mask pairs them with:
//
//                own      other    out
//   forward      q        k, v     -, y
//   by queries   q, dy    k, v     dq, -
//   by keys      k, v     q, dy    dk, dv
//
// The weights come from own[0].other[0], and their gradients from own[1].other[1]. out[0] sums other[0] by the scores'
// gradients, and out[1] sums other[1] by the weights. Backward thus computes the weights twice, but each result has
// one writer and one order of summation.
//
// The deltas carry y's rounding, which is too much for a sink's gradient: a sum over all queries that mostly cancels.
// For that, the pass by queries comes last and `renews_deltas`, as the sums of the weights times their gradients.
typedef struct {
  fo_tensor own[2], other[2], out[2];
  fo_tensor spans, bounds, sinks, log_sums, deltas;
  float scale, softcap;
  int group;  // query heads to a key head
  bool backward, by_keys, renews_deltas;
} attention_pass;

static inline attention_pass attention_forward_pass(const attention_forward_args *args) {
  attention_pass pass;
  memset(&pass, 0, sizeof pass);
  pass.own[0] = args->q, pass.other[0] = args->k, pass.other[1] = args->v, pass.out[1] = args->y;
  pass.spans = args->spans, pass.bounds = args->bounds, pass.sinks = args->sinks, pass.log_sums = args->log_sums;
  pass.scale = args->scale, pass.softcap = args->softcap, pass.group = (int)(args->q.shape[2] / args->k.shape[2]);
  return pass;
}

static inline attention_pass attention_backward_pass(const attention_gradients_args *args, bool by_keys) {
  attention_pass pass;
  memset(&pass, 0, sizeof pass);
  fo_tensor *queries = by_keys ? pass.other : pass.own, *keys = by_keys ? pass.own : pass.other;
  queries[0] = args->q, queries[1] = args->dy, keys[0] = args->k, keys[1] = args->v;
  pass.out[0] = by_keys ? args->dk : args->dq;
  if (by_keys) pass.out[1] = args->dv;
  pass.spans = args->spans, pass.bounds = args->bounds, pass.log_sums = args->log_sums, pass.deltas = args->deltas;
  pass.scale = args->scale, pass.softcap = args->softcap, pass.group = (int)(args->q.shape[2] / args->k.shape[2]);
  pass.backward = true, pass.by_keys = by_keys, pass.renews_deltas = !by_keys && fo_given(&args->dsinks);
  return pass;
}

static inline bool attention_pass_is_needed(const attention_pass *pass) {
  bool has_results = fo_given(&pass->out[0]) || fo_given(&pass->out[1]) || pass->renews_deltas;
  return has_results && pass->own[0].shape[0] * pass->own[0].shape[1] > 0;
}

// The offset of an element or a row, by the first three dimensions.
FO_INLINE int64_t attention_offset(const fo_tensor *x, int64_t first, int64_t second, int64_t third) {
  return first * x->strides[0] + second * x->strides[1] + third * x->strides[2];
}

FO_INLINE float *attention_statistic(const fo_tensor *x, int64_t sequence, int64_t head, int64_t position) {
  return (float *)x->data + attention_offset(x, sequence, head, position);
}

// A key head meets each query head of its group in turn.
FO_INLINE int attention_turns(const attention_pass *pass) {
  return pass->by_keys ? pass->group : 1;
}

FO_INLINE int attention_other_head(const attention_pass *pass, int own_head, int turn) {
  return pass->by_keys ? own_head * pass->group + turn : own_head / pass->group;
}

// The rest is for the kernels that go pair by pair, in float64.

// Forward's running softmax: the denominator is sum * exp(max). In backward, `sum` becomes the new delta.
typedef struct {
  double max, sum;
} attention_softmax;

FO_INLINE attention_softmax attention_start(const attention_pass *pass, int head) {
  attention_softmax softmax = {-INFINITY, 0};
  if (fo_given(&pass->sinks)) softmax.max = fo_load(&pass->sinks, head * pass->sinks.strides[0]);
  softmax.sum = softmax.max != -INFINITY;
  return softmax;
}

// out[i] becomes kept * out[i] + factor[i] * other[i].
typedef struct {
  double kept, factor[2];
} attention_term;

// `dots` are own[i].other[i]. The last three arguments place the pair's query.
FO_INLINE attention_term attention_pair(const attention_pass *pass, const double *dots, attention_softmax *softmax,
                                        int64_t sequence, int64_t head, int64_t position) {
  double score = pass->scale * dots[0], slope = pass->scale;
  if (pass->softcap < INFINITY) {
    double squashed = tanh(score / pass->softcap);
    score = pass->softcap * squashed, slope *= 1 - squashed * squashed;
  }
  attention_term term = {1, {0, 0}};
  if (pass->backward) {
    term.factor[1] = exp(score - *attention_statistic(&pass->log_sums, sequence, head, position));
    term.factor[0] = term.factor[1] * slope * (dots[1] - *attention_statistic(&pass->deltas, sequence, head, position));
    softmax->sum += term.factor[1] * dots[1];
    return term;
  }
  if (score > softmax->max) term.kept = exp(softmax->max - score), softmax->max = score;
  term.factor[1] = score == -INFINITY ? 0 : exp(score - softmax->max);
  softmax->sum = term.kept * softmax->sum + term.factor[1];
  return term;
}

FO_INLINE void attention_finish(const attention_pass *pass, attention_softmax softmax, int64_t sequence, int64_t head,
                                int64_t position) {
  if (pass->renews_deltas) *attention_statistic(&pass->deltas, sequence, head, position) = (float)softmax.sum;
  if (pass->backward) return;
  *attention_statistic(&pass->log_sums, sequence, head, position) = (float)(softmax.max + log(softmax.sum));
}

// One query's part of a sink's gradient. A sink of -inf is none, also for a query that sees no key.
FO_INLINE double attention_sink_term(const attention_gradients_args *args, int64_t sequence, int64_t head,
                                     int64_t position) {
  double sink = fo_load(&args->sinks, head * args->sinks.strides[0]);
  if (sink == -INFINITY) return 0;
  return -exp(sink - *attention_statistic(&args->log_sums, sequence, head, position)) *
         *attention_statistic(&args->deltas, sequence, head, position);
}
