// A depthwise convolution over the tokens so far:
//
//   y[t, c] = act(bias[c] + sum over k of weight[c, k] x[t - (taps - 1) + k, c])
//
// A document is a sequence, or with `cu_seqlens` a part of the flattened tokens. Tokens before its start count as
// zeros and are never read, so a NaN stays where it is. Tokens after the last document get zeros.
#pragma once

#include "ops/attention_mask.h"

enum { FO_CONV_MOST_TAPS = 8, FO_CONV_MOST_TOKENS = 1 << 30 };

typedef enum { FO_CONV_IDENTITY, FO_CONV_SILU } conv_activation;

#define CAUSAL_CONV1D_INPUTS(ARG)                 \
  ARG(IN, x, "T", "sequences positions channels") \
  ARG(IN, weight, "W", "channels taps")           \
  ARG(OPTIONAL_IN, bias, "B", "channels")         \
  ARG(OPTIONAL_IN, cu_seqlens, "i", "boundaries") \
  ARG(CHOICE, activation, "", "identity silu")

#define CAUSAL_CONV1D_FORWARD(ARG) \
  CAUSAL_CONV1D_INPUTS(ARG)        \
  ARG(OUT, y, "T", "sequences positions channels")
FO_DECLARE(causal_conv1d_forward, CAUSAL_CONV1D_FORWARD)

// The parameters' gradients need `partials`, which is scratch. The tokens are cut into its `runs`, and each run gets
// one row of sums for each tap and one for the bias. The runs are then added in a fixed order.
#define CAUSAL_CONV1D_BACKWARD(ARG)                          \
  CAUSAL_CONV1D_INPUTS(ARG)                                  \
  ARG(IN, dy, "T", "sequences positions channels")           \
  ARG(OPTIONAL_OUT, dx, "T", "sequences positions channels") \
  ARG(OPTIONAL_OUT, dweight, "W", "channels taps")           \
  ARG(OPTIONAL_OUT, dbias, "B", "channels")                  \
  ARG(OPTIONAL_OUT, partials, "f", "runs sums channels")
FO_DECLARE(causal_conv1d_backward, CAUSAL_CONV1D_BACKWARD)

// Either pass. `out` is y or dx.
typedef struct {
  fo_tensor x, weight, bias, cu_seqlens, dy, out, dweight, dbias, partials;
  int tokens, runs, run_length;
  bool silu;
} conv_problem;

enum { CONV_RUN_LENGTH = 64 };  // where `partials` does not set it

#define CONV_SET_INPUTS(problem, args)                                                                       \
  memset(&(problem), 0, sizeof(problem));                                                                    \
  (problem).x = (args)->x, (problem).weight = (args)->weight, (problem).bias = (args)->bias;                 \
  (problem).cu_seqlens = (args)->cu_seqlens, (problem).silu = (args)->activation == FO_CONV_SILU;            \
  (problem).tokens = (int)((args)->x.shape[0] * (args)->x.shape[1]), (problem).run_length = CONV_RUN_LENGTH; \
  (problem).runs = (int)fo_ceil_div((problem).tokens, CONV_RUN_LENGTH)

static inline conv_problem conv_forward_problem(const causal_conv1d_forward_args *args) {
  conv_problem problem;
  CONV_SET_INPUTS(problem, args);
  problem.out = args->y;
  return problem;
}

static inline conv_problem conv_backward_problem(const causal_conv1d_backward_args *args) {
  conv_problem problem;
  CONV_SET_INPUTS(problem, args);
  problem.dy = args->dy, problem.out = args->dx;
  problem.dweight = args->dweight, problem.dbias = args->dbias, problem.partials = args->partials;
  if (fo_given(&args->partials)) {
    problem.runs = (int)args->partials.shape[0];
    problem.run_length = (int)fo_ceil_div(problem.tokens, problem.runs);
  } else if (!fo_given(&args->dx)) {
    problem.runs = 0;
  }
  return problem;
}

typedef struct {
  int first, end;
  bool is_left_over;  // These are the tokens after the last document.
} conv_document;

// Whatever `cu_seqlens` holds, 0 <= first <= token < end <= tokens.
FO_INLINE conv_document conv_document_of(const conv_problem *problem, int token) {
  conv_document document = {0, problem->tokens, false};
  if (!fo_given(&problem->cu_seqlens)) {
    int positions = (int)problem->x.shape[1];
    document.first = token - token % positions, document.end = document.first + positions;
    return document;
  }
  int64_t low = 0, high = problem->cu_seqlens.shape[0];
  while (low < high) {
    int64_t middle = (low + high) / 2, boundary = fo_load_index(&problem->cu_seqlens, middle);
    if (boundary <= token) {
      low = middle + 1, document.first = (int)fo_max(boundary, 0);
    } else {
      high = middle, document.end = (int)fo_min(boundary, problem->tokens);
    }
  }
  document.is_left_over = low == problem->cu_seqlens.shape[0];
  return document;
}

FO_INLINE float *conv_partial(const conv_problem *problem, int64_t run, int64_t sum, int64_t channel) {
  const int64_t *strides = problem->partials.strides;
  return (float *)problem->partials.data + run * strides[0] + sum * strides[1] + channel * strides[2];
}

// `sum` is a tap, or after those the bias.
FO_INLINE void conv_store_gradient(const conv_problem *problem, int64_t sum, int64_t channel, float value) {
  const fo_tensor *dweight = &problem->dweight, *dbias = &problem->dbias;
  if (sum < problem->weight.shape[1]) {
    if (fo_given(dweight)) fo_store(dweight, channel * dweight->strides[0] + sum * dweight->strides[1], value);
  } else if (fo_given(dbias)) {
    fo_store(dbias, channel * dbias->strides[0], value);
  }
}
