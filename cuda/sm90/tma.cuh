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

// The same for adjacent bytes, which need no map. They and both addresses are multiples of 16.
template <bool MULTICAST>
DEVICE void tma_load_bytes(uint32_t to, const void *from, uint32_t bytes, uint32_t barrier) {
#define TMA_LOAD(suffix, mask)                                                                                         \
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes" suffix " [%0], [%1], %2, [%3]" mask \
               ";" ::"r"(to),                                                                                          \
               "l"(from), "r"(bytes), "r"(barrier), "h"((uint16_t)3)                                                   \
               : "memory")
  if constexpr (MULTICAST) {
    TMA_LOAD(".multicast::cluster", ", %4");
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

// Stores from shared memory, which may be written again once the same thread has called `tma_await_stores`.

DEVICE void tma_store_bytes(void *to, uint32_t from, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
               : "memory");
}

// Elements outside the tensor are dropped.
DEVICE void tma_store_4d(const CUtensorMap *map, int x, int y, int z, int w, uint32_t from) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(map), "r"(x),
               "r"(y), "r"(z), "r"(w), "r"(from)
               : "memory");
}

DEVICE void tma_await_stores() {
  asm volatile("cp.async.bulk.commit_group;\n cp.async.bulk.wait_group.read 0;" ::: "memory");
}
