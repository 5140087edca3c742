// The Hopper GEMM: one persistent block an SM, with eight warps that multiply, and four that load or finish.
// A fourth warpgroup would leave too few registers a thread for a 256-wide wgmma to compile.
#pragma once

#include "common/launch.cuh"
#include "gemm/hopper/operands.h"
#include "gemm/hopper/plan.h"

#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
#include "gemm/hopper/finish_exponentials.cuh"
#include "gemm/hopper/finish_gate.cuh"
#include "gemm/hopper/load.cuh"
#include "gemm/hopper/multiply.cuh"

template <fo_dtype T, int TILE, epilogue EPILOGUE>
DEVICE void finish_tile(const gemm_problem &problem, const gemm_tile &tile, const char *result, int warps) {
  if constexpr (EPILOGUE == GATE_FORWARD) {
    if (is_swiglu(problem.gate)) return finish_gate_forward<T, TILE, true>(problem, tile, result, warps);
    finish_gate_forward<T, TILE, false>(problem, tile, result, warps);
  } else if constexpr (EPILOGUE == GATE_BACKWARD) {
    if (is_swiglu(problem.gate) && !tile.unsound) return finish_gate_backward<T, TILE, true>(problem, tile, result);
    finish_gate_backward<T, TILE, false>(problem, tile, result);
  } else if constexpr (EPILOGUE == EXPONENTIALS) {
    finish_exponentials<T, TILE>(problem, tile, result, warps);
  } else if constexpr (EPILOGUE != STORE_SPLITS) {
    store_tile<T, TILE, EPILOGUE == STORE_ROWS>(problem, tile, result, warps);
  }
}

template <fo_dtype T, int TILE, epilogue EPILOGUE>
DEVICE void finish_tiles(const gemm_problem &problem, gemm_shared<TILE> &shared, int warps) {
  if (problem.out_dtype == FO_F32) return;
  for (uint32_t count = 0;; count++) {
    barrier_wait(shared_address(&shared.result_full), count % 2);
    gemm_tile tile = shared.tiles[count % shared.tiles_ahead];
    tile.rows = uniform(tile.rows), tile.unsound = uniform(tile.unsound);
    if (tile.rows < 0) return;
    if (tile.rows > 0) finish_tile<T, TILE, EPILOGUE>(problem, tile, shared.result, warps);
    barrier_arrive_as_warp(shared_address(&shared.result_free));
  }
}

template <int TILE>
DEVICE gemm_shared<TILE> &start_block(const gemm_problem &problem, int loaders) {
  extern __shared__ __align__(1024) char memory[];  // the swizzle repeats every 1024 bytes
  gemm_shared<TILE> &shared = *(gemm_shared<TILE> *)memory;
  if (threadIdx.x < shared.stages) {
    barrier_init(shared_address(&shared.stage_full[threadIdx.x]), problem.gather ? 1 + loaders * WARP : 1);
    // Either block may load into both, so a stage is free only when it is free in both.
    barrier_init(shared_address(&shared.stage_free[threadIdx.x]), MULTIPLYING_WARPS * problem.cluster);
  }
  if (threadIdx.x < shared.tiles_ahead) barrier_init(shared_address(&shared.mail_full[threadIdx.x]), 1);
  if (threadIdx.x == 0) {
    barrier_init(shared_address(&shared.result_full), MULTIPLYING_WARPS);
    barrier_init(shared_address(&shared.result_free), SERVING_WARPS - loaders);
  }
  fence_for_tensor_cores();
  if (problem.cluster > 1) {
    sync_cluster();
  } else {
    __syncthreads();
  }
  await_previous_kernel();
  return shared;
}

template <fo_dtype T, int TILE, epilogue EPILOGUE>
DEVICE void run_block(const gemm_problem &problem) {
  constexpr bool over_rows = EPILOGUE != STORE_WEIGHT_GRADIENT;
  constexpr int gatherers = gathering_warps(EPILOGUE);
  int loaders = problem.gather ? gatherers : 1;
  gemm_shared<TILE> &shared = start_block<TILE>(problem, loaders);
  int warp = uniform(threadIdx.x / WARP);
  bool k_major = over_rows && problem.right_k_major;
  if (warp < loaders) {
    k_major ? load_tiles<TILE, over_rows, over_rows, gatherers>(problem, shared, warp)
            : load_tiles<TILE, over_rows, false, gatherers>(problem, shared, warp);
  } else if (warp < SERVING_WARPS) {
    finish_tiles<T, TILE, EPILOGUE>(problem, shared, SERVING_WARPS - loaders);
  } else {
    k_major ? multiply_tiles<T, TILE, over_rows, over_rows, EPILOGUE == STORE_SPLITS>(problem, shared)
            : multiply_tiles<T, TILE, over_rows, false, EPILOGUE == STORE_SPLITS>(problem, shared);
  }
}
#endif

template <fo_dtype T, int TILE, epilogue EPILOGUE>
static __global__ __launch_bounds__(GEMM_THREADS, 1) void hopper_gemm(const __grid_constant__ gemm_problem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  run_block<T, TILE, EPILOGUE>(problem);
#endif
}

typedef void (*gemm_kernel)(gemm_problem);

static inline bool launch_tiles(gemm_kernel for_256, gemm_kernel for_128, bool over_rows, gemm_problem &problem,
                                gemm_settings settings, const fo_gpu *gpu) {
  gemm_grid grid = plan_tiles(settings, over_rows, gpu, &problem);
  if (grid.blocks == 0) return false;
  bool wide = grid.tile_columns == 256;
  size_t bytes = wide ? sizeof(gemm_shared<256>) : sizeof(gemm_shared<128>);
  launch_early(wide ? for_256 : for_128, {grid.blocks, GEMM_THREADS, bytes, (unsigned)problem.cluster}, gpu, problem);
  return true;
}

// These are `launch_gemm` for the plain epilogues, whose kernels are compiled only in linear.cu.
bool launch_product(gemm_problem &problem, fo_dtype dtype, gemm_settings settings, const fo_gpu *gpu);
bool launch_weight_gradient(gemm_problem &problem, fo_dtype dtype, gemm_settings settings, const fo_gpu *gpu);

template <epilogue EPILOGUE>
static bool launch_gemm(gemm_problem &problem, fo_dtype dtype, gemm_settings settings, const fo_gpu *gpu) {
  bool bf16 = dtype == FO_BF16;
  return launch_tiles(bf16 ? hopper_gemm<FO_BF16, 256, EPILOGUE> : hopper_gemm<FO_F16, 256, EPILOGUE>,
                      bf16 ? hopper_gemm<FO_BF16, 128, EPILOGUE> : hopper_gemm<FO_F16, 128, EPILOGUE>,
                      EPILOGUE != STORE_WEIGHT_GRADIENT, problem, settings, gpu);
}
