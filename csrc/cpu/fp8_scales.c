#include "ops/fp8_scales.h"

static bool fp8_update_scales_check(const fp8_update_scales_args *args, fo_error *error) {
  if (args->history.shape[2] == 0) return fo_refuse(error, "history has length 0 but must have at least 1");
  return fabsf(args->margin) <= 64.0f ||
         fo_refuse(error, "margin is %g but must be from -64 to 64", (double)args->margin);
}

static void fp8_update_scales_cpu(const fp8_update_scales_args *args) {
  int64_t last = args->history.shape[2] - 1, step = args->history.strides[2];
  for (int64_t tensor = 0; tensor < args->amax.shape[0]; tensor++) {
    for (int64_t group = 0; group < args->amax.shape[1]; group++) {
      float *amax = (float *)args->amax.data + fo_offset(&args->amax, tensor, group);
      float *scale = (float *)args->scales.data + fo_offset(&args->scales, tensor, group);
      float *history = (float *)args->history.data + fo_offset(&args->history, tensor, group);
      uint32_t greatest = 0;
      for (int64_t i = 0; i <= last; i++) {
        uint32_t bits = fo_recorded_bits(i < last ? history[(i + 1) * step] : *amax);
        history[i * step] = fo_from_bits(bits);
        greatest = fo_max_bits(greatest, bits);
      }
      *scale = fo_next_scale(args, exp2f(args->margin), *amax, greatest, *scale);
      fo_pass_on_overflow(args, tensor, group, *amax);
      *amax = 0.0f;
    }
  }
}

FO_REGISTER(fp8, fp8_update_scales, FP8_UPDATE_SCALES)
