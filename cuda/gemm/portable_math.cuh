// Multiplies one stage of the portable GEMM. Each of four warps has a 64 x 64 quarter of the tile.
#pragma once

#include "common/packet.cuh"
#include "gemm/portable_load.cuh"
#include "ops/fp8_gemm.h"

enum { QUARTER = TILE / 2 };

// As mma lays them out: in fragment [i][j], a lane has rows 16 i + lane / 4 and 8 further on, and in each of them
// the two columns from 8 j + 2 (lane % 4) on.
typedef struct {
  float fragment[QUARTER / 16][QUARTER / 8][4];
} quarter_sums;

static __device__ __forceinline__ int quarter_row() {
  return threadIdx.x / WARP / 2 * QUARTER;
}

static __device__ __forceinline__ int quarter_column() {
  return threadIdx.x / WARP % 2 * QUARTER;
}

// Sixteen rows or columns by half a stage's depth, as four words: one fragment of a, or two of b.
template <fo_dtype T, bool DEPTH_MAJOR, bool IS_B>
static __device__ __forceinline__ void load_fragments(const char *stage, int across, int k, uint32_t *words) {
  typedef stage_layout<T, DEPTH_MAJOR> layout;
  int lane = threadIdx.x % WARP;
  auto across_of = [&](int word) { return across + 8 * (IS_B ? word / 2 : word % 2); };
  auto k_of = [&](int word) { return k + layout::depth / 4 * (IS_B ? word % 2 : word / 2); };
  if constexpr (T == FO_F32) {
#pragma unroll
    for (int word = 0; word < 4; word++) {
      int offset = layout::offset(across_of(word) + lane / 4, k_of(word) + lane % 4);
      words[word] = round_to_tf32(*(const float *)(stage + offset));
    }
  } else {
    int offset = layout::offset(across_of(lane / 8), k_of(lane / 8)) + lane % 8 * layout::pitch;
    load_matrices<!DEPTH_MAJOR>(stage + offset, words);
  }
}

template <fo_dtype T>
static __device__ __forceinline__ void multiply_quarter(const uint32_t (*a)[4], const uint32_t (*b)[4],
                                                        quarter_sums &sums) {
#pragma unroll
  for (int i = 0; i < QUARTER / 16; i++) {
#pragma unroll
    for (int j = 0; j < QUARTER / 8; j++) multiply_fragments<T>(a[i], b[j / 2] + j % 2 * 2, sums.fragment[i][j]);
  }
}

template <fo_dtype T, bool A_DEPTH_MAJOR, bool B_DEPTH_MAJOR>
static __device__ __forceinline__ void multiply_on_tensor_cores(const char *a_stage, const char *b_stage,
                                                                quarter_sums &sums) {
  constexpr int DEPTH = stage_layout<T, true>::depth;
#pragma unroll
  for (int k = 0; k < DEPTH; k += DEPTH / 2) {
    uint32_t a[QUARTER / 16][4], b[QUARTER / 16][4];
#pragma unroll
    for (int i = 0; i < QUARTER / 16; i++) {
      load_fragments<T, A_DEPTH_MAJOR, false>(a_stage, quarter_row() + 16 * i, k, a[i]);
      load_fragments<T, B_DEPTH_MAJOR, true>(b_stage, quarter_column() + 16 * i, k, b[i]);
    }
    multiply_quarter<T>(a, b, sums);
  }
}

// Of a word's four codes, the odd or the even ones, as a pair of fp16. Nothing is rounded, but E4M3 comes out at 2^-8
// of its value.
static __device__ __forceinline__ uint32_t widen_codes(int format, uint32_t word, bool odd) {
  uint32_t high = (odd ? word : word << 8) & 0xff00ff00u;
  if (format == FO_E5M2) return high;
  uint32_t magnitudes = (high & 0x7f007f00u) >> 1;
  uint32_t nans = (magnitudes + 0x00800080u) & 0x40004000u;  // only all ones carry into the exponent's top bit
  return (high & 0x80008000u) | magnitudes | nans;
}

// Both operands are depth-major, and b is E4M3. They take the depth in the same order, so it does not matter which.
static __device__ __forceinline__ void multiply_codes(int a_format, const char *a_stage, const char *b_stage,
                                                      quarter_sums &sums) {
#pragma unroll 1
  for (int k = 0; k < DEPTH_BYTES; k += DEPTH_BYTES / 2) {
    uint32_t a_codes[QUARTER / 16][4], b_codes[QUARTER / 16][4];
#pragma unroll
    for (int i = 0; i < QUARTER / 16; i++) {
      load_fragments<FO_BYTE, true, false>(a_stage, quarter_row() + 16 * i, k, a_codes[i]);
      load_fragments<FO_BYTE, true, true>(b_stage, quarter_column() + 16 * i, k, b_codes[i]);
    }
#pragma unroll
    for (int odd = 0; odd < 2; odd++) {
      uint32_t a[QUARTER / 16][4], b[QUARTER / 16][4];
#pragma unroll
      for (int i = 0; i < QUARTER / 4; i++) {
        a[i / 4][i % 4] = widen_codes(a_format, a_codes[i / 4][i % 4], odd);
        b[i / 4][i % 4] = widen_codes(FO_E4M3, b_codes[i / 4][i % 4], odd);
      }
      multiply_quarter<FO_F16>(a, b, sums);
    }
  }
}

// The factors are applied in turn, since their product could leave fp32's range.
static __device__ __forceinline__ void descale(int a_format, float2 inverse_scales, quarter_sums &sums) {
  float widening = a_format == FO_E4M3 ? 0x1p16f : 0x1p8f;
#pragma unroll
  for (int i = 0; i < QUARTER * QUARTER / WARP; i++) {
    float &sum = sums.fragment[i / 32][i / 4 % 8][i % 4];
    sum = sum * widening * inverse_scales.x * inverse_scales.y;
  }
}

template <bool A_DEPTH_MAJOR, bool B_DEPTH_MAJOR>
static __device__ __forceinline__ void multiply_in_fp32(const char *a_stage, const char *b_stage, quarter_sums &sums) {
  typedef stage_layout<FO_F32, A_DEPTH_MAJOR> a_layout;
  typedef stage_layout<FO_F32, B_DEPTH_MAJOR> b_layout;
  int lane = threadIdx.x % WARP;
  a_stage += a_layout::offset(quarter_row() + lane / 4, 0);
  b_stage += b_layout::offset(quarter_column() + lane % 4 * 2, 0);
#pragma unroll 2
  for (int k = 0; k < a_layout::depth; k++) {
    float a[QUARTER / 8], b[QUARTER / 4];
#pragma unroll
    for (int i = 0; i < QUARTER / 8; i++) a[i] = *(const float *)(a_stage + a_layout::offset(8 * i, k));
#pragma unroll
    for (int j = 0; j < QUARTER / 4; j++) b[j] = *(const float *)(b_stage + b_layout::offset(j / 2 * 8 + j % 2, k));
#pragma unroll
    for (int i = 0; i < QUARTER / 8; i++) {
#pragma unroll
      for (int j = 0; j < QUARTER / 4; j++) {
        float &sum = sums.fragment[i / 2][j / 2][i % 2 * 2 + j % 2];
        sum = fmaf(a[i], b[j], sum);
      }
    }
  }
}
