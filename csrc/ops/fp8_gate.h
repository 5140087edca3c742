// gated_activation.h's results as FP8 codes, without a trip through memory. Each result is rounded to the inputs' dtype
// and then cast as by fp8_cast.h, for one group, so the codes, amaxes and scales are those of the two kernels apart.
#pragma once

#include "ops/fp8_cast.h"
#include "ops/gated_activation.h"

// act(gate) * up, in E4M3.
#define FP8_GATE_FORWARD(ARG)                          \
  ARG(IN, gate, "T", "rows columns")                   \
  ARG(IN, up, "T", "rows columns")                     \
  ARG(OPTIONAL_IN, scales, "f", "1")                   \
  ARG(OPTIONAL_OUT, amax, "f", "1")                    \
  ARG(OPTIONAL_OUT, codes, "b", "rows width")          \
  ARG(OPTIONAL_OUT, transposed, "b", "columns places") \
  ARG(OUT, inverse_scales, "f", "1")                   \
  ARG(FLAG, warm, "", "")                              \
  ARG(CHOICE, activation, "", ACTIVATION_NAMES)
FO_DECLARE(fp8_gate_forward, FP8_GATE_FORWARD)

// The gradients of gate and of up, each with scales of its own.
#define FP8_GATE_BACKWARD(ARG)                               \
  ARG(IN, gate, "T", "rows columns")                         \
  ARG(IN, up, "T", "rows columns")                           \
  ARG(IN, dy, "T", "rows columns")                           \
  ARG(OPTIONAL_IN, dgate_scales, "f", "1")                   \
  ARG(OPTIONAL_OUT, dgate_amax, "f", "1")                    \
  ARG(OPTIONAL_OUT, dgate_codes, "b", "rows width")          \
  ARG(OPTIONAL_OUT, dgate_transposed, "b", "columns places") \
  ARG(OUT, dgate_inverse_scales, "f", "1")                   \
  ARG(OPTIONAL_IN, dup_scales, "f", "1")                     \
  ARG(OPTIONAL_OUT, dup_amax, "f", "1")                      \
  ARG(OPTIONAL_OUT, dup_codes, "b", "rows width")            \
  ARG(OPTIONAL_OUT, dup_transposed, "b", "columns places")   \
  ARG(OUT, dup_inverse_scales, "f", "1")                     \
  ARG(CHOICE, format, "", FP8_FORMAT_NAMES)                  \
  ARG(FLAG, warm, "", "")                                    \
  ARG(CHOICE, activation, "", ACTIVATION_NAMES)
FO_DECLARE(fp8_gate_backward, FP8_GATE_BACKWARD)

// The cast of each result. Its x is the gate, which has the result's shape and dtype.
static inline fp8_cast_args fo_hidden_cast(const fp8_gate_forward_args *args) {
  return (fp8_cast_args){
      .x = args->gate,
      .scales = args->scales,
      .amax = args->amax,
      .codes = args->codes,
      .transposed = args->transposed,
      .inverse_scales = args->inverse_scales,
      .format = FO_E4M3,
  };
}

static inline fp8_cast_args fo_gradient_cast(const fp8_gate_backward_args *args, bool up) {
  return (fp8_cast_args){
      .x = args->gate,
      .scales = up ? args->dup_scales : args->dgate_scales,
      .amax = up ? args->dup_amax : args->dgate_amax,
      .codes = up ? args->dup_codes : args->dgate_codes,
      .transposed = up ? args->dup_transposed : args->dgate_transposed,
      .inverse_scales = up ? args->dup_inverse_scales : args->dgate_inverse_scales,
      .format = args->format,
  };
}
