// The two products with D o Q K^T: forward's Y, and backward's X. A block takes a key head, whose group shares Q K^T.
// Several blocks to a multiprocessor hide the loads.
#pragma once

#include "common/launch.cuh"
#include "gated_delta_rule/rows.cuh"

// q; then k, whose place U and the state take; then a tile for Y.
static inline size_t output_bytes(const delta_pass &pass) {
  return (2 * pass.boxes + 2) * TILE_BYTES;
}

template <fo_dtype T>
static __global__ void __launch_bounds__(TILE_THREADS, 4) write_outputs(const __grid_constant__ chunked_pass pass) {
  char *memory = block_memory();
  await_previous_kernel();
  int key_head = (int)blockIdx.x % pass.key_heads;
  chunk at = chunk_in_slot(pass, (int)blockIdx.x / pass.key_heads);
  if (at.count <= 0) return;
  char *q = memory, *k = q + pass.boxes * TILE_BYTES, *u = k, *state = u + TILE_BYTES;
  load_tiles(q, tiles_of_key_head(pass, at.slot, key_head).q, 2 * pass.boxes);
  await_tiles();
  float products[SUMS] = {};
  multiply_rows<T>(q, k, pass.boxes, products);

  for (int head = key_head * pass.group; head < (key_head + 1) * pass.group; head++) {
    uint32_t weights[WORDS];
    for (int v_box = 0; v_box < pass.v_boxes; v_box++) {
      head_tiles kept = tiles_of_head(pass, at.slot, head, v_box);
      __syncthreads();
      load_tiles(u, kept.u, 1 + pass.boxes);
      if (v_box == 0) decay_products<T>(kept.notes, products, weights);
      float y[SUMS] = {}, from[] = {kept.notes[FROM][row_of_half(0)], kept.notes[FROM][row_of_half(1)]};
      await_tiles();
      multiply_rows<T>(q, state, pass.boxes, y);
      UNROLLED(e, SUMS) y[e] *= from[half_of(e)];
      multiply<T, true>(weights, u, y);
      UNROLLED(e, SUMS) y[e] *= pass.scale;
      write_rows<T>(y, state + pass.boxes * TILE_BYTES, pass.y, pass.packed.y, at, head, v_box);
    }
  }
}

// q and k, whose place the weights and dy take.
static inline size_t seed_bytes(const delta_pass &pass) {
  return fo_max(2 * pass.boxes, 1 + pass.v_boxes) * TILE_BYTES;
}

template <fo_dtype T>
static __global__ void __launch_bounds__(TILE_THREADS, 4) write_seeds(const __grid_constant__ chunked_pass pass) {
  char *memory = block_memory();
  await_previous_kernel();
  int key_head = (int)blockIdx.x % pass.key_heads;
  chunk at = chunk_in_slot(pass, (int)blockIdx.x / pass.key_heads);
  if (at.count <= 0) return;
  load_tiles(memory, tiles_of_key_head(pass, at.slot, key_head).q, 2 * pass.boxes);
  await_tiles();
  float products[SUMS] = {};
  multiply_rows<T>(memory, memory + pass.boxes * TILE_BYTES, pass.boxes, products);

  char *weights = memory, *dy = memory + TILE_BYTES;
  for (int head = key_head * pass.group; head < (key_head + 1) * pass.group; head++) {
    __syncthreads();
    for (int v_box = 0; v_box < pass.v_boxes; v_box++) {
      load_rows(dy + v_box * TILE_BYTES, pass.y, pass.packed.y, at, head, v_box);
    }
    uint32_t operand[WORDS];
    decay_products<T>(tiles_of_head(pass, at.slot, head).notes, products, operand);
    store_operand(weights, operand);
    await_tiles();
    for (int v_box = 0; v_box < pass.v_boxes; v_box++) {
      float x[SUMS] = {};
      multiply_tiles<T, true, false>(dy + v_box * TILE_BYTES, weights, x);
      store_sums<T>(tiles_of_head(pass, at.slot, head, v_box).z, x);
    }
  }
}
