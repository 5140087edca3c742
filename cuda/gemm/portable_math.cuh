// Multiplies one stage of the portable GEMM. Each of four warps has a 64 x 64 quarter of the tile.
#pragma once

#include "common/packet.cuh"
#include "gemm/portable_load.cuh"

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
#pragma unroll
    for (int i = 0; i < QUARTER / 16; i++) {
#pragma unroll
      for (int j = 0; j < QUARTER / 8; j++) multiply_fragments<T>(a[i], b[j / 2] + j % 2 * 2, sums.fragment[i][j]);
    }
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
