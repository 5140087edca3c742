#include "ops/fp8_gemm.h"

#include <inttypes.h>

#include "cpu/checks.h"
#include "cpu/matrix.h"

// An empty group's scale may be anything.
static float scale_of(const fo_tensor *scales, int64_t group, int64_t rows) {
  return rows > 0 ? fo_load(scales, group * scales->strides[0]) : 1.0f;
}

static bool fp8_gemm_check(const fp8_gemm_args *args, fo_error *error) {
  if (args->accumulate && args->zero_rest) return fo_refuse(error, "accumulate and zero_rest exclude each other");
  return fo_check_groups("weight", &args->weight, &args->offsets, error) && CHECK_GEMM_SETTINGS(args, error);
}

static void fp8_gemm_cpu(const fp8_gemm_args *args) {
  int64_t groups = args->weight.shape[0], rows = args->x.shape[0], end = fo_grouped_rows(&args->offsets, groups, rows);
  if (end < 0) {
    fo_fill_rows(fo_all_rows(args->y), NAN);
    return;
  }
  if (args->zero_rest) fo_fill_rows((fo_rows){args->y, NULL, end, rows - end}, 0.0f);
  for (int64_t group = 0; group < groups; group++) {
    int64_t begin = fo_group_end(&args->offsets, group - 1, rows);
    int64_t count = fo_group_end(&args->offsets, group, rows) - begin;
    fo_gemm gemm = {
        .a = {args->x, NULL, begin, count},
        .b = fo_all_rows(fo_group_part(&args->weight, group)),
        .c = {args->y, NULL, begin, count},
        .bias = fo_group_part(&args->bias, group),
        .accumulate = args->accumulate,
        .a_format = args->x_format,
        .inverse_scales = {scale_of(&args->x_inverse_scales, group, count),
                           scale_of(&args->weight_inverse_scales, group, count)},
    };
    if (!fo_multiply(&gemm)) return;
  }
}

static bool fp8_weight_gradient_check(const fp8_weight_gradient_args *args, fo_error *error) {
  int64_t groups = args->dweight.shape[0], places = args->x.shape[1];
  if (!fo_check_accumulation(args->accumulate, &args->dweight, error)) return false;
  if (!fo_check_groups("dweight", &args->dweight, &args->offsets, error)) return false;
  if (args->rows < 0 || args->rows >= places + FO_FP8_RUN || places != fo_fp8_places(groups, args->rows)) {
    return fo_refuse(error, "x has %" PRId64 " places, which %" PRId64 " rows in %" PRId64 " groups do not make",
                     places, args->rows, groups);
  }
  return CHECK_GEMM_SETTINGS(args, error);
}

static void fp8_weight_gradient_cpu(const fp8_weight_gradient_args *args) {
  int64_t groups = args->dweight.shape[0];
  bool valid = fo_grouped_rows(&args->offsets, groups, args->rows) >= 0;
  for (int64_t group = 0; group < groups; group++) {
    fo_rows dweight = fo_all_rows(fo_group_part(&args->dweight, group));
    if (!valid) {
      fo_fill_rows(dweight, NAN);
      continue;
    }
    int64_t begin = fo_group_end(&args->offsets, group - 1, args->rows), place = fo_fp8_first_place(group, begin);
    int64_t count = fo_group_end(&args->offsets, group, args->rows) - begin;
    fo_gemm gemm = {
        .a = fo_all_rows(fo_columns(&args->dy, place, count)),
        .b = fo_all_rows(fo_columns(&args->x, place, count)),
        .c = dweight,
        .accumulate = args->accumulate,
        .a_format = args->dy_format,
        .inverse_scales = {scale_of(&args->dy_inverse_scales, group, count),
                           scale_of(&args->x_inverse_scales, group, count)},
    };
    if (!fo_multiply(&gemm)) return;
  }
}

FO_REGISTER(fp8, fp8_gemm, FP8_GEMM)
FO_REGISTER(fp8, fp8_weight_gradient, FP8_WEIGHT_GRADIENT)

FO_EXPORT(FP8_RUN)
