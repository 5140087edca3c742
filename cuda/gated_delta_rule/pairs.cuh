// The gradients that pass between two tokens of a chunk: F and M, and their part of dg and dbeta. Also dv. A block
// takes a key head, and loads each box of v of each head while it works on the one before.
#pragma once

#include "common/launch.cuh"
#include "gated_delta_rule/rows.cuh"

enum { PAIRS_DY, PAIRS_V, PAIRS_U, PAIRS_Z, PAIRS_TILES };
constexpr int PAIRS_BYTES = 2 * PAIRS_TILES * TILE_BYTES;
static_assert(PAIRS_TILES >= FO_DELTA_WIDEST / TILE, "q and k come first, in the place of the two stages");

DEVICE void load_pairs_step(const chunked_pass &pass, const chunk &at, int key_head, int step, tile_bytes *stages) {
  if (step >= pass.group * pass.v_boxes) return;
  int head = key_head * pass.group + step / pass.v_boxes, v_box = step % pass.v_boxes;
  head_tiles kept = tiles_of_head(pass, at.slot, head, v_box);
  tile_bytes *stage = stages + step % 2 * PAIRS_TILES;
  load_tiles(stage[PAIRS_U], kept.u);
  load_tiles(stage[PAIRS_Z], kept.z);
  load_rows(stage[PAIRS_DY], pass.y, pass.packed.y, at, head, v_box);
  load_rows(stage[PAIRS_V], pass.v, pass.packed.v, at, head, v_box);
}

// Notes the sums of the band's columns, given each lane's sums of its two rows.
DEVICE void note_columns(float *values, float *parts) {
  UNROLLED(i, WORDS) {
    UNROLLED(level, 3) parts[i] += __shfl_xor_sync(ALL_LANES, parts[i], 4 << level);
    if (lane_id() < 4) values[column_of(i / 2 * 4 + i % 2)] = parts[i];
  }
}

template <fo_dtype T>
static __global__ void __launch_bounds__(TILE_THREADS, 2) write_pairs(const __grid_constant__ chunked_pass pass) {
  char *memory = block_memory();
  await_previous_kernel();
  int key_head = (int)blockIdx.x % pass.key_heads;
  chunk at = chunk_in_slot(pass, (int)blockIdx.x / pass.key_heads);
  if (at.count <= 0) return;
  key_head_tiles keys = tiles_of_key_head(pass, at.slot, key_head);
  tile_bytes *stages = (tile_bytes *)memory;
  load_tiles(memory, keys.q, 2 * pass.boxes);
  await_tiles();
  uint32_t qk[WORDS], kk[WORDS];
  UNROLLED(of_k, 2) {
    float products[SUMS] = {};
    multiply_rows<T>(stages[of_k * pass.boxes], stages[pass.boxes], pass.boxes, products);
    round_sums<T>(products, of_k ? kk : qk);
  }
  __syncthreads();
  load_pairs_step(pass, at, key_head, 0, stages);

  float f[SUMS] = {}, m[SUMS] = {};
  for (int head = key_head * pass.group, step = 0; head < (key_head + 1) * pass.group; head++) {
    note *notes = tiles_of_head(pass, at.slot, head).notes;
    float dy_u[SUMS] = {}, z_u[SUMS] = {}, dbeta[2] = {};
    float beta[] = {notes[BETA][row_of_half(0)], notes[BETA][row_of_half(1)]};
    for (int v_box = 0; v_box < pass.v_boxes; v_box++, step++) {
      await_tiles();
      load_pairs_step(pass, at, key_head, step + 1, stages);
      tile_bytes *stage = stages + step % 2 * PAIRS_TILES;
      multiply_tiles<T, false, false>(stage[PAIRS_DY], stage[PAIRS_U], dy_u);
      uint32_t z[WORDS], v[WORDS];
      load_operand<true>(stage[PAIRS_Z], z);
      multiply<T, false>(z, stage[PAIRS_U], z_u);
      load_operand<false>(stage[PAIRS_V], v);
      float dv[SUMS];
      UNROLLED(e, SUMS) {
        dbeta[half_of(e)] += element_of<T>(z, e) * element_of<T>(v, e);
        dv[e] = element_of<T>(z, e) * (beta[half_of(e)] * pass.scale);
      }
      if (fo_given(&pass.dv)) write_rows<T>(dv, stage[PAIRS_V], pass.dv, pass.packed.dv, at, head, v_box);
    }

    // A pair's gradient for G[i] - G[j] goes to its row, and with the other sign to its column.
    float rows[2] = {}, columns[WORDS] = {};
    UNROLLED(e, SUMS) {
      float decay = approximate_exp2(log_decay(notes, e));
      float of_query = lag_of(e) >= 0 ? dy_u[e] * decay : 0, of_key = lag_of(e) > 0 ? -z_u[e] * decay : 0;
      f[e] += of_query, m[e] += beta[half_of(e)] * of_key;
      float of_beta = of_key * element_of<T>(kk, e);
      float of_gates = lag_of(e) > 0 ? of_query * element_of<T>(qk, e) + beta[half_of(e)] * of_beta : 0;
      dbeta[half_of(e)] += of_beta, rows[half_of(e)] += of_gates, columns[e / 4 * 2 + e % 2] -= of_gates;
    }
    note_columns(notes[BAND_EARLY + band_id()], columns);
    UNROLLED(half, 2) {
      note_row(notes[PAIRS_EARLY], half, rows[half]);
      note_row(notes[PAIRS_DBETA], half, dbeta[half]);
    }
  }
  store_sums<T>(keys.f, f);
  store_sums<T>(keys.m, m);
}
