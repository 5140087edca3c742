// The gradients that pass between two tokens of a chunk: F and M, and their part of dg and dbeta. Also dv. A block
// takes a key head, and loads each box of v of each head while it works on the one before.
#pragma once

#include "common/launch.cuh"
#include "gated_delta_rule/rows.cuh"

typedef struct {
  gate_notes gates;
  tile_bytes p, dy, v, u, z;
} pairs_stage;

typedef struct {
  pairs_stage stages[2];
  tile_bytes low_kk;
} pairs_memory;
static_assert(sizeof(pairs_stage) >= FO_DELTA_WIDEST / TILE * TILE_BYTES, "k comes first, in the second stage");

// A split chunk takes each box of v three times. Zeros replace dY or V where they would count twice.
enum { HIGH_PARTS, LOW_U, LOW_Z, PAIRS_TERMS };

DEVICE void load_pairs_step(const chunked_pass &pass, const chunk &at, const v_step &step, pairs_stage &stage) {
  head_tiles kept = tiles_of_head(pass, at.slot, step.head, step.v_box);
  if (step.v_box == pass.v_boxes - 1) {
    load_round(stage.gates, kept.notes);
    load_tiles(stage.p, kept.p);
  }
  load_tiles(stage.u, step.term == LOW_U ? kept.low_u : kept.u);
  load_tiles(stage.z, step.term == LOW_Z ? kept.low_z : kept.z);
  load_rows(stage.dy, pass.y, pass.packed.y, zeroed_if(step.term == LOW_Z, at), step.head, step.v_box);
  load_rows(stage.v, pass.v, pass.packed.v, zeroed_if(step.term == LOW_U, at), step.head, step.v_box);
}

// Notes the sums of the band's columns, given each lane's sums of its two rows.
DEVICE void note_columns(float *values, float *parts) {
  UNROLLED(i, WORDS) {
    UNROLLED(level, 3) parts[i] += __shfl_xor_sync(ALL_LANES, parts[i], 4 << level);
    if (lane_id() < 4) values[column_of(i / 2 * 4 + i % 2)] = parts[i];
  }
}

// A pair's gradient for G[i] - G[j] goes to its row, and with the other sign to its column.
template <fo_dtype T>
DEVICE void add_gate_terms(const float *dy_u, const uint32_t *p, const float *of_keys, const uint32_t *kk,
                           const float *beta, float *dbeta, float *rows, float *columns) {
  UNROLLED(e, SUMS) {
    float of_beta = of_keys[e] * element_of<T>(kk, e);
    float of_gates = lag_of(e) > 0 ? dy_u[e] * element_of<T>(p, e) + beta[half_of(e)] * of_beta : 0;
    dbeta[half_of(e)] += of_beta, rows[half_of(e)] += of_gates, columns[e / 4 * 2 + e % 2] -= of_gates;
  }
}

template <fo_dtype T, bool WGMMA>
DEVICE void write_chunk_pairs(const chunked_pass &pass, const chunk &at, int key_head) {
  key_head_tiles keys = tiles_of_key_head(pass, at.slot, key_head);
  auto &[stages, low_kk] = *(pairs_memory *)block_memory();
  char *k = (char *)(stages + 1);
  load_tiles(k, keys.k, pass.boxes);
  v_step step = {key_head * pass.group};
  load_pairs_step(pass, at, step, stages[0]);
  bool splits = is_split(tiles_of_head(pass, at.slot, step.head).notes);
  await_tiles();
  float products[SUMS];
  uint32_t kk[WORDS];
  multiply_rows<T, WGMMA>(k, k, pass.boxes, products);
  round_sums<T>(products, kk);
  if (splits) store_low_parts<T>(low_kk, products);

  float f[SUMS] = {}, m[SUMS] = {};
  for (int head = step.head, end = head + pass.group, turn = 0; head < end; head++) {
    note *notes = tiles_of_head(pass, at.slot, head).notes;
    float dy_u[SUMS] = {}, z_u[SUMS] = {}, dbeta[2] = {};
    float beta[] = {notes[BETA][row_of_half(0)], notes[BETA][row_of_half(1)]};
    do {
      v_step taken = step;
      pairs_stage &stage = stages[turn++ % 2];
      step = step_after(pass, taken, splits ? PAIRS_TERMS : 1);
      await_tiles();
      if (step.head < end) load_pairs_step(pass, at, step, stages[turn % 2]);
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
      if (fo_given(&pass.dv) && taken.term == HIGH_PARTS)
        write_sums<T>(dv, stage.v, pass.dv, pass.packed.dv, at, head, taken.v_box);
    } while (step.head == head);

    const pairs_stage &last = stages[(turn - 1) % 2];
    float rows[2] = {}, columns[WORDS] = {};
    uint32_t p[WORDS];
    load_operand<TRANSPOSED>(last.p, p);
    UNROLLED(e, SUMS) {
      float decay = approximate_exp2(log_decay(last.gates, e));
      z_u[e] = lag_of(e) > 0 ? -z_u[e] * decay : 0;
      f[e] += lag_of(e) >= 0 ? dy_u[e] * decay : 0, m[e] += beta[half_of(e)] * z_u[e];
    }
    add_gate_terms<T>(dy_u, p, z_u, kk, beta, dbeta, rows, columns);
    if (splits) {
      uint32_t low[WORDS];
      char *low_p = tiles_of_head(pass, at.slot, head).low_p;
      UNROLLED(i, WORDS) p[i] = transpose_matrix(word_in<TRANSPOSED>(low_p, i)), low[i] = word_in(low_kk, i);
      add_gate_terms<T>(dy_u, p, z_u, low, beta, dbeta, rows, columns);
    }
    note_columns(notes[BAND_EARLY + band_id()], columns);
    UNROLLED(half, 2) {
      note_row(notes[PAIRS_EARLY], half, rows[half]);
      note_row(notes[PAIRS_DBETA], half, dbeta[half]);
    }
  }
  tile_bytes *pairs = (tile_bytes *)keys.pairs;
  UNROLLED(e, SUMS) f[e] *= pass.q_scale;
  store_sums<T>(pairs[0], f);
  store_sums<T>(pairs[1], m);
  if (!splits) return;
  __syncthreads();  // Another warp may still be reading P's low part.
  store_low_parts<T>(pairs[2], f);
  store_low_parts<T>(pairs[3], m);
}

template <fo_dtype T, bool WGMMA>
static __global__ void __launch_bounds__(TILE_THREADS, 2) write_pairs(const __grid_constant__ chunked_pass pass) {
  await_previous_kernel();
  chunk at = chunk_in_slot(pass, (int)blockIdx.x / pass.key_heads);
  if constexpr (can_compile(WGMMA)) {
    if (at.count > 0) write_chunk_pairs<T, WGMMA>(pass, at, (int)blockIdx.x % pass.key_heads);
  }
}
