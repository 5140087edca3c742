// dQ and dK, and the part of dg and dbeta that passes through the state. A block takes one box of a key head, and loads
// each box of v of each head while it works on the one before.
#pragma once

#include "common/launch.cuh"
#include "gated_delta_rule/rows.cuh"

enum { KEYS_DY, KEYS_U, KEYS_Z, KEYS_STATE, KEYS_DSTATE, KEYS_TILES };
constexpr int KEYS_BYTES = (2 + 2 * KEYS_TILES) * TILE_BYTES;

// A split chunk's second term has the low parts of U and Z, and zeros for dY.
DEVICE void load_keys_step(const chunked_pass &pass, const chunk &at, const v_step &step, int box, tile_bytes *stage) {
  head_tiles kept = tiles_of_head(pass, at.slot, step.head, step.v_box);
  load_tiles(stage[KEYS_U], step.term ? kept.low_u : kept.u);
  load_tiles(stage[KEYS_Z], step.term ? kept.low_z : kept.z);
  load_tiles(stage[KEYS_STATE], kept.state + box * TILE_BYTES);
  load_tiles(stage[KEYS_DSTATE], kept.dstate + box * TILE_BYTES);
  load_rows(stage[KEYS_DY], pass.y, pass.packed.y, zeroed_if(step.term, at), step.head, step.v_box);
}

// gradient += factors sums. Gives the lane's part of each half's dot product of `sums` with `tile`.
template <fo_dtype T>
DEVICE void add_term(const float *sums, const float *factors, const char *tile, float *gradient, float *dots) {
  uint32_t operand[WORDS];
  load_operand<IN_BLOCKS>(tile, operand);
  dots[0] = dots[1] = 0;
  UNROLLED(e, SUMS) {
    gradient[e] += factors[half_of(e)] * sums[e];
    dots[half_of(e)] += element_of<T>(operand, e) * sums[e];
  }
}

template <fo_dtype T, bool WGMMA>
DEVICE void write_chunk_keys(const chunked_pass &pass, const chunk &at, int key_head, int box) {
  char *memory = block_memory();
  key_head_tiles keys = tiles_of_key_head(pass, at.slot, key_head);
  char *q = memory, *k = memory + TILE_BYTES;
  tile_bytes *stages = (tile_bytes *)memory + 2;
  load_tiles(q, keys.q + box * TILE_BYTES);
  load_tiles(k, keys.k + box * TILE_BYTES);
  v_step step = {key_head * pass.group};
  load_keys_step(pass, at, step, box, stages);
  int terms = is_split(tiles_of_head(pass, at.slot, step.head).notes) ? 2 : 1;

  float dq[SUMS] = {}, dk[SUMS] = {};
  int turn = 0;
  for (int head = step.head, end = head + pass.group; head < end; head++) {
    note *notes = tiles_of_head(pass, at.slot, head).notes, *results = notes + BOX_NOTES + box * NOTES_TO_A_BOX;
    float from[2], to[2], erased[2], decay = notes[FROM][TILE - 1];
    UNROLLED(half, 2) {
      int row = row_of_half(half);
      from[half] = notes[FROM][row], to[half] = notes[TO][row], erased[half] = notes[ERASED][row];
    }
    float dy_s[SUMS] = {}, z_s[SUMS] = {}, u_ds[SUMS] = {}, s_ds[2] = {};
    do {
      bool is_low = step.term;
      tile_bytes *stage = stages + turn++ % 2 * KEYS_TILES, *next = stages + turn % 2 * KEYS_TILES;
      step = step_after(pass, step, terms);
      await_tiles();
      if (step.head < end) {
        load_keys_step(pass, at, step, box, next);
      } else {
        load_tiles(next[0], keys.pairs, 2 * terms);
      }
      start_product<T, WGMMA, IN_ROWS>(stage[KEYS_DY], stage[KEYS_STATE], dy_s);
      start_product<T, WGMMA, TRANSPOSED>(stage[KEYS_Z], stage[KEYS_STATE], z_s);
      start_product<T, WGMMA, TRANSPOSED>(stage[KEYS_U], stage[KEYS_DSTATE], u_ds);
      if (!is_low) add_row_dots<T, IN_BLOCKS>(stage[KEYS_STATE], stage[KEYS_DSTATE], s_ds);
      finish_products<WGMMA>(dy_s, z_s, u_ds);
    } while (step.head == head);
    float of_output[2], of_read[2], of_write[2];
    add_term<T>(dy_s, from, q, dq, of_output);
    add_term<T>(z_s, erased, k, dk, of_read);
    add_term<T>(u_ds, to, k, dk, of_write);
    UNROLLED(half, 2) {
      note_row(results[BOX_EARLY], half, from[half] * of_output[half] + erased[half] * of_read[half]);
      note_row(results[BOX_LATE], half, to[half] * of_write[half]);
      note_row(results[BOX_STATE], half, decay * s_ds[half]);
      note_row(results[BOX_DBETA], half, -from[half] * of_read[half]);
    }
  }

  float f_q[SUMS] = {};
  UNROLLED(e, SUMS) dq[e] *= pass.q_scale;
  await_tiles();
#pragma unroll 1
  for (int term = 0; term < terms; term++) {
    const char *f = stages[turn % 2 * KEYS_TILES + 2 * term], *m = f + TILE_BYTES;
    start_product<T, WGMMA, IN_BLOCKS>(f, k, dq);
    start_product<T, WGMMA, TRANSPOSED>(f, q, f_q);
    start_product<T, WGMMA, IN_BLOCKS>(m, k, dk);
    start_product<T, WGMMA, TRANSPOSED>(m, k, dk);
    finish_products<WGMMA>(dq, dk, f_q);
  }
  float unscaled = __fdividef(1, pass.q_scale);  // Both F and Q have it.
  UNROLLED(e, SUMS) dk[e] += f_q[e] * unscaled;
  store_sums<T>(keys.q + box * TILE_BYTES, dq);
  store_sums<T>(keys.k + box * TILE_BYTES, dk);
}

template <fo_dtype T, bool WGMMA>
static __global__ void __launch_bounds__(TILE_THREADS, 2) write_keys(const __grid_constant__ chunked_pass pass) {
  await_previous_kernel();
  int box = (int)blockIdx.x % pass.boxes, key_head = (int)blockIdx.x / pass.boxes % pass.key_heads;
  chunk at = chunk_in_slot(pass, (int)blockIdx.x / pass.boxes / pass.key_heads);
  if constexpr (can_compile(WGMMA)) {
    if (at.count > 0) write_chunk_keys<T, WGMMA>(pass, at, key_head, box);
  }
}
