// Warpgroup matrix instructions: acc[64 x N] += a b^T, asynchronously, with b in shared memory.
//
// Lane l of the warpgroup's warp w holds rows 16 w + l / 4 and the one 8 below. acc[4 j] to acc[4 j + 3] are columns
// 8 j + 2 (l % 4) and the next, in the first row and then the second.
//
// A batch is `wgmma_begin`, some instructions, then `wgmma_commit_and_wait`. If anything else touches the accumulators
// in between, ptxas serialises the instructions, and says so under -Xptxas -v.
#pragma once

#include "dtype.h"
#include "sm90/warp.cuh"

// An operand in boxes whose rows have 128 bytes, with the 128-byte swizzle: eight rows are 1024 bytes apart. Adding n
// to a descriptor moves its start by 16 n bytes.
DEVICE uint64_t wgmma_descriptor(uint32_t address, uint32_t box_bytes = 8192) {
  return (UINT64_C(1) << 62) | (UINT64_C(1024 / 16) << 32) | ((box_bytes / 16) << 16) | (address & 0x3ffff) / 16;
}

// An operand in 8 x 8 blocks of 128 bytes, without a swizzle. The next block in K starts `deeper` bytes on, and the
// next in M or N `further`.
DEVICE uint64_t wgmma_descriptor_of_blocks(uint32_t address, uint32_t deeper, uint32_t further) {
  return (uint64_t)(further / 16) << 32 | ((deeper / 16) << 16) | (address & 0x3ffff) / 16;
}

// These emit nothing, but keep the compiler from moving any use of the registers across this point.
template <int N>
DEVICE void fence_accumulators(float *acc) {
#pragma unroll
  for (int i = 0; i < N / 2; i++) asm volatile("" : "+f"(acc[i])::"memory");
}

template <int K>
DEVICE void fence_operand(uint32_t *a) {
#pragma unroll
  for (int i = 0; i < K / 4; i++) asm volatile("" : "+r"(a[i])::"memory");
}

