#include "gemm/cublas.h"
#include "gemm/portable.h"
#include "ops/gemm.h"

// The same sums with x and weight exchanged, where that makes y's rows dense.
static dense_gemm_args with_dense_rows(const dense_gemm_args &args) {
  dense_gemm_args same = args;
  if (args.y.strides[0] == 1 && args.y.strides[1] > 1 && !fo_given(&args.bias)) {
    same.x = args.weight, same.weight = args.x;
    same.y = fo_transposed(&args.y, 0);
  }
  return same;
}

void dense_gemm_cuda(const dense_gemm_args *given, const fo_gpu *gpu) {
  if (given->y.shape[0] == 0 || given->y.shape[1] == 0) return;
  dense_gemm_args args = with_dense_rows(*given);
  // Without a workspace for split-K, cuBLASLt adds up a long fp32 sum in one run, less accurately than our kernel does.
  bool suits_cublas = fo_given(&args.workspace) || args.y.dtype != FO_F32;
  if (!gpu->portable && suits_cublas && launch_with_cublas(args, gpu)) return;

  // As one group where it can be, which may reach the Hopper kernel.
  bool sums_over_rows = args.x.strides[1] != 1 && args.weight.strides[1] != 1;
  if (sums_over_rows && !fo_given(&args.bias) && (!args.accumulate || args.y.dtype == FO_F32)) {
    grouped_weight_gradient_args gradient = {
        .dy = fo_transposed(&args.x, 0),
        .x = fo_transposed(&args.weight, 0),
        .dweight = fo_as_one_group(&args.y),
        .accumulate = args.accumulate,
        .tf32 = args.tf32,
    };
    grouped_weight_gradient_cuda(&gradient, gpu);
  } else if (!args.accumulate && args.y.dtype == args.x.dtype) {
    grouped_gemm_args gemm = {
        .x = args.x,
        .weight = fo_as_one_group(&args.weight),
        .bias = fo_given(&args.bias) ? fo_as_one_group(&args.bias) : args.bias,
        .y = args.y,
        .tf32 = args.tf32,
    };
    grouped_gemm_cuda(&gemm, gpu);
  } else {
    launch_portable(args, gpu);
  }
}

void dense_gradients_cuda(const dense_gradients_args *args, const fo_gpu *gpu) {
  dense_gemm_args gemms[] = {fo_input_gradient_gemm(args), fo_weight_gradient_gemm(args)};
  for (const dense_gemm_args &gemm : gemms) dense_gemm_cuda(&gemm, gpu);
}
