// Grouped GEMMs of FP8 codes, held as bytes. Groups and offsets are as in grouped_linear.h.
//
// A value is its code times its group's `inverse_scales` entry; the vectors may be broadcast. Weights and layer inputs
// are E4M3, and only the first operand has a choice. Tensor cores take FP8 only with K contiguous, so a weight gradient
// reads transposed copies, in which each group starts afresh at a multiple of FO_FP8_RUN and is padded to one by zeros.
//
// Given a `workspace` and no offsets, a GPU tries cuBLASLt first. That may multiply the two inverse scales together,
// which loses results where their product is below fp32's range. The CPU does not use the workspace.
#pragma once

#include "ops/grouped_linear.h"

#define FP8_FORMAT_NAMES "e4m3 e5m2"
typedef enum { FO_E4M3, FO_E5M2 } fo_fp8_format;

enum { FO_FP8_RUN = 128 };

// Where a group whose first row is `begin` starts in a transposed copy. It needs no sum over the groups before it.
FO_INLINE int64_t fo_fp8_first_place(int64_t group, int64_t begin) {
  return (begin / FO_FP8_RUN + group) * FO_FP8_RUN;
}

FO_INLINE int64_t fo_fp8_places(int64_t groups, int64_t rows) {
  return fo_fp8_first_place(groups, rows);
}

// y[r] = weight[g] x[r] + bias[g], for each row r of group g. With `accumulate`, y += that, which is fast only in
// cuBLASLt and excludes `zero_rest`.
#define FP8_GEMM(ARG)                                 \
  ARG(IN, x, "b", "rows inputs")                      \
  ARG(IN, x_inverse_scales, "f", "groups")            \
  ARG(IN, weight, "b", "groups outputs inputs")       \
  ARG(IN, weight_inverse_scales, "f", "groups")       \
  ARG(OPTIONAL_IN, offsets, "i", "groups")            \
  ARG(OPTIONAL_LIST_IN, bias, "T", "groups? outputs") \
  ARG(OUT, y, "T", "rows outputs")                    \
  ARG(OPTIONAL_OUT, workspace, "f", "room")           \
  ARG(CHOICE, x_format, "", FP8_FORMAT_NAMES)         \
  ARG(FLAG, accumulate, "", "")                       \
  ARG(FLAG, zero_rest, "", "")                        \
  GEMM_SETTINGS(ARG)
FO_DECLARE(fp8_gemm, FP8_GEMM)

// dweight[g] = the sum over group g's places of the outer product of dy and x. `rows` is what the offsets divide.
// `accumulate` needs an fp32 dweight.
#define FP8_WEIGHT_GRADIENT(ARG)                        \
  ARG(IN, dy, "b", "outputs places")                    \
  ARG(IN, dy_inverse_scales, "f", "groups")             \
  ARG(IN, x, "b", "inputs places")                      \
  ARG(IN, x_inverse_scales, "f", "groups")              \
  ARG(OPTIONAL_IN, offsets, "i", "groups")              \
  ARG(LIST_OUT, dweight, "W", "groups? outputs inputs") \
  ARG(OPTIONAL_OUT, workspace, "f", "room")             \
  ARG(INTEGER, rows, "", "")                            \
  ARG(CHOICE, dy_format, "", FP8_FORMAT_NAMES)          \
  ARG(FLAG, accumulate, "", "")                         \
  GEMM_SETTINGS(ARG)
FO_DECLARE(fp8_weight_gradient, FP8_WEIGHT_GRADIENT)
