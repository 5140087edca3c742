// The gradients that pass between two tokens of a chunk: F and M, and their part of dg and dbeta. Also dv. A block
// takes a key head, and loads each box of v of each head while it works on the one before.
#pragma once

#include "common/launch.cuh"
#include "gated_delta_rule/rows.cuh"

typedef struct {
  gate_notes gates;
  tile_bytes p, dy, v, u, z;
} pairs_stage;

constexpr int PAIRS_BYTES = 2 * sizeof(pairs_stage);
static_assert(sizeof(pairs_stage) >= FO_DELTA_WIDEST / TILE * TILE_BYTES, "k comes first, in the second stage");

DEVICE void load_pairs_step(const chunked_pass &pass, const chunk &at, int key_head, int step, pairs_stage *stages) {
  if (step >= pass.group * pass.v_boxes) return;
  int head = key_head * pass.group + step / pass.v_boxes, v_box = step % pass.v_boxes;
  head_tiles kept = tiles_of_head(pass, at.slot, head, v_box);
  pairs_stage &stage = stages[step % 2];
  if (v_box == pass.v_boxes - 1) {
    load_round(stage.gates, kept.notes);
    load_tiles(stage.p, kept.p);
  }
  load_tiles(stage.u, kept.u);
  load_tiles(stage.z, kept.z);
  load_rows(stage.dy, pass.y, pass.packed.y, at, head, v_box);
  load_rows(stage.v, pass.v, pass.packed.v, at, head, v_box);
}

// Notes the sums of the band's columns, given each lane's sums of its two rows.
DEVICE void note_columns(float *values, float *parts) {
  UNROLLED(i, WORDS) {
    UNROLLED(level, 3) parts[i] += __shfl_xor_sync(ALL_LANES, parts[i], 4 << level);
    if (lane_id() < 4) values[column_of(i / 2 * 4 + i % 2)] = parts[i];
  }
}

template <fo_dtype T, bool WGMMA>
DEVICE void write_chunk_pairs(const chunked_pass &pass, const chunk &at, int key_head) {
  key_head_tiles keys = tiles_of_key_head(pass, at.slot, key_head);
  pairs_stage *stages = (pairs_stage *)block_memory();
  char *k = (char *)(stages + 1);
  load_tiles(k, keys.k, pass.boxes);
  load_pairs_step(pass, at, key_head, 0, stages);
  await_tiles();
  float products[SUMS];
  uint32_t kk[WORDS];
  multiply_rows<T, WGMMA>(k, k, pass.boxes, products);
  round_sums<T>(products, kk);

  float f[SUMS] = {}, m[SUMS] = {};
  for (int head = key_head * pass.group, step = 0; head < (key_head + 1) * pass.group; head++) {
    note *notes = tiles_of_head(pass, at.slot, head).notes;
    float dy_u[SUMS] = {}, z_u[SUMS] = {}, dbeta[2] = {};
    float beta[] = {notes[BETA][row_of_half(0)], notes[BETA][row_of_half(1)]};
    for (int v_box = 0; v_box < pass.v_boxes; v_box++, step++) {
      await_tiles();
      load_pairs_step(pass, at, key_head, step + 1, stages);
      pairs_stage &stage = stages[step % 2];
      start_product<T, WGMMA, IN_ROWS>(stage.dy, stage.u, dy_u);
      start_product<T, WGMMA, TRANSPOSED>(stage.z, stage.u, z_u);
      uint32_t z[WORDS], v[WORDS];
      load_operand<TRANSPOSED>(stage.z, z);
      load_operand<IN_ROWS>(stage.v, v);
      float dv[SUMS];
      UNROLLED(e, SUMS) {
        dbeta[half_of(e)] += element_of<T>(z, e) * element_of<T>(v, e);
        dv[e] = element_of<T>(z, e) * (beta[half_of(e)] * pass.scale);
      }
      finish_products<WGMMA>(dy_u, z_u);
      if (fo_given(&pass.dv)) write_sums<T>(dv, stage.v, pass.dv, pass.packed.dv, at, head, v_box);
    }

    // A pair's gradient for G[i] - G[j] goes to its row, and with the other sign to its column.
    float rows[2] = {}, columns[WORDS] = {};
    const pairs_stage &last = stages[(step - 1) % 2];
    uint32_t p[WORDS];
    load_operand<TRANSPOSED>(last.p, p);
    UNROLLED(e, SUMS) {
      float decay = approximate_exp2(log_decay(last.gates, e));
      float of_query = lag_of(e) >= 0 ? dy_u[e] * decay : 0, of_key = lag_of(e) > 0 ? -z_u[e] * decay : 0;
      f[e] += of_query, m[e] += beta[half_of(e)] * of_key;
      float of_beta = of_key * element_of<T>(kk, e);
      float of_gates = lag_of(e) > 0 ? dy_u[e] * element_of<T>(p, e) + beta[half_of(e)] * of_beta : 0;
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

template <fo_dtype T, bool WGMMA>
static __global__ void __launch_bounds__(TILE_THREADS, 2) write_pairs(const __grid_constant__ chunked_pass pass) {
  await_previous_kernel();
  chunk at = chunk_in_slot(pass, (int)blockIdx.x / pass.key_heads);
  if constexpr (can_compile(WGMMA)) {
    if (at.count > 0) write_chunk_pairs<T, WGMMA>(pass, at, (int)blockIdx.x % pass.key_heads);
  }
}
