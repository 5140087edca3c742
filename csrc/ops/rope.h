// Rotary position embedding of q and k. Each pair of channels (a, b) becomes
//
//   (a cos_a - b sin_a,  b cos_b + a sin_b)
//
// where a channel reads the table column of its own number. Pairs are (i, i + width / 2), or (2i, 2i + 1) when
// interleaved; channels past the tables' width pass through. `transposed` applies the transposed map: the backward
// pass. Each product is rounded to the output's dtype, as in eager PyTorch, unless `compute_in_fp32`.
#pragma once

#include "kernel.h"

// unsqueeze_dim says which of dimensions 1 and 2 holds the heads. The check puts them first: [batch, heads, positions,
// channels].
#define ROPE_ROTATE(ARG)                                            \
  ARG(OPTIONAL_IN, q, "T", "sequences q_dim1 q_dim2 channels")      \
  ARG(OPTIONAL_IN, k, "T", "sequences k_dim1 k_dim2 channels")      \
  ARG(IN, cos, "C", "tables? positions columns")                    \
  ARG(IN, sin, "C", "tables? positions columns")                    \
  ARG(OPTIONAL_OUT, q_out, "Y", "sequences q_dim1 q_dim2 channels") \
  ARG(OPTIONAL_OUT, k_out, "Y", "sequences k_dim1 k_dim2 channels") \
  ARG(INTEGER, unsqueeze_dim, "", "")                               \
  ARG(FLAG, interleaved, "", "")                                    \
  ARG(FLAG, compute_in_fp32, "", "")                                \
  ARG(FLAG, transposed, "", "")
FO_DECLARE(rope_rotate, ROPE_ROTATE)

static inline void rope_put_heads_first(fo_tensor *x, int64_t unsqueeze_dim) {
  if (unsqueeze_dim != 2 && unsqueeze_dim != -2) return;
  int64_t positions = x->shape[1], position_stride = x->strides[1];
  x->shape[1] = x->shape[2];
  x->strides[1] = x->strides[2];
  x->shape[2] = positions;
  x->strides[2] = position_stride;
}

// Pair i is channels i * step and i * step + channel_gap, with table columns i * step and i * step + column_gap.
typedef struct {
  int64_t pairs, step, channel_gap, column_gap;
} rope_pairing;

FO_INLINE rope_pairing rope_pairing_of(const fo_tensor *table, int64_t channels, bool interleaved) {
  int64_t width = table->shape[2], pairs = fo_min(width, channels) / 2;
  rope_pairing neighbours = {pairs, 2, 1, 1};
  // An odd number of channels comes with tables one wider, whose second half does not line up with the channels'.
  rope_pairing halves = {pairs, 1, pairs, width > channels ? 0 : pairs};
  return interleaved ? neighbours : halves;
}

FO_INLINE int64_t rope_head_offset(const fo_tensor *x, int64_t sequence, int64_t head, int64_t position) {
  return sequence * x->strides[0] + head * x->strides[1] + position * x->strides[2];
}

// One table serves every sequence through its zero stride.
FO_INLINE int64_t rope_table_offset(const fo_tensor *table, int64_t sequence, int64_t position) {
  return sequence * table->strides[0] + position * table->strides[1];
}

typedef struct {
  float a, b;
} rope_pair;

// The factor on each channel's partner.
FO_INLINE rope_pair rope_cross_factors(float sin_a, float sin_b, bool transposed) {
  rope_pair factors = {transposed ? sin_b : -sin_a, transposed ? -sin_a : sin_b};
  return factors;
}

FO_INLINE float rope_value(fo_dtype products, float own, float cosine, float partner, float cross_factor) {
  return fo_round(products, own * cosine) + fo_round(products, partner * cross_factor);
}
