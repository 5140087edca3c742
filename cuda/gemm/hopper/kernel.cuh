// The Hopper GEMM: a persistent, warp-specialised kernel with one block on each SM. The first warpgroup has the
// producer and epilogue warps, and the other two are the consumers.
// A fourth warpgroup would leave too few registers a thread for a 256-wide wgmma to compile.
#pragma once

#include "common/launch.cuh"
#include "gemm/hopper/operands.h"
#include "gemm/hopper/plan.h"

#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
#include "gemm/hopper/consumer.cuh"
#include "gemm/hopper/epilogue_exponentials.cuh"
#include "gemm/hopper/epilogue_gate.cuh"
#include "gemm/hopper/producer.cuh"

template <fo_dtype T, int TILE, class Epilogue>
DEVICE void run_epilogue(const gemm_problem &problem, const Epilogue &epilogue, const gemm_tile &tile,
                         const char *result, int warps) {
  if constexpr (Epilogue::kind == GATE_FORWARD) {
    if (is_swiglu(epilogue.gate)) return store_gate_forward<T, TILE, true>(problem, epilogue, tile, result, warps);
    store_gate_forward<T, TILE, false>(problem, epilogue, tile, result, warps);
  } else if constexpr (Epilogue::kind == GATE_BACKWARD) {
    if (is_swiglu(epilogue.gate) && !tile.bad_offsets) {
      return store_gate_backward<T, TILE, true>(problem, epilogue, tile, result);
    }
    store_gate_backward<T, TILE, false>(problem, epilogue, tile, result);
  } else if constexpr (Epilogue::kind == EXPONENTIALS) {
    store_exponentials<T, TILE>(problem, epilogue.rows, tile, result, warps);
  } else if constexpr (Epilogue::kind != STORE_SPLITS) {
    store_tile<T, TILE>(problem, epilogue, tile, result, warps);
  }
}

// These warps have nothing to do for an fp32 result, which the consumers store themselves.
template <fo_dtype T, int TILE, class Epilogue>
DEVICE void run_epilogue_warp(const gemm_problem &problem, const Epilogue &epilogue, gemm_shared<TILE> &shared,
                              int warps) {
  if (problem.out_dtype == FO_F32) return;
  for (uint32_t count = 0;; count++) {
    mbarrier_wait(shared_address(&shared.result_full), count % 2);
    gemm_tile tile = shared.tiles[count % shared.tiles_ahead];
    tile.rows = uniform(tile.rows), tile.bad_offsets = uniform(tile.bad_offsets);
    if (tile.rows < 0) return;
    if (tile.rows > 0) run_epilogue<T, TILE>(problem, epilogue, tile, shared.result, warps);
    mbarrier_arrive_as_warp(shared_address(&shared.result_empty));
  }
}

template <int TILE>
DEVICE gemm_shared<TILE> &start_block(const gemm_problem &problem, int producers) {
  extern __shared__ __align__(1024) char memory[];  // the swizzle repeats every 1024 bytes
  gemm_shared<TILE> &shared = *(gemm_shared<TILE> *)memory;
  if (threadIdx.x < shared.stages) {
    // TMA's thread arrives once, and when gathering so does every producer thread, after its cp.asyncs.
    mbarrier_init(shared_address(&shared.stage_full[threadIdx.x]), problem.gather ? 1 + producers * WARP : 1);
    // A multicast writes to both blocks of a cluster, so a stage is empty only once both blocks' consumers release it.
    mbarrier_init(shared_address(&shared.stage_empty[threadIdx.x]), CONSUMER_WARPS * problem.cluster);
  }
  if (threadIdx.x < shared.tiles_ahead) mbarrier_init(shared_address(&shared.claim_full[threadIdx.x]), 1);
  if (threadIdx.x == 0) {
    mbarrier_init(shared_address(&shared.result_full), CONSUMER_WARPS);
    mbarrier_init(shared_address(&shared.result_empty), SUPPORT_WARPS - producers);
  }
  fence_proxy_async();
  if (problem.cluster > 1) {
    sync_cluster();
  } else {
    __syncthreads();
  }
  await_previous_kernel();
  return shared;
}

template <fo_dtype T, int TILE, class Epilogue>
DEVICE void run_block(const gemm_problem &problem, const Epilogue &epilogue) {
  constexpr bool over_rows = is_over_rows<Epilogue>;
  constexpr int gatherers = gathering_warps<Epilogue>;
  int producers = problem.gather ? gatherers : 1;
  gemm_shared<TILE> &shared = start_block<TILE>(problem, producers);
  int warp = uniform(threadIdx.x / WARP);
  bool k_major = over_rows && problem.right_k_major;
  if (warp < producers) {
    k_major ? run_producer<TILE, over_rows, over_rows, gatherers>(problem, shared, warp)
            : run_producer<TILE, over_rows, false, gatherers>(problem, shared, warp);
  } else if (warp < SUPPORT_WARPS) {
    run_epilogue_warp<T, TILE>(problem, epilogue, shared, SUPPORT_WARPS - producers);
  } else {
    k_major ? run_consumer<T, TILE, over_rows>(problem, epilogue, shared)
            : run_consumer<T, TILE, false>(problem, epilogue, shared);
  }
}
#endif

template <fo_dtype T, int TILE, class Epilogue>
static __global__ void __launch_bounds__(GEMM_THREADS, 1)
    hopper_gemm(const __grid_constant__ gemm_problem problem, const __grid_constant__ Epilogue epilogue) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  run_block<T, TILE>(problem, epilogue);
#endif
}

// `parameters` are the kernels' after `problem`.
template <class Kernel, class... Parameters>
static bool launch_tiles(Kernel for_wide, Kernel for_narrow, bool over_rows, gemm_problem &problem,
                         gemm_settings settings, const fo_gpu *gpu, const Parameters &...parameters) {
  gemm_grid grid = plan_tiles(settings, over_rows, gpu, &problem);
  if (grid.blocks == 0) return false;
  bool wide = grid.tile_columns == WIDE_TILE;
  size_t bytes = wide ? sizeof(gemm_shared<WIDE_TILE>) : sizeof(gemm_shared<NARROW_TILE>);
  launch_early(wide ? for_wide : for_narrow, {grid.blocks, GEMM_THREADS, bytes, (unsigned)problem.cluster}, gpu,
               problem, parameters...);
  return true;
}

template <class Epilogue>
static bool launch_gemm(gemm_problem &problem, const Epilogue &epilogue, fo_dtype dtype, gemm_settings settings,
                        const fo_gpu *gpu) {
  bool bf16 = dtype == FO_BF16;
  return launch_tiles(bf16 ? hopper_gemm<FO_BF16, WIDE_TILE, Epilogue> : hopper_gemm<FO_F16, WIDE_TILE, Epilogue>,
                      bf16 ? hopper_gemm<FO_BF16, NARROW_TILE, Epilogue> : hopper_gemm<FO_F16, NARROW_TILE, Epilogue>,
                      is_over_rows<Epilogue>, problem, settings, gpu, epilogue);
}

// `launch_gemm` for the two epilogues that several files use, so that their kernels are compiled only in linear.cu.
bool launch_rows(gemm_problem &problem, const rows_epilogue &epilogue, fo_dtype dtype, gemm_settings settings,
                 const fo_gpu *gpu);
bool launch_weight_gradient(gemm_problem &problem, const weight_gradient_epilogue &epilogue, fo_dtype dtype,
                            gemm_settings settings, const fo_gpu *gpu);
