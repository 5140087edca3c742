// Each token's cross-entropy, from its row of logits. Everything after loading a logit is fp32.
//
//   z = softcap tanh(logit_scale logits / softcap),  lse = log(sum(exp(z))),  p = exp(z - lse)
//   loss = lse - (1 - label_smoothing) z[label] - label_smoothing mean(z) + z_loss lse^2
//   entropy = -sum(p log(p)),  predicted = the first class with the largest z
//
// A token labelled `ignore_index` has a loss, an entropy and gradients of 0 and predicts -1, whatever its logits and
// its incoming gradients hold. Any other label outside the classes stops the call.
#pragma once

#include "ops/grouped_linear.h"

#define LOSS_SETTINGS(ARG)                    \
  ARG(INTEGER, ignore_index, "", "")          \
  ARG(REAL, label_smoothing, "", "")          \
  ARG(REAL, softcap, "", "") /* 0 for none */ \
  ARG(REAL, logit_scale, "", "")              \
  ARG(REAL, z_loss, "", "")

typedef struct {
  LOSS_SETTINGS(FO_FIELD)
} fo_loss_settings;

#define LOSS_SETTINGS_OF(args) \
  { (args)->ignore_index, (args)->label_smoothing, (args)->softcap, (args)->logit_scale, (args)->z_loss }

FO_INLINE bool fo_label_is_valid(int64_t label, int64_t classes, int64_t ignore_index) {
  return (label >= 0 && label < classes) || label == ignore_index;
}
#define FO_BAD_LABEL "labels[%lld] is %lld but must be in [0, %lld) or be ignore_index, %lld"

// `normalisers` holds max(z) and sum(exp(z - max(z))) - 1: the logsumexp would lose the second beside a large first.
#define CROSS_ENTROPY_FORWARD(ARG)                \
  ARG(IN, logits, "T", "... classes")             \
  ARG(IN, labels, "i", "tokens")                  \
  ARG(OUT, losses, "f", "tokens")                 \
  ARG(OPTIONAL_OUT, normalisers, "f", "tokens 2") \
  ARG(OPTIONAL_OUT, entropy, "f", "tokens")       \
  ARG(OPTIONAL_OUT, predicted, "i", "tokens")     \
  LOSS_SETTINGS(ARG)
FO_DECLARE(cross_entropy_forward, CROSS_ENTROPY_FORWARD)

// `dlosses` has a value for each token or one for all, and is divided by `divisor`.
#define CROSS_ENTROPY_BACKWARD(ARG)     \
  ARG(IN, logits, "T", "... classes")   \
  ARG(IN, labels, "i", "tokens")        \
  ARG(IN, normalisers, "f", "tokens 2") \
  ARG(IN, dlosses, "f", "incoming?")    \
  ARG(OPTIONAL_IN, divisor, "f", "1?")  \
  ARG(OUT, dlogits, "T", "... classes") \
  LOSS_SETTINGS(ARG)
FO_DECLARE(cross_entropy_backward, CROSS_ENTROPY_BACKWARD)

// total = the sum of the losses, in a fixed order. With `divisor` it is their mean over the tokens that are not
// ignored, NaN if there are none, and `divisor` gets that count, or 1 if there are none.
#define REDUCE_LOSSES(ARG)              \
  ARG(IN, losses, "f", "tokens")        \
  ARG(IN, labels, "i", "tokens")        \
  ARG(OUT, total, "f", "1?")            \
  ARG(OPTIONAL_OUT, divisor, "f", "1?") \
  ARG(INTEGER, ignore_index, "", "")
FO_DECLARE(reduce_losses, REDUCE_LOSSES)

// What comes back to the tokens' losses: gain * dlosses[token] / divisor, where an absent array counts as 1.
typedef struct {
  fo_tensor dlosses, divisor;
  float gain;
} fo_incoming;

// Where one value stands for all, its stride is 0.
FO_INLINE float fo_token_value(const fo_tensor *values, int64_t token) {
  return ((const float *)values->data)[token * values->strides[0]];
}

FO_INLINE float fo_incoming_at(const fo_incoming *incoming, int64_t token) {
  float value =
      fo_given(&incoming->dlosses) ? incoming->gain * fo_token_value(&incoming->dlosses, token) : incoming->gain;
  return fo_given(&incoming->divisor) ? value / fo_token_value(&incoming->divisor, 0) : value;
}

typedef struct {
  fo_tensor losses, entropy, predicted;  // by token; each may be absent
} fo_token_results;

FO_INLINE void fo_store_token(const fo_token_results *results, int64_t token, float loss, float entropy,
                              int64_t predicted) {
  if (fo_given(&results->losses)) ((float *)results->losses.data)[token * results->losses.strides[0]] = loss;
  if (fo_given(&results->entropy)) ((float *)results->entropy.data)[token * results->entropy.strides[0]] = entropy;
  int64_t offset = token * results->predicted.strides[0];
  if (results->predicted.dtype == FO_I32) ((int32_t *)results->predicted.data)[offset] = (int32_t)predicted;
  if (results->predicted.dtype == FO_I64) ((int64_t *)results->predicted.data)[offset] = predicted;
}

// One pass over rows of logits, which serves both kernels above and the fused loss. Any result may be absent.
typedef struct {
  fo_tensor logits, labels;
  fo_loss_settings settings;
  const int32_t *order;  // each row's token; NULL where they are the same
  const int32_t *count;  // only so many rows are read or written; NULL for all

  bool normalised;        // `normalisers` is given, and no results are wanted but `dlogits`
  fo_tensor normalisers;  // by token
  fo_token_results results;

  fo_incoming incoming;
  fo_tensor dentropy;  // by token, and taken as it is; never with `normalised`
  fo_tensor dlogits;   // may be `logits` itself
  float *row_scales;   // set to 1 for the rows that are written; may be NULL
} fo_logit_rows;

FO_EXTERN void fo_logit_rows_cpu(const fo_logit_rows *rows);
FO_EXTERN void fo_logit_rows_cuda(const fo_logit_rows *rows, const fo_gpu *gpu);
