// Attention on wgmma: a persistent kernel with one block on each SM.
#pragma once

#include "attention/hopper/block.cuh"
#include "common/launch.cuh"
#include "common/work_counter.h"
#include "sm90/tensor_map.h"

#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
#include "attention/hopper/consumer.cuh"
#include "attention/hopper/producer.cuh"

template <fo_dtype T, class Tile>
DEVICE void run_block(const attention_pass &pass, const row_maps &maps, uint32_t *counter) {
  extern __shared__ __align__(1024) char shared_memory[];  // the swizzle repeats every 1024 bytes
  hopper_memory<Tile> &memory = *(hopper_memory<Tile> *)shared_memory;
  if (threadIdx.x < Tile::stages) {
    mbarrier_init(shared_address(&memory.stage_full[threadIdx.x]), WARPGROUP);
    mbarrier_init(shared_address(&memory.stage_empty[threadIdx.x]), Tile::warps * (Tile::by_keys ? WARP : 1));
  }
  if (threadIdx.x == 0) {
    mbarrier_init(shared_address(&memory.item_full), WARP);
    mbarrier_init(shared_address(&memory.item_empty), Tile::warps * WARP);
  }
  fence_proxy_async();
  __syncthreads();
  await_previous_kernel();
  int warpgroup = uniform((int)threadIdx.x / WARPGROUP);
  if (warpgroup == 0) {
    shrink_registers<(Tile::consumers == 3 ? 32 : 504 - 2 * Tile::registers)>();
    run_producer(pass, maps, counter, memory);
  } else {
    grow_registers<Tile::registers>();
    run_consumer<T>(pass, memory, warpgroup - 1);
  }
}
#endif

template <fo_dtype T, class Tile>
static __global__ void __launch_bounds__(WARPGROUP + Tile::warps * WARP, 1)
    hopper_attention([[maybe_unused]] const __grid_constant__ attention_pass pass,
                     [[maybe_unused]] const __grid_constant__ row_maps maps, [[maybe_unused]] uint32_t *counter) {
  static_assert(Tile::rows % WARPGROUP_ROWS == 0 && sizeof(hopper_memory<Tile>) <= 227 << 10);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  run_block<T, Tile>(pass, maps, counter);
#endif
}

template <fo_dtype T, class Tile>
static bool launch_on_hopper(const attention_pass &pass, const fo_gpu *gpu) {
  row_maps maps;
  for (int i = 0; i < 2; i++) {
    if (!map_rows(&maps.other[i], pass.other[i], Tile::step)) return false;
    if (fo_given(&pass.own[i]) && !map_rows(&maps.own[i], pass.own[i], Tile::rows)) return false;
  }
  uint32_t items = items_of(pass, Tile::rows), blocks = (uint32_t)fo_min(items, gpu->multiprocessors);
  launch_early(hopper_attention<T, Tile>, {blocks, WARPGROUP + Tile::warps * WARP, sizeof(hopper_memory<Tile>)}, gpu,
               pass, maps, items > blocks ? work_counter_for(gpu) : NULL);
  return true;
}
