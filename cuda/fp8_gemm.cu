#include "common/launch.cuh"
#include "gemm/hopper.h"
#include "gemm/portable.h"

void fp8_gemm_cuda(const fp8_gemm_args *args, const fo_gpu *gpu) {
  if (args->y.shape[0] == 0 || args->y.shape[1] == 0) return;
  if (tries_hopper(gpu) && launch_on_hopper(*args, gpu)) return;
  launch_portable(*args, gpu);
}

void fp8_weight_gradient_cuda(const fp8_weight_gradient_args *args, const fo_gpu *gpu) {
  if (args->dweight.shape[0] == 0 || args->dweight.shape[1] == 0 || args->dweight.shape[2] == 0) return;
  if (tries_hopper(gpu) && launch_on_hopper(*args, gpu)) return;
  launch_portable(*args, gpu);
}
