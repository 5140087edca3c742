// Warpgroup matrix instructions: acc[64 x N] += a b^T, asynchronously, with both operands in shared memory.
//
// Lane l of the warpgroup's warp w holds rows 16 w + l / 4 and the one 8 below. acc[4 j] to acc[4 j + 3] are columns
// 8 j + 2 (l % 4) and the next, in the first row and then the second.
//
// A batch is `wgmma_begin`, some instructions, then `wgmma_commit_and_wait`. If anything else touches the accumulators
// in between, ptxas serialises the instructions, and says so under -Xptxas -v.
#pragma once

#include "dtype.h"
#include "sm90/warp.cuh"

// An operand in boxes of 64 rows of 128 bytes, with the 128-byte swizzle: eight rows are 1024 bytes apart, and boxes
// 8192. Adding n to a descriptor moves its start by 16 n bytes.
DEVICE uint64_t wgmma_descriptor(uint32_t address) {
  return (UINT64_C(1) << 62) | (UINT64_C(1024 / 16) << 32) | ((8192 / 16) << 16) | (address & 0x3ffff) / 16;
}

// Emits nothing, but keeps the compiler from moving any use of the accumulators across this point.
template <int N>
DEVICE void fence_accumulators(float *acc) {
#pragma unroll
  for (int i = 0; i < N / 2; i++) asm volatile("" : "+f"(acc[i])::"memory");
}

template <int N>
DEVICE void wgmma_begin(float *acc) {
  fence_accumulators<N>(acc);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

template <int N>
DEVICE void wgmma_commit_and_wait(float *acc) {
  asm volatile("wgmma.commit_group.sync.aligned;\n wgmma.wait_group.sync.aligned 0;" ::: "memory");
  fence_accumulators<N>(acc);
}

// An instruction's text must name each of its N / 2 registers.
#define NAMES_10(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define NAMES_60 NAMES_10() NAMES_10(1) NAMES_10(2) NAMES_10(3) NAMES_10(4) NAMES_10(5)
#define NAMES_120 NAMES_60 NAMES_10(6) NAMES_10(7) NAMES_10(8) NAMES_10(9) NAMES_10(10) NAMES_10(11)
#define ACC_4(i) "+f"(acc[i]), "+f"(acc[(i) + 1]), "+f"(acc[(i) + 2]), "+f"(acc[(i) + 3])
#define ACC_16(i) ACC_4(i), ACC_4((i) + 4), ACC_4((i) + 8), ACC_4((i) + 12)
#define ACC_64(i) ACC_16(i), ACC_16((i) + 16), ACC_16((i) + 32), ACC_16((i) + 48)
#define WGMMA_INPUTS "l"(a), "l"(b), "n"(A_K_MAJOR ? 0 : 1), "n"(B_K_MAJOR ? 0 : 1)
#define WGMMA_128(type)                                                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" NAMES_60 \
               "%60,%61,%62,%63}, %64, %65, 1, 1, 1, %66, %67;"                           \
               : ACC_64(0)                                                                \
               : WGMMA_INPUTS)
#define WGMMA_256(type)                                                                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {" NAMES_120  \
               "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, 1, 1, 1, %130, %131;" \
               : ACC_64(0), ACC_64(64)                                                      \
               : WGMMA_INPUTS)
#define WGMMA_FP8(type)                                                                                  \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n128k32.f32." type \
               ".e4m3 {" NAMES_60 "%60,%61,%62,%63}, %64, %65, p, 1, 1;}"                                \
               : ACC_64(0)                                                                               \
               : "l"(a), "l"(b), "r"((uint32_t)accumulate))

// Adds 16 of K.
template <fo_dtype T, int N, bool A_K_MAJOR, bool B_K_MAJOR>
DEVICE void wgmma_16bit(float *acc, uint64_t a, uint64_t b) {
  static_assert((N == 128 || N == 256) && (T == FO_BF16 || T == FO_F16));
  if constexpr (N == 256 && T == FO_BF16) WGMMA_256("bf16");
  if constexpr (N == 256 && T == FO_F16) WGMMA_256("f16");
  if constexpr (N == 128 && T == FO_BF16) WGMMA_128("bf16");
  if constexpr (N == 128 && T == FO_F16) WGMMA_128("f16");
}

// 32 of K, for an N of 128. Both operands are K-major, and b is E4M3. Without `accumulate` it overwrites.
template <bool A_IS_E4M3>
DEVICE void wgmma_fp8(float *acc, uint64_t a, uint64_t b, bool accumulate) {
  if constexpr (A_IS_E4M3) {
    WGMMA_FP8("e4m3");
  } else {
    WGMMA_FP8("e5m2");
  }
}
