#include "common/launch.cuh"
#include "gemm/cublas.h"
#include "gemm/hopper.h"
#include "gemm/portable.h"
#include "ops/gemm.h"

static bool tries_cublas(const fo_tensor &workspace, const fo_tensor &offsets, const fo_gpu *gpu) {
  return fo_given(&workspace) && !fo_given(&offsets) && !gpu->portable;
}

static fp8_coding coding_of(const fo_tensor &inverse_scales, int format) {
  return {(const float *)inverse_scales.data, format};
}

static bool launch_dense(const fp8_gemm_args &args, const fo_gpu *gpu) {
  dense_gemm_args dense = {.x = args.x,
                           .weight = fo_group_part(&args.weight, 0),
                           .bias = fo_group_part(&args.bias, 0),
                           .y = args.y,
                           .workspace = args.workspace,
                           .accumulate = args.accumulate};
  return launch_with_cublas(dense, gpu, coding_of(args.x_inverse_scales, args.x_format),
                            coding_of(args.weight_inverse_scales, FO_E4M3));
}

static bool launch_dense(const fp8_weight_gradient_args &args, const fo_gpu *gpu) {
  int64_t written = fo_ceil_div(args.rows, FO_FP8_RUN) * FO_FP8_RUN;  // Later places hold anything.
  fo_tensor dy = fo_columns(&args.dy, 0, written), x = fo_columns(&args.x, 0, written);
  fp8_coding of_dy = coding_of(args.dy_inverse_scales, args.dy_format),
             of_x = coding_of(args.x_inverse_scales, FO_E4M3);
  fo_tensor dweight = fo_group_part(&args.dweight, 0);
  bool exchanged = dweight.strides[0] == 1 && dweight.strides[1] > 1;  // to make the result's rows dense
  dense_gemm_args dense = {.x = exchanged ? x : dy,
                           .weight = exchanged ? dy : x,
                           .y = exchanged ? fo_transposed(&dweight, 0) : dweight,
                           .workspace = args.workspace,
                           .accumulate = args.accumulate};
  return launch_with_cublas(dense, gpu, exchanged ? of_x : of_dy, exchanged ? of_dy : of_x);
}

void fp8_gemm_cuda(const fp8_gemm_args *args, const fo_gpu *gpu) {
  if (args->y.shape[0] == 0 || args->y.shape[1] == 0) return;
  if (tries_cublas(args->workspace, args->offsets, gpu) && launch_dense(*args, gpu)) return;
  if (tries_hopper(gpu) && !args->accumulate && launch_on_hopper(*args, gpu)) return;
  launch_portable(*args, gpu);
}

void fp8_weight_gradient_cuda(const fp8_weight_gradient_args *args, const fo_gpu *gpu) {
  if (args->dweight.shape[0] == 0 || args->dweight.shape[1] == 0 || args->dweight.shape[2] == 0) return;
  if (tries_cublas(args->workspace, args->offsets, gpu) && launch_dense(*args, gpu)) return;
  if (tries_hopper(gpu) && launch_on_hopper(*args, gpu)) return;
  launch_portable(*args, gpu);
}
