// Loads, stores and prefetches that the compiler does not emit by itself.
#pragma once

#include "common/async_copy.cuh"
#include "sm90/warp.cuh"

// A predicated store of sixteen bytes. STREAMED ones are the first that L2 evicts.
template <bool STREAMED = false>
DEVICE void store_if(bool wanted, void *to, const uint32_t *word) {
#define STORE_IF(hint)                                                         \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global" hint        \
               ".v4.u32 [%1], {%2, %3, %4, %5};}" ::"r"((uint32_t)wanted),     \
               "l"(to), "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3]) \
               : "memory")
  if constexpr (STREAMED) {
    STORE_IF(".cs");
  } else {
    STORE_IF("");
  }
#undef STORE_IF
}

DEVICE void prefetch_sector(const void *address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Stores four 8 x 8 matrices of 16-bit elements; lanes 8 i to 8 i + 7 give the addresses of matrix i's rows.
template <bool TRANSPOSED>
DEVICE void stmatrix(uint32_t row, uint32_t m0, uint32_t m1, uint32_t m2, uint32_t m3) {
#define STMATRIX(suffix)                                                                                         \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(m0), \
               "r"(m1), "r"(m2), "r"(m3)                                                                         \
               : "memory")
  if constexpr (TRANSPOSED) {
    STMATRIX(".trans");
  } else {
    STMATRIX("");
  }
#undef STMATRIX
}
