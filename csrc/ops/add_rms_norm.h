// sum = x + residual, rounded to its dtype, and y = rms_norm(sum). x and residual have the same gradient, dx.
// Where one of them has another dtype than the sum, `dx_copy` takes that gradient in its dtype.
#pragma once

#include "ops/rms_norm.h"

#define ADD_RMS_NORM_FORWARD(ARG)          \
  ARG(IN, x, "T", "... columns")           \
  ARG(IN, residual, "R", "... columns")    \
  ARG(OPTIONAL_IN, weight, "W", "columns") \
  ARG(OUT, y, "Y", "... columns")          \
  ARG(OUT, summed, "S", "... columns")     \
  ARG(REAL, eps, "", "")                   \
  ARG(REAL, offset, "", "")                \
  ARG(FLAG, weight_in_fp32, "", "")
FO_DECLARE(add_rms_norm_forward, ADD_RMS_NORM_FORWARD)

#define ADD_RMS_NORM_BACKWARD(ARG)                 \
  ARG(IN, summed, "S", "... columns")              \
  ARG(OPTIONAL_IN, weight, "W", "columns")         \
  ARG(IN, dy, "Y", "... columns")                  \
  ARG(OPTIONAL_IN, dsum, "S", "... columns")       \
  ARG(OPTIONAL_OUT, dx, "S", "... columns")        \
  ARG(OPTIONAL_OUT, dx_copy, "R", "... columns")   \
  ARG(OPTIONAL_OUT, dweight, "W", "columns")       \
  ARG(OPTIONAL_OUT, partials, "f", "blocks slots") \
  ARG(REAL, eps, "", "")                           \
  ARG(REAL, offset, "", "")
FO_DECLARE(add_rms_norm_backward, ADD_RMS_NORM_BACKWARD)

enum { add_rms_norm_traits = FO_NORM_RESIDUAL };

static inline fo_norm_forward add_rms_norm_forward_problem(const add_rms_norm_forward_args *args) {
  bool in_order = args->x.dtype == args->summed.dtype;  // The fast kernel keeps the sum where it loaded x.
  return (fo_norm_forward){.x = in_order ? args->x : args->residual,
                           .residual = in_order ? args->residual : args->x,
                           .weight = args->weight,
                           .y = args->y,
                           .sum = args->summed,
                           .eps = args->eps,
                           .offset = args->offset,
                           .round_before_weight = !args->weight_in_fp32};
}

static inline fo_norm_backward add_rms_norm_backward_problem(const add_rms_norm_backward_args *args) {
  return (fo_norm_backward){.x = args->summed,
                            .weight = args->weight,
                            .dy = args->dy,
                            .dsum = args->dsum,
                            .dx = args->dx,
                            .dx_copy = args->dx_copy,
                            .dweight = args->dweight,
                            .partials = args->partials,
                            .eps = args->eps,
                            .offset = args->offset};
}
