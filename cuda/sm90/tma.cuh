// The Tensor Memory Accelerator, which copies a box of a tensor into shared memory. tensor_map.h describes the tensor.
#pragma once

#include <cuda.h>

#include "sm90/warp.cuh"

// Orders ordinary writes to shared memory, cp.async's too, before accesses by TMA or wgmma, which use the async proxy.
DEVICE void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// One thread starts the load, from a map of three dimensions. Elements outside the tensor arrive as zeros, and the
// whole box's bytes count on `barrier`. With MULTICAST, that happens at the same addresses in both blocks of the
// cluster.
template <bool MULTICAST>
DEVICE void tma_load(uint32_t to, const CUtensorMap *map, int inner, int outer, int matrix, uint32_t barrier) {
#define TMA_LOAD(suffix, mask)                                                                      \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" suffix \
               " [%0], [%1, {%2, %3, %4}], [%5]" mask ";" ::"r"(to),                                \
               "l"(map), "r"(inner), "r"(outer), "r"(matrix), "r"(barrier), "h"((uint16_t)3)        \
               : "memory")
  if constexpr (MULTICAST) {
    TMA_LOAD(".multicast::cluster", ", %6");
  } else {
    TMA_LOAD("", "");
  }
#undef TMA_LOAD
}

// The same from a map of four dimensions, innermost first.
DEVICE void tma_load_4d(uint32_t to, const CUtensorMap *map, int x, int y, int z, int w, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
      :
      : "r"(to), "l"(map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(barrier)
      : "memory");
}
