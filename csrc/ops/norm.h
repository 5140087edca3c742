// What all norms have in common: sums over a row, factors from the sums, then a value for each element.
// Each back end walks the rows once for all of them (cpu/norm_rows.c, cuda/norm/), and ops/<op>.h supplies the math:
//
//   void  <math>_forward_terms(float x, float *sums)               adds one element to the row's sums
//   void  <math>_forward_factors(sums, fo_norm_row, float *factors)
//   float <math>_forward_value(factors, float x)                   before the per-column weight and bias
//   void  <math>_backward_terms(float x, float g, float *sums)     g is dy times the column's weight
//   void  <math>_backward_factors(sums, fo_norm_row, float *factors, float *dscalars)
//   float <math>_backward_value(factors, float x, float g)         dx
//   enum { <math>_forward_sums, <math>_backward_sums }             how many sums each pass keeps
//
// It also names its `<op>_traits`, and turns its arguments into the structs below, in `<op>_forward_problem` and
// `<op>_backward_problem`.
//
// Backward recomputes the row's statistics, which is free while the row is in registers, so forward saves none.
// With per-column weights, <math>_forward_value must also hold for the backward factors: it gives dweight.
#pragma once

#include <inttypes.h>

#include "kernel.h"

enum {
  FO_NORM_CENTERED = 1,  // x reaches the math with its row's mean subtracted
  FO_NORM_BIASED = 2,    // there may be a per-column bias
  FO_NORM_RESIDUAL = 4,  // normalises sum = x + residual, and stores that too
  FO_NORM_SCALARS = 8,   // weight and bias are not per column, but scalars for the math
};

enum { FO_NORM_MAX_SUMS = 7, FO_NORM_MAX_FACTORS = 6, FO_NORM_WEIGHT_SCALARS = 3, FO_NORM_SCALAR_COUNT = 4 };
enum { FO_NORM_OWN_SLOTS = 8192, FO_NORM_FEW_ROWS = 8 };

// Absent tensors are zeroed.
typedef struct {
  fo_tensor x, residual, weight, bias, y, sum;
  float eps, offset;
  bool round_before_weight;  // as Llama does: the normed value goes to x's dtype, and weight + offset to the weight's
} fo_norm_forward;

// `partials` is fp32 working memory, [blocks, len(dweight) + len(dbias)]. Each block of rows sums into its own row of
// it, and those are added in a fixed order: no atomics, so the same bits on every run. More rows allow more blocks.
// Without it one block does everything, in memory of its own: that saves a small input an allocation and a launch.
typedef struct {
  fo_tensor x, weight, dy, dsum, dx, dx_copy, dweight, dbias, partials;
  float eps, offset;
} fo_norm_backward;

// Defines `<op>_forward_problem` and `<op>_backward_problem`, for a norm with a weight, a bias and no option but eps.
#define FO_PROBLEMS_WITH_BIAS(op)                                                                  \
  static inline fo_norm_forward op##_forward_problem(const op##_forward_args *args) {              \
    return (fo_norm_forward){                                                                      \
        .x = args->x, .weight = args->weight, .bias = args->bias, .y = args->y, .eps = args->eps}; \
  }                                                                                                \
  static inline fo_norm_backward op##_backward_problem(const op##_backward_args *args) {           \
    return (fo_norm_backward){.x = args->x,                                                        \
                              .weight = args->weight,                                              \
                              .dy = args->dy,                                                      \
                              .dx = args->dx,                                                      \
                              .dweight = args->dweight,                                            \
                              .dbias = args->dbias,                                                \
                              .partials = args->partials,                                          \
                              .eps = args->eps};                                                   \
  }

typedef struct {
  float inverse_columns, eps;
  float scalars[FO_NORM_SCALAR_COUNT];  // the weights, then the bias
} fo_norm_row;

FO_INLINE fo_norm_row fo_norm_row_of(int traits, int64_t columns, float eps, const fo_tensor *weight,
                                     const fo_tensor *bias) {
  fo_norm_row row = {1.0f / (float)columns, eps, {0}};
  if (traits & FO_NORM_SCALARS) {
    for (int i = 0; i < FO_NORM_WEIGHT_SCALARS; i++) row.scalars[i] = fo_load(weight, i * weight->strides[0]);
    if (bias) row.scalars[FO_NORM_WEIGHT_SCALARS] = fo_load(bias, 0);
  }
  return row;
}

FO_INLINE float fo_rsqrt(float x) {
#ifdef __CUDA_ARCH__
  return rsqrtf(x);
#else
  return (float)(1.0 / sqrt((double)x));
#endif
}

// Whether there is a weight or a bias for each column.
FO_INLINE bool fo_norm_per_column(int traits, const fo_tensor *parameter) {
  return !(traits & FO_NORM_SCALARS) && fo_given(parameter);
}

FO_INLINE int64_t fo_norm_slots(const fo_norm_backward *norm) {
  return norm->dweight.shape[0] + norm->dbias.shape[0];
}

// A few rows always go to one block, so that their bits do not depend on whether there are `partials`.
FO_INLINE int64_t fo_norm_most_blocks(const fo_norm_backward *norm) {
  if (fo_norm_slots(norm) == 0) return INT32_MAX;
  return norm->x.shape[0] <= FO_NORM_FEW_ROWS ? 1 : fo_max(norm->partials.shape[0], 1);
}

// Where a row of `partials` keeps element `i` of dbias.
FO_INLINE int64_t fo_norm_bias_slot(const fo_norm_backward *norm, int64_t i) {
  return norm->dweight.shape[0] + i;
}

// Where it keeps the gradient of scalar `i`, or -1 if that is not wanted.
FO_INLINE int64_t fo_norm_scalar_slot(const fo_norm_backward *norm, int i) {
  if (i < FO_NORM_WEIGHT_SCALARS) return fo_given(&norm->dweight) ? i : -1;
  return fo_given(&norm->dbias) ? fo_norm_bias_slot(norm, 0) : -1;
}

FO_INLINE float *fo_norm_partials(const fo_norm_backward *norm, int64_t block) {
  return (float *)norm->partials.data + block * norm->partials.shape[1];
}

FO_INLINE void fo_norm_store_gradient(const fo_norm_backward *norm, int64_t slot, float value) {
  bool in_weight = slot < norm->dweight.shape[0];
  const fo_tensor *gradient = in_weight ? &norm->dweight : &norm->dbias;
  fo_store(gradient, (in_weight ? slot : slot - norm->dweight.shape[0]) * gradient->strides[0], value);
}

static inline bool fo_norm_check_eps(float eps, fo_error *error) {
  return eps >= 0 || fo_refuse(error, "eps is %g but must not be negative", (double)eps);
}

static inline bool fo_norm_check_backward(const fo_norm_backward *norm, fo_error *error) {
  const fo_tensor *partials = &norm->partials;
  int64_t slots = fo_norm_slots(norm);
  if (!fo_given(partials) && slots <= FO_NORM_OWN_SLOTS) return fo_norm_check_eps(norm->eps, error);
  bool dense = (slots <= 1 || partials->strides[1] == 1) && (partials->shape[0] <= 1 || partials->strides[0] == slots);
  if (partials->shape[1] != slots || (slots > 0 && (partials->shape[0] == 0 || !dense))) {
    return fo_refuse(error, "partials must be contiguous, with %" PRId64 " columns and at least one row", slots);
  }
  return fo_norm_check_eps(norm->eps, error);
}
