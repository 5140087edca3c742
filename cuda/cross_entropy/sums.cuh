// Online softmax: a row's maximum (`peak`) and sums in one pass. Each thread keeps sums relative to its own maximum,
// and rescales them when that rises.
// A PLAIN row has no label smoothing, entropy or prediction, and so needs only the sum of exponentials.
#pragma once

#include "common/row_sum.cuh"
#include "cross_entropy/walk.cuh"
#include "ops/cross_entropy_math.h"

// These need no barrier before they are written again: another reduction's barrier always follows their last read.
typedef struct {
  row_sum_buffers sums;
  float peaks[WARP];
  uint32_t predictions[WARP];
} row_buffers;

// For a `choose` that returns one of its two arguments. A row of several warps has its block to itself.
template <class Value, class Choose>
static __device__ __forceinline__ Value choose_over_row(Value value, Value *by_warp, Choose choose) {
  auto over_lanes = [&](unsigned lanes) {
#pragma unroll
    for (unsigned distance = WARP / 2; distance > 0; distance /= 2) {
      if (distance < lanes) value = choose(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
  };
  over_lanes(blockDim.x);
  if (blockDim.x <= WARP) return value;
  unsigned warps = blockDim.x / WARP;
  if (threadIdx.x % WARP == 0) by_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  value = by_warp[threadIdx.x & (warps - 1)];
  over_lanes(warps);
  return value;
}

template <bool PLAIN>
struct running_sums {
  fo_row_sums sums = {FO_NO_PEAK};
  float seen = 0.0f;               // classes so far
  uint32_t predicted = NO_COLUMN;  // the first of them that is at the peak

  __device__ void raise_peak(float peak) {
    float drop = sums.peak - peak, factor = fo_share(drop);
    if (!PLAIN) {
      sums.weighted = factor * (sums.weighted + sums.shares * fo_finite_depth(drop));
      if (seen > 0.0f) sums.depths += seen * drop;
    }
    sums.shares *= factor;
    sums.peak = peak;
  }

  // COUNT classes from `column` on. fmaxf passes over NaN, which reaches the results through the shares.
  template <int COUNT>
  __device__ void add(uint32_t column, const float *z, bool is_label, bool predicts) {
    float top = z[0];
#pragma unroll
    for (int i = 1; i < COUNT; i++) top = fmaxf(top, z[i]);
    if (!PLAIN && predicts && (top > sums.peak || (top == sums.peak && column < predicted))) {
#pragma unroll
      for (int i = COUNT - 1; i >= 0; i--) predicted = z[i] == top ? column + i : predicted;
    }
    raise_peak(fmaxf(sums.peak, top));

    // These are summed apart first, so that a long row's totals are rounded once a packet.
    float shares = -0.0f, weighted = -0.0f, depths = -0.0f;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      float depth = z[i] - sums.peak, share = is_label ? 0.0f : fo_share(depth);
      shares += share, weighted += share * fo_finite_depth(depth), depths += depth;
    }
    sums.shares += shares;
    if (!PLAIN) sums.weighted += weighted, sums.depths += depths, seen += COUNT;
    if (is_label) sums.label_z = z[0];
  }

  // Every thread of the block takes part, and gets its row's totals.
  __device__ void join(bool predicts, row_buffers *buffers, int *turn) {
    float peak = choose_over_row(sums.peak, buffers->peaks, [](float a, float b) { return fmaxf(a, b); });
    if (!PLAIN && predicts) {
      predicted = choose_over_row(sums.peak == peak ? predicted : NO_COLUMN, buffers->predictions,
                                  [](uint32_t a, uint32_t b) { return a < b ? a : b; });
    }
    raise_peak(peak);
    float totals[] = {sums.label_z, sums.shares, sums.weighted, sums.depths};  // one thread has a label_z other than 0
    sum_over_row<PLAIN ? 2 : 4>(totals, &buffers->sums, turn);
    sums = {peak, totals[0], totals[1], totals[2], totals[3]};
  }
};
