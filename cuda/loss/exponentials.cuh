// The fused loss without a pass over the logits: the first GEMM's epilogue stores their exponentials and sums them.
//
// Softmax subtracts the row's largest logit, which an epilogue cannot know. It subtracts the label's logit instead,
// from a dot product made beforehand. bf16 has the range for that up to a loss of about 40. A chunk with any row beyond
// that is computed again, from stored logits.
#pragma once

#include "common/approximate.cuh"
#include "ops/linear_cross_entropy.h"

#define LOG2_E 1.4426950408889634f

// The error of the quick tanh below is absolute, so it grows with the cap.
enum { LARGEST_QUICK_CAP = 256 };

typedef struct {
  float gain, cap;  // see `exponent_of`; the cap is 0 for none
  // By row. A shift is subtracted from each exponent, and a label is -1 where it is no class.
  float *shifts, *label_logits;
  int32_t *labels;
  float *sums;  // [parts, pitch]
  int64_t pitch;
} row_exponentials;

static inline row_exponentials exponentials_of(const head_loss_args &args) {
  float *sums = (float *)args.sums.data;
  int64_t pitch = args.sums.shape[1], parts = args.sums.shape[0] - FO_SPARE_SUMS;
  return {
      .gain = LOG2_E * args.logit_scale * (args.softcap ? 2 / args.softcap : 1),
      .cap = LOG2_E * args.softcap,
      .shifts = (float *)args.row_scales.data,
      .label_logits = sums + parts * pitch,
      .labels = (int32_t *)(sums + (parts + 1) * pitch),
      .sums = sums,
      .pitch = pitch,
  };
}

// z log2(e) - shift, and the soft cap's slope.
template <bool CAPPED>
static __device__ __forceinline__ float exponent_of(const row_exponentials &rows, float logit, float shift,
                                                    float *slope) {
  *slope = 1.0f;
  if (!CAPPED) return fmaf(logit, rows.gain, -shift);
  float rest = approximate_exp2(logit * rows.gain) + 1.0f;  // to become (1 - tanh) / 2
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(rest));
  *slope = 4.0f * rest * (1.0f - rest);
  return fmaf(fmaf(rest, -2.0f, 1.0f), rows.cap, -shift);
}

static __device__ __forceinline__ float any_exponent_of(const row_exponentials &rows, float logit, float shift,
                                                        float *slope) {
  return rows.cap ? exponent_of<true>(rows, logit, shift, slope) : exponent_of<false>(rows, logit, shift, slope);
}
