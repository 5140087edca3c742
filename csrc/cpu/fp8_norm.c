#include "ops/fp8_norm.h"

#include "cpu/fp8_cast.h"
#include "cpu/fp8_span.h"
#include "cpu/norm_rows.h"

static void write_codes(const void *given, int64_t row, int64_t start, int count, float *values) {
  const fp8_norm_forward_args *args = given;
  float *amax = fo_entry(&args->amax, 0);
  uint8_t codes[FO_SPAN];
  fo_round_span(args->x.dtype, count, values);
  *amax = fo_from_bits(fo_max_bits(fo_to_bits(*amax), fo_span_amax_bits(count, values)));
  fo_scale_span(*fo_entry(&args->scales, 0), count, values);
  fo_encode_span(FO_E4M3, count, values, codes);
  fo_write_bytes(&args->codes, fo_offset(&args->codes, row, start), args->codes.strides[1], count, codes);
}

static bool fp8_norm_forward_check(const fp8_norm_forward_args *args, fo_error *error) {
  if (fo_given(&args->residual) != fo_given(&args->summed)) {
    return fo_refuse(error, "residual and summed must both be given, or both be None");
  }
  fp8_cast_args rest = fo_cast_after_norm(args);
  return fo_norm_check_eps(args->eps, error) && fo_check_cast(&rest, error);
}

static void fp8_norm_forward_cpu(const fp8_norm_forward_args *args) {
  fo_norm_math math = *fo_rms_norm_math;
  if (fo_given(&args->residual)) math.traits |= FO_NORM_RESIDUAL;
  fo_norm_forward norm = fo_coded_norm(args);
  *fo_entry(&args->amax, 0) = 0.0f;
  fo_norm_forward_into(&math, &norm, (fo_norm_sink){write_codes, args});
  fp8_cast_args rest = fo_cast_after_norm(args);
  fo_cast_from(&rest, (fo_cast_source){NULL, NULL});
}

FO_REGISTER(fp8, fp8_norm_forward, FP8_NORM_FORWARD)
