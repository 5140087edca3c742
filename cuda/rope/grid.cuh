// How rope's and norm_rope's fast kernels share q and k out between threads.
//
// A slot is a thread's two packets of a head: eight pairs, or sixteen channels that pass through.
// A group is the heads that one thread takes. A block stays within q or within k, which are sides 0 and 1.
// A range of positions is done for every sequence before the next range starts, so that the tables stay in L2.
#pragma once

#include <stdlib.h>

#include "common/divider.cuh"
#include "common/packet.cuh"
#include "ops/rope.h"

enum { SLOT = 2 * PACKET, LONGEST_RUN = 1024 };

typedef struct {
  divider slots, groups[2], run, sequences;
  uint32_t rotated_slots, positions, channels, blocks[2];
  bool heads_adjacent;  // in memory, rather than positions; neighbouring threads follow suit
} rope_grid;

// `x` is q or k, with at least one token. False if there are too many threads to count in 31 bits.
template <int THREADS, int HEADS>
static bool plan_rope_grid(const fo_tensor &x, const fo_tensor &table, int64_t q_heads, int64_t k_heads, int64_t slots,
                           rope_grid *grid) {
  bool heads_adjacent = llabs(x.strides[1]) <= llabs(x.strides[2]);
  int64_t runs = heads_adjacent ? fo_ceil_div(x.shape[2], LONGEST_RUN) : 1, run = fo_ceil_div(x.shape[2], runs);
  int64_t group_threads = x.shape[0] * runs * run * slots;
  int64_t q_groups = fo_ceil_div(q_heads, HEADS), k_groups = fo_ceil_div(k_heads, HEADS);
  if (group_threads * (q_groups + k_groups) > INT32_MAX - THREADS || x.shape[3] > INT32_MAX) return false;
  *grid = {
      .slots = divider_of(slots),
      .groups = {divider_of(fo_max(q_groups, 1)), divider_of(fo_max(k_groups, 1))},
      .run = divider_of(run),
      .sequences = divider_of(x.shape[0]),
      .rotated_slots = (uint32_t)(table.shape[2] / SLOT),
      .positions = (uint32_t)x.shape[2],
      .channels = (uint32_t)x.shape[3],
      .blocks = {(uint32_t)fo_ceil_div(group_threads * q_groups, THREADS),
                 (uint32_t)fo_ceil_div(group_threads * k_groups, THREADS)},
      .heads_adjacent = heads_adjacent,
  };
  return true;
}

// A thread with nothing to do has a position past the last.
typedef struct {
  uint32_t slot, group, sequence, position;
} rope_place;

// `index` counts the threads of one side.
static __device__ __forceinline__ rope_place rope_place_of(const rope_grid &grid, int side, uint32_t index) {
  rope_place place;
  place.slot = take_digit(&index, grid.slots);
  if (grid.heads_adjacent) {
    place.group = take_digit(&index, grid.groups[side]);
    place.position = take_digit(&index, grid.run);
  } else {
    place.position = take_digit(&index, grid.run);
    place.group = take_digit(&index, grid.groups[side]);
  }
  place.sequence = take_digit(&index, grid.sequences);
  place.position += index * grid.run.divisor;
  return place;
}

// Its packets start at `channel` and `channel + gap`.
typedef struct {
  uint32_t channel, gap;
  bool rotated;
} rope_slot;

template <bool INTERLEAVED>
static __device__ __forceinline__ rope_slot rope_slot_of(const rope_grid &grid, uint32_t slot) {
  bool rotated = slot < grid.rotated_slots, split = rotated && !INTERLEAVED;
  return {slot * (split ? (int)PACKET : (int)SLOT), split ? grid.rotated_slots * PACKET : PACKET, rotated};
}
