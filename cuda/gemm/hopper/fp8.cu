// FP8 products and weight gradients on the Hopper kernel's loader and finishers.
#include "gemm/hopper.h"
#include "gemm/hopper/kernel.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "gemm/hopper/multiply_fp8.cuh"
#endif

template <fo_fp8_format LEFT, int TILE, epilogue EPILOGUE>
static __global__ __launch_bounds__(GEMM_THREADS,
                                    1) void hopper_fp8_gemm(const __grid_constant__ gemm_problem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr bool over_rows = EPILOGUE == STORE_ROWS;
  gemm_shared<TILE> &shared = start_block<TILE>(problem, 1);
  int warp = uniform(threadIdx.x / WARP);
  // The multipliers hold half as many sums again as in 16 bits, in registers that the serving warps give up.
  if (warp < SERVING_WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
    if (warp == 0) {
      load_tiles<TILE, over_rows, true, 0>(problem, shared, 0);
    } else {
      finish_tiles<FO_BF16, TILE, EPILOGUE>(problem, shared, SERVING_WARPS - 1);  // it only moves the bits
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
    multiply_fp8_tiles<LEFT, TILE, over_rows>(problem, shared);
  }
#endif
}

template <epilogue EPILOGUE>
static bool launch_fp8(gemm_problem &problem, int format, const fo_tensor &left_scales, const fo_tensor &right_scales,
                       gemm_settings settings, const fo_gpu *gpu) {
  problem.in_fp8 = true;
  problem.inverse_scales[0] = {(const float *)left_scales.data, left_scales.strides[0]};
  problem.inverse_scales[1] = {(const float *)right_scales.data, right_scales.strides[0]};
  bool e4m3 = format == FO_E4M3;
  return launch_tiles(e4m3 ? hopper_fp8_gemm<FO_E4M3, 256, EPILOGUE> : hopper_fp8_gemm<FO_E5M2, 256, EPILOGUE>,
                      e4m3 ? hopper_fp8_gemm<FO_E4M3, 128, EPILOGUE> : hopper_fp8_gemm<FO_E5M2, 128, EPILOGUE>,
                      EPILOGUE == STORE_ROWS, problem, settings, gpu);
}

bool launch_on_hopper(const fp8_gemm_args &args, const fo_gpu *gpu) {
  gemm_problem problem = {
      .zero_rest = args.zero_rest, .out_dtype = args.y.dtype, .out_rows = (uint32_t)args.y.shape[0]};
  return !args.weight.listed && set_left(as_pairs(args.x, 1), {}, args.offsets, &problem) &&
         set_weights(as_pairs(args.weight, 2), NULL, &problem) && view_bias(args.bias, &problem) &&
         view_rows(args.y, &problem.out) &&
         launch_fp8<STORE_ROWS>(problem, args.x_format, args.x_inverse_scales, args.weight_inverse_scales,
                                {COPY_GEMM_SETTINGS(&args)}, gpu);
}

bool launch_on_hopper(const fp8_weight_gradient_args &args, const fo_gpu *gpu) {
  gemm_problem problem = {.accumulate = args.accumulate};
  if (args.rows == 0 || !view_dweight(args.dweight, &problem, &problem.out_transposed) ||
      !set_left(as_pairs(args.dy, 1), {}, args.offsets, &problem) || !set_right_rows(as_pairs(args.x, 1), &problem)) {
    return false;
  }
  problem.rows = (int)args.rows, problem.height = (int)args.dy.shape[0], problem.width = (int)args.x.shape[0];
  return launch_fp8<STORE_WEIGHT_GRADIENT>(problem, args.dy_format, args.dy_inverse_scales, args.x_inverse_scales,
                                           {COPY_GEMM_SETTINGS(&args)}, gpu);
}
