// A grouped product and its weight gradient on the Hopper kernel.
#include "gemm/hopper.h"
#include "gemm/hopper/kernel.cuh"

bool launch_on_hopper(const grouped_product_args &args, const fo_gpu *gpu) {
  gemm_problem problem = {.zero_rest = args.zero_rest, .out_rows = (uint32_t)args.y.shape[0]};
  return set_left(args.x, args.gather, args.offsets, &problem) && set_weights(args.weight, NULL, &problem) &&
         view_rows(args.bias, &problem.bias) && view_rows(args.y, &problem.out) &&
         view_indices(args.scatter, &problem.scatter) &&
         launch_gemm<STORE_ROWS>(problem, args.x.dtype, {COPY_GEMM_SETTINGS(&args)}, gpu);
}

bool launch_on_hopper(const grouped_weight_gradient_args &args, const fo_gpu *gpu) {
  dense_view out;
  if (!view_matrices(args.dweight, &out)) return false;
  // Only the left operand can be gathered. With none gathered, it is the one that leaves the result as it lies.
  bool x_is_left = fo_given(&args.x_gather) || (!fo_given(&args.dy_gather) && out.transposed);
  gemm_problem problem = {
      .groups = (int)out.groups,
      .out = {out.data, (uint32_t)out.pitch},
      .out_group_pitch = out.group_pitch,
      .out_rows = (uint32_t)out.rows,
      .out_transposed = out.transposed != x_is_left,
      .out_in_fp32 = out.dtype == FO_F32,
      .accumulate = args.accumulate,
  };
  return set_left(x_is_left ? args.x : args.dy, x_is_left ? args.x_gather : args.dy_gather, args.offsets, &problem) &&
         set_right_rows(x_is_left ? args.dy : args.x, &problem) &&
         launch_gemm<STORE_WEIGHT_GRADIENT>(problem, args.x.dtype, {COPY_GEMM_SETTINGS(&args)}, gpu);
}