template <int N>
DEVICE void wgmma_begin(float *acc) {
  fence_accumulators<N>(acc);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all batches but the PENDING latest. Fence their registers afterwards.
template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

template <int N>
DEVICE void wgmma_commit_and_wait(float *acc) {
  wgmma_commit();
  wgmma_wait<0>();
  fence_accumulators<N>(acc);
}

// An instruction's text must name each of its N / 2 accumulators, and then its other operands by the numbers that
// follow.
#define NAMES_10(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define NAMES_30 NAMES_10() NAMES_10(1) NAMES_10(2)
#define NAMES_60 NAMES_30 NAMES_10(3) NAMES_10(4) NAMES_10(5)
#define NAMES_90 NAMES_60 NAMES_10(6) NAMES_10(7) NAMES_10(8)
#define NAMES_120 NAMES_90 NAMES_10(9) NAMES_10(10) NAMES_10(11)
#define ACC_4(i) "+f"(acc[i]), "+f"(acc[(i) + 1]), "+f"(acc[(i) + 2]), "+f"(acc[(i) + 3])
#define ACC_8(i) ACC_4(i), ACC_4((i) + 4)
#define ACC_16(i) ACC_8(i), ACC_8((i) + 8)
#define ACC_32(i) ACC_16(i), ACC_16((i) + 16)
#define ACC_64(i) ACC_32(i), ACC_32((i) + 32)
#define WGMMA_OF_WIDTH(FORM, type)                                                                                     \
  FORM(type, 16, "%0,%1,%2,%3,%4,%5,%6,%7", 8, 9, 10, 11, 12, 13, 14, ACC_8(0))                                        \
  FORM(type, 32, NAMES_10() "%10,%11,%12,%13,%14,%15", 16, 17, 18, 19, 20, 21, 22, ACC_16(0))                          \
  FORM(type, 48, NAMES_10() NAMES_10(1) "%20,%21,%22,%23", 24, 25, 26, 27, 28, 29, 30, ACC_16(0), ACC_8(16))           \
  FORM(type, 64, NAMES_30 "%30,%31", 32, 33, 34, 35, 36, 37, 38, ACC_32(0))                                            \
  FORM(type, 80, NAMES_30 "%30,%31,%32,%33,%34,%35,%36,%37,%38,%39", 40, 41, 42, 43, 44, 45, 46, ACC_32(0), ACC_8(32)) \
  FORM(type, 96, NAMES_30 NAMES_10(3) "%40,%41,%42,%43,%44,%45,%46,%47", 48, 49, 50, 51, 52, 53, 54, ACC_32(0),        \
       ACC_16(32))                                                                                                     \
  FORM(type, 128, NAMES_60 "%60,%61,%62,%63", 64, 65, 66, 67, 68, 69, 70, ACC_64(0))                                   \
  FORM(type, 192, NAMES_90 "%90,%91,%92,%93,%94,%95", 96, 97, 98, 99, 100, 101, 102, ACC_64(0), ACC_32(64))            \
  FORM(type, 256, NAMES_120 "%120,%121,%122,%123,%124,%125,%126,%127", 128, 129, 130, 131, 132, 133, 134, ACC_64(0),   \
       ACC_64(64))
#define WGMMA_16BIT(FORM)                                                                                            \
  static_assert(T == FO_BF16 || T == FO_F16);                                                                        \
  static_assert(N == 16 || N == 32 || N == 48 || N == 64 || N == 80 || N == 96 || N == 128 || N == 192 || N == 256); \
  if constexpr (T == FO_BF16) {                                                                                      \
    WGMMA_OF_WIDTH(FORM, "bf16")                                                                                     \
  } else {                                                                                                           \
    WGMMA_OF_WIDTH(FORM, "f16")                                                                                      \
  }
#define WGMMA_HEAD(type, n, names) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" names "}, "
#define WGMMA_FROM_SHARED(type, n, names, i0, i1, i2, i3, i4, i5, i6, ...)                            \
  if constexpr (N == (n))                                                                             \
    asm volatile(WGMMA_HEAD(type, n, names) "%" #i0 ", %" #i1 ", %" #i2 ", 1, 1, %" #i3 ", %" #i4 ";" \
                 : __VA_ARGS__                                                                        \
                 : "l"(a), "l"(b), "n"(ACCUMULATE ? 1 : 0), "n"(A_K_MAJOR ? 0 : 1), "n"(B_K_MAJOR ? 0 : 1));
#define WGMMA_FROM_REGISTERS(type, n, names, i0, i1, i2, i3, i4, i5, i6, ...)                                      \
  if constexpr (N == (n))                                                                                          \
    asm volatile(                                                                                                  \
        WGMMA_HEAD(type, n, names) "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", %" #i5 ", 1, 1, %" #i6 ";" \
        : __VA_ARGS__                                                                                              \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(ACCUMULATE ? 1 : 0), "n"(B_K_MAJOR ? 0 : 1));
#define WGMMA_FP8(type)                                                                                  \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n128k32.f32." type \
               ".e4m3 {" NAMES_60 "%60,%61,%62,%63}, %64, %65, p, 1, 1;}"                                \
               : ACC_64(0)                                                                               \
               : "l"(a), "l"(b), "r"((uint32_t)accumulate))

// 16 of K. Without ACCUMULATE it overwrites.
template <fo_dtype T, int N, bool A_K_MAJOR, bool B_K_MAJOR, bool ACCUMULATE = true>
DEVICE void wgmma_16bit(float *acc, uint64_t a, uint64_t b) {
  WGMMA_16BIT(WGMMA_FROM_SHARED)
}

// The same, where a[i] packs what acc[2 i] and acc[2 i + 1] would hold of a 64 x 16 matrix.
template <fo_dtype T, int N, bool B_K_MAJOR, bool ACCUMULATE = true>
DEVICE void wgmma_from_registers(float *acc, const uint32_t *a, uint64_t b) {
  WGMMA_16BIT(WGMMA_FROM_REGISTERS)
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
