#include "cpu/checks.h"

#include <inttypes.h>
#include <math.h>

const char *fo_float_name(fo_dtype dtype) {
  return dtype == FO_BF16 ? "bfloat16" : dtype == FO_F16 ? "float16" : "float32";
}

bool fo_check_int32(const char *name, const fo_tensor *indices, fo_error *error) {
  return indices->dtype != FO_I64 || fo_refuse_type(error, "%s has dtype int64 but must be int32", name);
}

bool fo_check_gemm_settings(int64_t tile_columns, int64_t cluster, int64_t band, fo_error *error) {
  if (tile_columns != 0 && tile_columns != 128 && tile_columns != 256) {
    return fo_refuse(error, "tile_columns is %" PRId64 " but must be 0, 128 or 256", tile_columns);
  }
  if (cluster < 0 || cluster > 2) return fo_refuse(error, "cluster is %" PRId64 " but must be 0, 1 or 2", cluster);
  return (band >= 0 && band <= 1024) || fo_refuse(error, "band is %" PRId64 " but must be from 0 to 1024", band);
}

bool fo_check_groups(const char *name, const fo_tensor *grouped, const fo_tensor *offsets, fo_error *error) {
  if (grouped->shape[0] > FO_MAX_GROUPS) {
    return fo_refuse(error, "%s has %" PRId64 " groups but may have at most %d", name, grouped->shape[0],
                     FO_MAX_GROUPS);
  }
  return fo_given(offsets) || grouped->shape[0] == 1 ||
         fo_refuse(error, "%s has %" PRId64 " groups but there are no offsets", name, grouped->shape[0]);
}

bool fo_check_same_rows(const char *name, const fo_tensor *tensor, const char *other_name, const fo_tensor *other,
                        fo_error *error) {
  return tensor->shape[0] == other->shape[0] || fo_refuse(error, "%s has %" PRId64 " rows but %s has %" PRId64, name,
                                                          tensor->shape[0], other_name, other->shape[0]);
}

bool fo_check_update(const fo_tensor *low, const fo_tensor *low_weight, const char *other_name, const fo_tensor *other,
                     fo_error *error) {
  if (fo_given(low) != fo_given(low_weight)) return fo_refuse(error, "low and low_weight must be given together");
  return !fo_given(low) || fo_check_same_rows("low", low, other_name, other, error);
}

bool fo_check_sum_dtype(const char *name, const fo_tensor *sum, const fo_tensor *x, fo_error *error) {
  return sum->dtype == x->dtype || sum->dtype == FO_F32 ||
         fo_refuse_type(error, "%s has dtype %s but must be float32 or have x's dtype, %s", name,
                        fo_float_name(sum->dtype), fo_float_name(x->dtype));
}

bool fo_check_accumulation(bool accumulate, const fo_tensor *dweight, fo_error *error) {
  return !accumulate || dweight->dtype == FO_F32 ||
         fo_refuse_type(error, "dweight has dtype %s but must be float32 to accumulate", fo_float_name(dweight->dtype));
}

bool fo_check_clamp(float limit, float up_offset, fo_error *error) {
  if (!(limit > 0.0f)) return fo_refuse(error, "limit is %g but must be positive", limit);
  return isfinite(up_offset) || fo_refuse(error, "up_offset is %g but must be finite", up_offset);
}
