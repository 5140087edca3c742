#include "cpu/checks.h"
#include "cpu/matrix.h"
#include "cpu/span.h"

static bool grouped_gemm_check(const grouped_gemm_args *args, fo_error *error) {
  return fo_check_groups("weight", &args->weight, &args->offsets, error) &&
         fo_check_same_rows(ROWS_OF(args, y, scatter), ROWS_OF(args, x, gather), error) &&
         fo_check_update(&args->low, &args->low_weight, ROWS_OF(args, x, gather), error) &&
         CHECK_GEMM_SETTINGS(args, error);
}

static void grouped_gemm_cpu(const grouped_gemm_args *args) {
  (void)fo_multiply_groups(args);
}

static bool grouped_weight_gradient_check(const grouped_weight_gradient_args *args, fo_error *error) {
  if (fo_given(&args->dy_gather) && fo_given(&args->x_gather)) {
    return fo_refuse(error, "dy_gather and x_gather are both given, but only one may be");
  }
  return fo_check_accumulation(args->accumulate, &args->dweight, error) &&
         fo_check_groups("dweight", &args->dweight, &args->offsets, error) &&
         fo_check_same_rows(ROWS_OF(args, dy, dy_gather), ROWS_OF(args, x, x_gather), error) &&
         fo_check_sum_dtype("dweight", &args->dweight, &args->x, error) && CHECK_GEMM_SETTINGS(args, error);
}

static void grouped_weight_gradient_cpu(const grouped_weight_gradient_args *given) {
  grouped_weight_gradient_args args = fo_with_dense_rows(given);
  int64_t groups = args.dweight.shape[0];
  bool valid = fo_grouped_rows(&args.offsets, groups, fo_indexed_rows(&args.x, &args.x_gather)) >= 0;
  for (int64_t group = 0; group < groups; group++) {
    fo_rows dweight = fo_all_rows(fo_group_part(&args.dweight, group));
    if (!valid) {
      fo_fill_rows(dweight, NAN);
      continue;
    }
    fo_gemm gemm = {
        .a = fo_group_rows(&args.dy, &args.dy_gather, &args.offsets, group),
        .b = fo_group_rows(&args.x, &args.x_gather, &args.offsets, group),
        .c = dweight,
        .over_rows = true,
        .accumulate = args.accumulate,
    };
    if (!fo_multiply(&gemm)) return;
  }
}

static bool grouped_bias_gradient_check(const grouped_bias_gradient_args *args, fo_error *error) {
  return fo_check_groups("dbias", &args->dbias, &args->offsets, error) &&
         (!fo_given(&args->scales) || fo_check_same_rows("scales", &args->scales, ROWS_OF(args, dy, gather), error));
}

static void grouped_bias_gradient_cpu(const grouped_bias_gradient_args *args) {
  int64_t groups = args->dbias.shape[0], outputs = args->dbias.shape[1];
  if (fo_grouped_rows(&args->offsets, groups, fo_indexed_rows(&args->dy, &args->gather)) < 0) {
    fo_fill_rows(fo_all_rows(args->dbias), NAN);
    return;
  }
  float sums[FO_SPAN];
  for (int64_t group = 0; group < groups; group++) {
    fo_rows dy = fo_group_rows(&args->dy, &args->gather, &args->offsets, group);
    for (int64_t start = 0; start < outputs; start += FO_SPAN) {
      int count = fo_span_length(start, outputs);
      fo_sum_rows(&dy, &args->scales, start, count, sums);
      fo_write_row(&args->dbias, group, start, count, sums);
    }
  }
}

FO_REGISTER(grouped_linear, grouped_gemm, GROUPED_GEMM)
FO_REGISTER(grouped_linear, grouped_weight_gradient, GROUPED_WEIGHT_GRADIENT)
FO_REGISTER(grouped_linear, grouped_bias_gradient, GROUPED_BIAS_GRADIENT)

FO_EXPORT(GEMM_TILE_ROWS)
FO_EXPORT(GEMM_TILE_COLUMNS)

#define GROUPED_LINEAR(ARG)                     \
  ARG(IN, x, "T", "rows inputs")                \
  ARG(IN, weight, "T", "groups outputs inputs") \
  ARG(IN, offsets, "i", "groups")               \
  ARG(OPTIONAL_IN, bias, "T", "groups outputs") \
  ARG(OPTIONAL_IN, main_grad, "f", "groups outputs inputs")
#define GROUPED_LINEAR_BACKWARD(ARG) GROUPED_LINEAR(ARG) ARG(IN, dy, "T", "rows outputs")
#define GROUP_RULES fo_check_groups("offsets", &args->offsets, &args->offsets, error)

FO_REGISTER_CHECK(grouped_linear, grouped_linear, GROUPED_LINEAR, GROUP_RULES)
FO_REGISTER_CHECK(grouped_linear, grouped_linear_backward, GROUPED_LINEAR_BACKWARD, GROUP_RULES)
