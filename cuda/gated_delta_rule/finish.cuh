// Writes dq, dk, dg and dbeta, each of which needs all boxes of a row. A block takes a key head.
#pragma once

#include "common/launch.cuh"
#include "gated_delta_rule/rows.cuh"

static inline size_t finish_bytes(const delta_pass &pass) {
  return 2 * pass.boxes * TILE_BYTES;
}

// Takes the gradient in `kept` back through the norm of x.
template <fo_dtype T>
DEVICE void write_key_gradient(const delta_pass &pass, const chunk &at, int key_head, const char *kept,
                               const fo_tensor &x, bool x_packed, const fo_tensor &dx, bool dx_packed, char *memory) {
  if (!fo_given(&dx)) return;
  tile_bytes *gradient = (tile_bytes *)memory, *rows = gradient + pass.boxes;
  __syncthreads();
  load_tiles(memory, kept, pass.boxes);
  for (int box = 0; pass.normalize_qk && box < pass.boxes; box++) load_rows(rows[box], x, x_packed, at, key_head, box);
  await_tiles();
  float factors[2] = {1, 1}, along[2] = {};
  if (pass.normalize_qk) {
    find_norm_factors<T>(rows[0], pass.boxes, factors);
    for (int box = 0; box < pass.boxes; box++) add_row_dots<T, IN_BLOCKS, IN_ROWS>(gradient[box], rows[box], along);
    UNROLLED(half, 2) along[half] = row_total(along[half]) * factors[half] * factors[half];
  }
  for (int box = 0; box < pass.boxes; box++) {
    uint32_t given[WORDS], row[WORDS] = {};
    load_operand<IN_BLOCKS>(gradient[box], given);
    if (pass.normalize_qk) load_operand<IN_ROWS>(rows[box], row);
    float values[SUMS];
    UNROLLED(e, SUMS) {
      float across = element_of<T>(given, e) - along[half_of(e)] * element_of<T>(row, e);
      values[e] = across * (factors[half_of(e)] * pass.scale);
    }
    write_sums<T>(values, gradient[box], dx, dx_packed, at, key_head, box);
  }
}

// One warp, with two tokens to a lane.
DEVICE void write_gate_gradients(const delta_pass &pass, const chunk &at, int head) {
  const note *notes = tiles_of_head(pass, at.slot, head).notes;
  double whole = 0, steps[2];  // dg[t] is the whole, and the steps before t
  float dbeta[2];
  UNROLLED(i, 2) {
    int row = 2 * lane_id() + i;
    double early = notes[PAIRS_EARLY][row], late = 0;
    dbeta[i] = notes[PAIRS_DBETA][row];
    UNROLLED(band, BANDS) early += notes[BAND_EARLY + band][row];
    for (int box = 0; box < pass.boxes; box++) {
      const note *of_box = notes + BOX_NOTES + box * NOTES_TO_A_BOX;
      early += of_box[BOX_EARLY][row], late += of_box[BOX_LATE][row];
      whole += of_box[BOX_STATE][row], dbeta[i] += of_box[BOX_DBETA][row];
    }
    whole += early, steps[i] = late - early;
  }
  double dg = sum_of_lanes<WARP>(whole) + (sum_through_lane(steps[0] + steps[1], lane_id()) - (steps[0] + steps[1]));
  UNROLLED(i, 2) {
    int token = at.first + 2 * lane_id() + i;
    if (token >= at.first + at.count) break;
    if (fo_given(&pass.dg)) fo_store(&pass.dg, delta_offset(&pass.dg, token, head), (float)dg * pass.scale);
    if (fo_given(&pass.dbeta)) fo_store(&pass.dbeta, delta_offset(&pass.dbeta, token, head), dbeta[i] * pass.scale);
    dg += steps[i];
  }
}

template <fo_dtype T>
static __global__ void __launch_bounds__(TILE_THREADS) finish_gradients(const __grid_constant__ chunked_pass pass) {
  char *memory = block_memory();
  await_previous_kernel();
  int key_head = (int)blockIdx.x % pass.key_heads;
  chunk at = chunk_in_slot(pass, (int)blockIdx.x / pass.key_heads);
  if (at.count <= 0) return;
  key_head_tiles keys = tiles_of_key_head(pass, at.slot, key_head);
  write_key_gradient<T>(pass, at, key_head, keys.q, pass.q, pass.packed.q, pass.dq, pass.packed.dq, memory);
  write_key_gradient<T>(pass, at, key_head, keys.k, pass.k, pass.packed.k, pass.dk, pass.packed.dk, memory);
  for (int turn = band_id(); turn < pass.group; turn += BANDS) {
    write_gate_gradients(pass, at, key_head * pass.group + turn);
  }
}
