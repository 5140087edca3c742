// One step of AdamW (Loshchilov and Hutter, 2019), in place. With g = factor gradient and t = step + 1:
//
//   m += first_rate (g - m)                      the rates are 1 - beta, which fp32 holds far better than beta
//   v += second_rate (g^2 - v)
//   w = (1 - lr weight_decay) w - lr m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)
//
// The weight w is an fp32 `parameter`, or a bf16 one with its `remainder`. The moments m and v are fp32, or `codes` and
// `scales`. adamw_math.h has those formats. A `factor` of NaN skips the step: nothing changes, not even `step`.
#pragma once

#include "kernel.h"
#include "ops/adamw_math.h"

#define ADAMW_STEP(ARG)                                    \
  ARG(IN_OUT, parameter, "T", "*values")                   \
  ARG(IN, gradient, "G", "*values")                        \
  ARG(OPTIONAL_IN_OUT, remainder, "b", "*remainder_bytes") \
  ARG(OPTIONAL_IN_OUT, exp_avg, "f", "*values")            \
  ARG(OPTIONAL_IN_OUT, exp_avg_sq, "f", "*values")         \
  ARG(OPTIONAL_IN_OUT, codes, "b", "*code_bytes")          \
  ARG(OPTIONAL_IN_OUT, scales, "f", "*scale_count")        \
  ARG(IN_OUT, step, "f", "1?")                             \
  ARG(OPTIONAL_IN, factor, "f", "1?")                      \
  ARG(REAL, lr, "", "")                                    \
  ARG(REAL, first_rate, "", "")                            \
  ARG(REAL, second_rate, "", "")                           \
  ARG(REAL, eps, "", "")                                   \
  ARG(REAL, weight_decay, "", "")
FO_DECLARE_BATCHED(adamw_step, ADAMW_STEP)

// From one format of the moments to the other, for loading a checkpoint.
#define ADAMW_COMPRESS(ARG)           \
  ARG(IN, exp_avg, "f", "*values")    \
  ARG(IN, exp_avg_sq, "f", "*values") \
  ARG(OUT, codes, "b", "*code_bytes") \
  ARG(OUT, scales, "f", "*scale_count")
FO_DECLARE(adamw_compress, ADAMW_COMPRESS)

#define ADAMW_EXPAND(ARG)              \
  ARG(IN, codes, "b", "*code_bytes")   \
  ARG(IN, scales, "f", "*scale_count") \
  ARG(OUT, exp_avg, "f", "*values")    \
  ARG(OUT, exp_avg_sq, "f", "*values")
FO_DECLARE(adamw_expand, ADAMW_EXPAND)

static inline fo_adamw_settings fo_adamw_settings_of(const adamw_step_args *args) {
  fo_adamw_settings settings = {args->lr, args->first_rate, args->second_rate, args->eps, args->weight_decay};
  return settings;
}

FO_INLINE int fo_values_in_block(int64_t block, int64_t values) {
  return (int)fo_min(FO_ADAMW_BLOCK, values - block * FO_ADAMW_BLOCK);
}

FO_INLINE void fo_adamw_compress_block(const adamw_compress_args *args, int64_t block) {
  int64_t start = block * FO_ADAMW_BLOCK;
  int count = fo_values_in_block(block, args->exp_avg.shape[0]);
  float roots[FO_ADAMW_BLOCK];
  for (int i = 0; i < count; i++) roots[i] = sqrtf(((const float *)args->exp_avg_sq.data)[start + i]);
  fo_encode_block((const float *)args->exp_avg.data + start, roots, count, block, 0, (uint16_t *)args->codes.data,
                  (float *)args->scales.data);
}

FO_INLINE void fo_adamw_expand_block(const adamw_expand_args *args, int64_t block) {
  int64_t start = block * FO_ADAMW_BLOCK;
  fo_decode_block((const uint16_t *)args->codes.data, (const float *)args->scales.data, block,
                  fo_values_in_block(block, args->exp_avg.shape[0]), (float *)args->exp_avg.data + start,
                  (float *)args->exp_avg_sq.data + start);
}
