// A grouped GEMM and its weight gradient on the Hopper kernel.
#include "gemm/hopper.h"
#include "gemm/hopper/kernel.cuh"

bool launch_rows(gemm_problem &problem, const rows_epilogue &epilogue, fo_dtype dtype, gemm_settings settings,
                 const fo_gpu *gpu) {
  return launch_gemm(problem, epilogue, dtype, settings, gpu);
}

bool launch_weight_gradient(gemm_problem &problem, const weight_gradient_epilogue &epilogue, fo_dtype dtype,
                            gemm_settings settings, const fo_gpu *gpu) {
  return launch_gemm(problem, epilogue, dtype, settings, gpu);
}

bool launch_on_hopper(const grouped_gemm_args &args, const fo_gpu *gpu) {
  gemm_problem problem = {.zero_rest = args.zero_rest, .out_rows = (uint32_t)args.y.shape[0]};
  rows_epilogue epilogue = {};
  return set_left(args.x, args.gather, args.offsets, &problem) && set_weights(args.weight, NULL, &problem) &&
         set_update(args.low, args.low_weight, &problem) && view_bias(args.bias, &problem) &&
         view_rows(args.y, &problem.out) && view_indices(args.scatter, &epilogue.scatter) &&
         launch_rows(problem, epilogue, args.x.dtype, {COPY_GEMM_SETTINGS(&args)}, gpu);
}

bool launch_on_hopper(const grouped_weight_gradient_args &args, const fo_gpu *gpu) {
  gemm_problem problem = {};
  weight_gradient_epilogue epilogue = {.accumulate = args.accumulate};
  if (!view_dweight(args.dweight, &problem, &epilogue)) return false;
  // Only the left operand can be gathered. With no gather, the order is chosen to need no transposed store.
  bool x_is_left = fo_given(&args.x_gather) || (!fo_given(&args.dy_gather) && epilogue.transposed);
  epilogue.transposed = epilogue.transposed != x_is_left;
  return set_left(x_is_left ? args.x : args.dy, x_is_left ? args.x_gather : args.dy_gather, args.offsets, &problem) &&
         set_right_rows(x_is_left ? args.dy : args.x, &problem) &&
         launch_weight_gradient(problem, epilogue, args.x.dtype, {COPY_GEMM_SETTINGS(&args)}, gpu);
}
