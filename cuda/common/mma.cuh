// The tensor cores, through the instructions that every GPU from Ampere on has.
#pragma once

#include "common/async_copy.cuh"
#include "dtype.h"

// Four 8 x 8 matrices of 16-bit elements. Lane 8 m + r gives the address of row r of matrix m.
template <bool TRANSPOSED>
static __device__ __forceinline__ void load_matrices(const void *row, uint32_t *words) {
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// Of an 8 x 8 matrix that the warp holds as `load_matrices` gives it.
static __device__ __forceinline__ uint32_t transpose_matrix(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// The tensor cores would truncate, which biases a sum.
static __device__ __forceinline__ uint32_t round_to_tf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// sums[16 x 8] += a b^T, over 32 bytes of depth. fp32 operands are TF32.
template <fo_dtype T>
static __device__ __forceinline__ void multiply_fragments(const uint32_t *a, const uint32_t *b, float *sums) {
#define MMA(SHAPE, TYPE)                                                              \
  asm volatile("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (T == FO_BF16) MMA("m16n8k16", "bf16");
  if constexpr (T == FO_F16) MMA("m16n8k16", "f16");
  if constexpr (T == FO_F32) MMA("m16n8k8", "tf32");
#undef MMA
}
