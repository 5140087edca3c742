// FP8 GEMMs and weight gradients. They share the Hopper kernel's producer and epilogues, and have their own consumer.
#include "gemm/hopper.h"
#include "gemm/hopper/kernel.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "gemm/hopper/consumer_fp8.cuh"
#endif

template <fo_fp8_format LEFT, int TILE, class Epilogue>
static __global__ void __launch_bounds__(GEMM_THREADS, 1)
    hopper_fp8_gemm(const __grid_constant__ gemm_problem problem, const __grid_constant__ Epilogue epilogue,
                    const __grid_constant__ fp8_scales inverse) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  gemm_shared<TILE> &shared = start_block<TILE>(problem, 1);
  int warp = uniform(threadIdx.x / WARP);
  // An FP8 consumer holds 64 more accumulators than a 16-bit one, in registers that the first warpgroup gives up.
  if (warp < SUPPORT_WARPS) {
    shrink_registers<72>();
    if (warp == 0) {
      run_producer<TILE, is_over_rows<Epilogue>, true, 0>(problem, shared, 0);
    } else {
      run_epilogue_warp<FO_BF16, TILE>(problem, epilogue, shared, SUPPORT_WARPS - 1);  // a plain store serves fp16 too
    }
  } else {
    grow_registers<216>();
    run_fp8_consumer<LEFT, TILE>(problem, epilogue, inverse, shared);
  }
#endif
}

template <class Epilogue>
static bool launch_fp8(gemm_problem &problem, const Epilogue &epilogue, int format, const fo_tensor &left_scales,
                       const fo_tensor &right_scales, gemm_settings settings, const fo_gpu *gpu) {
  problem.in_fp8 = true;
  fp8_scales inverse = {{(const float *)left_scales.data, (const float *)right_scales.data},
                        {left_scales.strides[0], right_scales.strides[0]}};
  bool e4m3 = format == FO_E4M3;
  return launch_tiles(
      e4m3 ? hopper_fp8_gemm<FO_E4M3, WIDE_TILE, Epilogue> : hopper_fp8_gemm<FO_E5M2, WIDE_TILE, Epilogue>,
      e4m3 ? hopper_fp8_gemm<FO_E4M3, NARROW_TILE, Epilogue> : hopper_fp8_gemm<FO_E5M2, NARROW_TILE, Epilogue>,
      is_over_rows<Epilogue>, problem, settings, gpu, epilogue, inverse);
}

bool launch_on_hopper(const fp8_gemm_args &args, const fo_gpu *gpu) {
  gemm_problem problem = {
      .zero_rest = args.zero_rest, .out_dtype = args.y.dtype, .out_rows = (uint32_t)args.y.shape[0]};
  return !args.weight.listed && set_left(as_pairs(args.x, 1), {}, args.offsets, &problem) &&
         set_weights(as_pairs(args.weight, 2), NULL, &problem) && view_bias(args.bias, &problem) &&
         view_rows(args.y, &problem.out) &&
         launch_fp8(problem, rows_epilogue{}, args.x_format, args.x_inverse_scales, args.weight_inverse_scales,
                    {COPY_GEMM_SETTINGS(&args)}, gpu);
}

bool launch_on_hopper(const fp8_weight_gradient_args &args, const fo_gpu *gpu) {
  gemm_problem problem = {};
  weight_gradient_epilogue epilogue = {.accumulate = args.accumulate};
  if (args.rows == 0 || !view_dweight(args.dweight, &problem, &epilogue) ||
      !set_left(as_pairs(args.dy, 1), {}, args.offsets, &problem) || !set_right_rows(as_pairs(args.x, 1), &problem)) {
    return false;
  }
  problem.rows = (int)args.rows, problem.height = (int)args.dy.shape[0], problem.width = (int)args.x.shape[0];
  return launch_fp8(problem, epilogue, args.dy_format, args.dy_inverse_scales, args.x_inverse_scales,
                    {COPY_GEMM_SETTINGS(&args)}, gpu);
}
