// The scans. A block takes one box of v, of one head, through one document. Channels of v do not mix, so each of four
// warps keeps 16 of them in registers, as rows of the transposed state, and needs nothing from the others.
#pragma once

#include "common/launch.cuh"
#include "gated_delta_rule/scan_copies.cuh"
#include "gated_delta_rule/scan_low_parts.cuh"

// Starts read = state K^T, and with Y wanted y = state Q^T. Otherwise it stores the state. It also decays the state.
template <fo_dtype T, bool WGMMA, int BOXES>
DEVICE void read_state(float (*state)[SUMS], const scan_stage<BOXES> &stage, float *read, float *y, char *results) {
  float decay = stage.notes[FROM][TILE - 1];
  UNROLLED(box, BOXES) {
    uint32_t operand[WORDS];
    round_sums<T>(state[box], operand);
    start_product<T, WGMMA, RIGHT_TRANSPOSED>(operand, stage.k[box], read, box == 0);
    if (y) {
      start_product<T, WGMMA, RIGHT_TRANSPOSED>(operand, stage.q[box], y, box == 0);
    } else {
      store_operand(results + box * TILE_BYTES, operand);
    }
  }
  UNROLLED(box, BOXES) UNROLLED(e, SUMS) state[box][e] *= decay;
}

template <fo_dtype T, bool WGMMA, int BOXES>
DEVICE void add_to_state(float (*state)[SUMS], const float *weights, const tile_bytes *rows) {
  uint32_t operand[WORDS];
  round_sums<T>(weights, operand);
  UNROLLED(box, BOXES) start_product<T, WGMMA, IN_BLOCKS>(operand, rows[box], state[box]);
}

template <fo_dtype T, bool WGMMA, int BOXES, bool WRITES_Y>
DEVICE void step_forward(float (*state)[SUMS], const scan_stage<BOXES> &stage, const low_parts &low, char *results,
                         float scale) {
  float x[SUMS], u[SUMS], y[SUMS];
  uint32_t v[WORDS], residual[WORDS], written[WORDS];
  read_state<T, WGMMA>(state, stage, x, WRITES_Y ? y : nullptr, results + TILE_BYTES);
  load_operand<IN_ROWS | TRANSPOSED>(stage.given, v);
  bool splits = is_split(stage.notes);
  finish_products<WGMMA, WRITES_Y>(x);
  UNROLLED(e, SUMS) {
    x[e] = note_of_column(stage.notes[BETA], e) * (element_of<T>(v, e) - note_of_column(stage.notes[FROM], e) * x[e]);
  }
  round_sums<T>(x, residual);
  start_product<T, WGMMA, UPPER>(residual, stage.t, u, true);
  if (WRITES_Y) {
    finish_products<WGMMA, 1>(y);
    UNROLLED(e, SUMS) y[e] *= note_of_column(stage.notes[FROM], e);
  }
  finish_products<WGMMA>(u);
  if (splits) add_low_parts_forward<T, WGMMA>(state, stage, low, x, u, WRITES_Y ? y : nullptr);
  round_sums<T>(u, written);
  if (WRITES_Y) start_product<T, WGMMA, UPPER>(written, stage.p, y);
  UNROLLED(e, SUMS) u[e] *= note_of_column(stage.notes[TO], e);
  add_to_state<T, WGMMA, BOXES>(state, u, stage.k);
  if (!WRITES_Y) return store_operand(results, written);
  finish_products<WGMMA, BOXES>(y);
  UNROLLED(e, SUMS) y[e] *= scale;
  __syncwarp();  // Y may replace V.
  store_sums<T, IN_ROWS | TRANSPOSED>(results, y);
}

template <fo_dtype T, bool WGMMA, int BOXES>
DEVICE void step_back(float (*dstate)[SUMS], const scan_stage<BOXES> &stage, const low_parts &low, char *results) {
  float seed[SUMS], x[SUMS], z[SUMS];
  uint32_t dy[WORDS], decayed[WORDS], operand[WORDS];
  load_operand<IN_ROWS | TRANSPOSED>(stage.given, dy);
  start_product<T, WGMMA, RIGHT_TRANSPOSED | UPPER>(dy, stage.p, seed, true);
  read_state<T, WGMMA>(dstate, stage, x, nullptr, results + TILE_BYTES);
  UNROLLED(e, SUMS) z[e] = element_of<T>(dy, e) * note_of_column(stage.notes[FROM], e);
  round_sums<T>(z, decayed);
  bool splits = is_split(stage.notes);
  finish_products<WGMMA>(seed, x);
  UNROLLED(e, SUMS) x[e] = seed[e] + note_of_column(stage.notes[TO], e) * x[e];
  round_sums<T>(x, operand);
  start_product<T, WGMMA, RIGHT_TRANSPOSED | UPPER>(operand, stage.t, z, true);
  UNROLLED(box, BOXES) start_product<T, WGMMA, IN_BLOCKS>(decayed, stage.q[box], dstate[box]);
  finish_products<WGMMA, BOXES>(z);
  if (splits) add_low_parts_back<T, WGMMA>(dstate, stage, low, x, z);
  UNROLLED(e, SUMS) x[e] = z[e] * note_of_column(stage.notes[ERASED], e);
  add_to_state<T, WGMMA, BOXES>(dstate, x, stage.k);
  store_sums<T>(results, z);
}

