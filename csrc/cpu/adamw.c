#include "ops/adamw.h"

#include <inttypes.h>

#include "cpu/checks.h"
#include "cpu/span.h"

// Two bytes a value, which the kernels read as one. They are declared as bytes since NCCL cannot move int16.
static bool check_pairs(const char *name, const fo_tensor *bytes, const char *other, int64_t values, fo_error *error) {
  if (bytes->shape[0] != 2 * values) {
    return fo_refuse(error, "%s has %" PRId64 " bytes but must have two for each of the %" PRId64 " values of %s", name,
                     bytes->shape[0], values, other);
  }
  return values == 0 || (uintptr_t)bytes->data % 2 == 0 || fo_refuse(error, "%s is not aligned to two bytes", name);
}

static bool check_codes(const fo_tensor *codes, const fo_tensor *scales, const char *other, int64_t values,
                        fo_error *error) {
  int64_t wanted = 2 * fo_ceil_div(values, FO_ADAMW_BLOCK);
  return check_pairs("codes", codes, other, values, error) &&
         (scales->shape[0] == wanted ||
          fo_refuse(error, "scales has %" PRId64 " values but %s needs %" PRId64, scales->shape[0], other, wanted));
}

static bool check_weight(const adamw_step_args *args, fo_error *error) {
  fo_dtype dtype = args->parameter.dtype;
  if (dtype == FO_F16) return fo_refuse_type(error, "parameter has dtype float16 but must be float32 or bfloat16");
  if (fo_given(&args->remainder) != (dtype == FO_BF16)) {
    return fo_refuse(error, "parameter has dtype %s, so it must have %s remainder", fo_float_name(dtype),
                     dtype == FO_BF16 ? "a" : "no");
  }
  return dtype == FO_F32 || check_pairs("remainder", &args->remainder, "parameter", args->parameter.shape[0], error);
}

static bool check_rate(const char *name, float rate, fo_error *error) {
  return (rate > 0 && rate <= 1) || fo_refuse(error, "%s is %g but must be above 0 and at most 1", name, rate);
}

static bool check_setting(const char *name, float value, fo_error *error) {
  return (value >= 0 && isfinite(value)) || fo_refuse(error, "%s is %g but must be finite and at least 0", name, value);
}

static bool adamw_step_check(const adamw_step_args *args, fo_error *error) {
  bool coded = fo_given(&args->codes);
  if (fo_given(&args->scales) != coded || fo_given(&args->exp_avg) == coded || fo_given(&args->exp_avg_sq) == coded) {
    return fo_refuse(error, "give either exp_avg and exp_avg_sq, or codes and scales");
  }
  return check_weight(args, error) &&
         (!coded || check_codes(&args->codes, &args->scales, "parameter", args->parameter.shape[0], error)) &&
         check_rate("first_rate", args->first_rate, error) && check_rate("second_rate", args->second_rate, error) &&
         check_setting("lr", args->lr, error) && check_setting("eps", args->eps, error) &&
         check_setting("weight_decay", args->weight_decay, error);
}

FO_VECTORISED static void update_block(const adamw_step_args *args, fo_adamw_terms terms, int64_t block) {
  int64_t start = block * FO_ADAMW_BLOCK;
  int count = fo_values_in_block(block, args->parameter.shape[0]);
  float gradients[FO_ADAMW_BLOCK], masters[FO_ADAMW_BLOCK], roots[FO_ADAMW_BLOCK], decoded[2][FO_ADAMW_BLOCK];
  bool split = fo_given(&args->remainder), coded = fo_given(&args->codes);
  float *weights = split ? masters : (float *)args->parameter.data + start;
  float *firsts = coded ? decoded[0] : (float *)args->exp_avg.data + start;
  float *seconds = coded ? decoded[1] : (float *)args->exp_avg_sq.data + start;
  uint16_t *parameter = args->parameter.data, *remainder = args->remainder.data;

  fo_read_span(&args->gradient, start, 1, count, gradients);
  if (split) {
    for (int i = 0; i < count; i++) masters[i] = fo_join_master(parameter[start + i], remainder[start + i]);
  }
  if (coded) fo_decode_block(args->codes.data, args->scales.data, block, count, firsts, seconds);
  for (int i = 0; i < count; i++) {
    roots[i] = fo_adamw_update(&terms, gradients[i], coded, weights + i, firsts + i, seconds + i);
  }
  if (split) {
    for (int i = 0; i < count; i++) fo_split_master(masters[i], parameter + start + i, remainder + start + i);
  }
  if (coded) fo_encode_block(firsts, roots, count, block, terms.step, args->codes.data, args->scales.data);
}

static void adamw_step_cpu(const adamw_step_args *args) {
  if (fo_skips_step(args->factor.data)) return;
  float *step = args->step.data;
  fo_adamw_terms terms = fo_adamw_terms_of(fo_adamw_settings_of(args), *step, args->factor.data);
  for (int64_t block = 0; block * FO_ADAMW_BLOCK < args->parameter.shape[0]; block++) update_block(args, terms, block);
  *step += 1.0f;
}

static bool adamw_compress_check(const adamw_compress_args *args, fo_error *error) {
  return check_codes(&args->codes, &args->scales, "exp_avg", args->exp_avg.shape[0], error);
}

static void adamw_compress_cpu(const adamw_compress_args *args) {
  for (int64_t block = 0; 2 * block < args->scales.shape[0]; block++) fo_adamw_compress_block(args, block);
}

static bool adamw_expand_check(const adamw_expand_args *args, fo_error *error) {
  return check_codes(&args->codes, &args->scales, "exp_avg", args->exp_avg.shape[0], error);
}

static void adamw_expand_cpu(const adamw_expand_args *args) {
  for (int64_t block = 0; 2 * block < args->scales.shape[0]; block++) fo_adamw_expand_block(args, block);
}

FO_REGISTER(adamw, adamw_step, ADAMW_STEP)
FO_REGISTER(adamw, adamw_compress, ADAMW_COMPRESS)
FO_REGISTER(adamw, adamw_expand, ADAMW_EXPAND)

FO_EXPORT(ADAMW_BLOCK)