// The scan in reverse starts from the last state's gradient, and forward's scan ends by writing that state.
template <scan_kind KIND, int BOXES>
DEVICE void exchange_state(const chunked_pass &pass, const scan_item &item, float (*state)[SUMS]) {
  if (!fo_given(&pass.state)) return;
  float unscaled = 1 / pass.scale;
  UNROLLED(box, BOXES) {
    UNROLLED(e, SUMS) {
      int channel = box * TILE + column_of(e), v_channel = item.v_box * TILE + row_of_half(half_of(e));
      if (channel >= pass.channels || v_channel >= pass.v_channels) continue;
      float *given = delta_state(&pass, item.number, item.head, channel, v_channel);
      if (KIND == REVERSE) {
        state[box][e] = *given * unscaled;
      } else {
        *given = state[box][e];
      }
    }
  }
}

template <fo_dtype T, bool WGMMA, int BOXES, scan_kind KIND>
DEVICE void take_steps(const chunked_pass &pass, const scan_item &item, scan_memory<BOXES> *memory) {
  float state[BOXES][SUMS] = {};
  if (KIND == REVERSE) exchange_state<KIND, BOXES>(pass, item, state);
  int stages = WGMMA ? MOST_STAGES : pass.stages;
  for (int step = 0, stage = 0; step < item.steps; step++, stage = stage + 1 == stages ? 0 : stage + 1) {
    char *results = results_of_step<WGMMA, KIND>(pass, item, memory, step, stage);
    int slot = chunk_at_step<KIND>(item, step).slot,
        next = chunk_at_step<KIND>(item, min(step + 1, item.steps - 1)).slot;
    low_parts low = {tiles_of_head(pass, slot, item.head, item.v_box), tiles_of_head(pass, next, item.head).low_t};
    if (stages == 1) meet_roles();
    meet_roles();
    if constexpr (WGMMA) mbarrier_wait(shared_address(memory->loaded + stage), step / MOST_STAGES % 2);
    finish_products<WGMMA>();  // None is running, but ptxas thinks so, and would make them run one at a time.
    if (KIND == REVERSE) {
      step_back<T, WGMMA>(state, memory->stages[stage], low, results);
    } else {
      step_forward<T, WGMMA, BOXES, KIND == OUTPUTS>(state, memory->stages[stage], low, results, pass.scale);
    }
    UNROLLED(box, BOXES) finish_products<WGMMA>(state[box]);
  }
  meet_roles();
  if (KIND == OUTPUTS) exchange_state<KIND, BOXES>(pass, item, state);
}

template <fo_dtype T, bool WGMMA, int BOXES, scan_kind KIND>
DEVICE void take_role(const chunked_pass &pass, const scan_maps &maps, const scan_item &item,
                      scan_memory<BOXES> *memory) {
  if (uniform(threadIdx.x >= TILE_THREADS)) {
    copy_steps<WGMMA, KIND>(pass, maps, item, memory);
  } else {
    take_steps<T, WGMMA, BOXES, KIND>(pass, item, memory);
  }
}

// In backward, every other head's worth of blocks scans in reverse. One scan alone would leave half of a large GPU
// idle.
template <fo_dtype T, bool WGMMA, int BOXES>
DEVICE void scan(const chunked_pass &pass, const scan_maps &maps) {
  scan_memory<BOXES> *memory = (scan_memory<BOXES> *)block_memory();
  if constexpr (WGMMA) {
    if (threadIdx.x < MOST_STAGES) {
      mbarrier_init(shared_address(memory->loaded + threadIdx.x), 1);
      mbarrier_init(shared_address(memory->freed + threadIdx.x), 1);
    }
    fence_proxy_async();
    sync_cluster();
  }
  await_previous_kernel();
  int scan_index = (int)blockIdx.x / pass.v_boxes, index = pass.backward ? scan_index / 2 : scan_index;
  scan_item item;
  item.v_box = (int)blockIdx.x % pass.v_boxes, item.head = index % pass.heads;
  item.number = index / pass.heads, item.document = whole_document(pass, item.number);
  item.steps = (item.document.count + TILE - 1) / TILE;
  if (!pass.backward) {
    take_role<T, WGMMA, BOXES, OUTPUTS>(pass, maps, item, memory);
  } else if (scan_index % 2) {
    take_role<T, WGMMA, BOXES, REVERSE>(pass, maps, item, memory);
  } else {
    take_role<T, WGMMA, BOXES, STATES>(pass, maps, item, memory);
  }
  if constexpr (WGMMA) sync_cluster();
}

template <fo_dtype T, bool WGMMA, int BOXES>
static __global__ void __launch_bounds__(SCAN_THREADS, 1)
    scan_chunks(const __grid_constant__ chunked_pass pass, const __grid_constant__ scan_maps maps) {
  if constexpr (can_compile(WGMMA)) scan<T, WGMMA, BOXES>(pass, maps);
}
