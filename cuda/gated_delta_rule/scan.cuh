// The scans. A block takes one box of v, of one head, through one document. Channels of v do not mix, so each warp
// keeps 16 of them in registers, as rows of the transposed state, and needs nothing from the others. Four more warps
// only load, which keeps their address arithmetic off the sequential path.
#pragma once

#include "common/launch.cuh"
#include "gated_delta_rule/rows.cuh"

constexpr int SCAN_THREADS = 2 * TILE_THREADS, MOST_STAGES = 3, GATE_BYTES = ROUND_BYTES;
static_assert((TO + 1) * sizeof(note) <= GATE_BYTES);

// Only the scan in reverse has q and dy.
typedef struct {
  note *notes;
  char *t, *given, *k, *dy, *q;  // `given` is V, or X transposed
} scan_stage;

FO_INLINE int scan_stage_bytes(const delta_pass &pass) {
  return GATE_BYTES + (pass.backward ? 2 * pass.boxes + 3 : pass.boxes + 2) * TILE_BYTES;
}

DEVICE scan_stage stage_at(const chunked_pass &pass, char *memory, int index) {
  char *notes = memory + index * scan_stage_bytes(pass), *t = notes + GATE_BYTES;
  char *k = t + 2 * TILE_BYTES, *dy = k + pass.boxes * TILE_BYTES;
  return {(note *)notes, t, t + TILE_BYTES, k, dy, dy + TILE_BYTES};
}

typedef struct {
  chunk document;
  int number, head, v_box, steps;  // `number` is the document's
  bool reversed;
} scan_item;

DEVICE chunk chunk_at_step(const scan_item &item, int step) {
  return chunk_of(item.document, item.reversed ? item.steps - 1 - step : step);
}

// The warps that load and those that multiply reach this from different code, which __syncthreads does not allow.
DEVICE void meet_roles() {
  asm volatile("bar.sync 1, %0;" ::"n"(SCAN_THREADS) : "memory");
}

// Past the last step it commits an empty group, so that groups can be counted.
DEVICE void load_step(const chunked_pass &pass, const scan_item &item, int step, char *memory) {
  if (step < item.steps) {
    chunk at = chunk_at_step(item, step);
    scan_stage stage = stage_at(pass, memory, step % pass.stages);
    key_head_tiles keys = tiles_of_key_head(pass, at.slot, item.head / pass.group);
    head_tiles kept = tiles_of_head(pass, at.slot, item.head, item.v_box);
    load_round((char *)stage.notes, (const char *)kept.notes);
    load_tiles(stage.t, kept.t);
    load_tiles(stage.k, keys.k, pass.boxes);
    if (item.reversed) {
      load_tiles(stage.given, kept.z);
      load_tiles(stage.q, keys.q, pass.boxes);
      load_rows(stage.dy, pass.y, pass.packed.y, at, item.head, item.v_box);
    } else {
      load_rows(stage.given, pass.v, pass.packed.v, at, item.head, item.v_box);
    }
  }
  commit_copies();
}

// Writes the state to scratch, gives state K^T, and decays the state.
template <fo_dtype T, int BOXES>
DEVICE void read_state(float (*state)[SUMS], const scan_stage &stage, char *kept, float *read) {
  float decay = stage.notes[FROM][TILE - 1];
  UNROLLED(box, BOXES) {
    uint32_t operand[WORDS];
    round_sums<T>(state[box], operand);
    store_operand(kept + box * TILE_BYTES, operand);
    multiply<T, true>(operand, stage.k + box * TILE_BYTES, read);
    UNROLLED(e, SUMS) state[box][e] *= decay;
  }
}

template <fo_dtype T, int BOXES>
DEVICE void add_to_state(float (*state)[SUMS], const float *weights, const char *rows) {
  uint32_t operand[WORDS];
  round_sums<T>(weights, operand);
  UNROLLED(box, BOXES) multiply<T, false>(operand, rows + box * TILE_BYTES, state[box]);
}

template <fo_dtype T, int BOXES>
DEVICE void step_forward(float (*state)[SUMS], const scan_stage &stage, const head_tiles &kept) {
  float x[SUMS] = {}, u[SUMS] = {};
  uint32_t operand[WORDS];
  read_state<T, BOXES>(state, stage, kept.state, x);
  load_operand<true>(stage.given, operand);
  UNROLLED(e, SUMS) {
    float residual = element_of<T>(operand, e) - note_of_column(stage.notes[FROM], e) * x[e];
    x[e] = note_of_column(stage.notes[BETA], e) * residual;
  }
  round_sums<T>(x, operand);
  multiply<T, false, true>(operand, stage.t, u);
  store_sums<T>(kept.u, u);
  UNROLLED(e, SUMS) u[e] *= note_of_column(stage.notes[TO], e);
  add_to_state<T, BOXES>(state, u, stage.k);
}

template <fo_dtype T, int BOXES>
DEVICE void step_back(float (*dstate)[SUMS], const scan_stage &stage, const head_tiles &kept) {
  float x[SUMS] = {}, z[SUMS] = {};
  uint32_t operand[WORDS];
  read_state<T, BOXES>(dstate, stage, kept.dstate, x);
  load_operand<false>(stage.given, operand);
  UNROLLED(e, SUMS) x[e] = element_of<T>(operand, e) + note_of_column(stage.notes[TO], e) * x[e];
  round_sums<T>(x, operand);
  multiply<T, true, true>(operand, stage.t, z);
  store_sums<T>(kept.z, z);
  UNROLLED(e, SUMS) z[e] *= -note_of_column(stage.notes[FROM], e) * note_of_column(stage.notes[BETA], e);
  add_to_state<T, BOXES>(dstate, z, stage.k);
  load_operand<true>(stage.dy, operand);
  UNROLLED(e, SUMS) x[e] = element_of<T>(operand, e) * note_of_column(stage.notes[FROM], e);
  add_to_state<T, BOXES>(dstate, x, stage.q);
}

// At each meeting one step's stage is full, and the stage of the step before is free.
DEVICE void load_steps(const chunked_pass &pass, const scan_item &item, char *memory) {
  int ahead = pass.stages - 1;
  for (int step = 0; step < ahead; step++) load_step(pass, item, step, memory);
  for (int step = 0; step < item.steps; step++) {
    if (ahead == 0) {
      meet_roles();
      load_step(pass, item, step, memory);
    }
    if (pass.stages == MOST_STAGES) {
      wait_for_older_copies<MOST_STAGES - 2>();
    } else {
      wait_for_copies();
    }
    meet_roles();
    if (ahead > 0) load_step(pass, item, step + ahead, memory);
  }
}

// The scan in reverse starts from the last state's gradient, and forward's scan ends by writing that state.
template <int BOXES>
DEVICE void exchange_state(const chunked_pass &pass, const scan_item &item, float (*state)[SUMS]) {
  if (!fo_given(&pass.state)) return;
  float unscaled = 1 / pass.scale;
  UNROLLED(box, BOXES) {
    UNROLLED(e, SUMS) {
      int channel = box * TILE + column_of(e), v_channel = item.v_box * TILE + row_of_half(half_of(e));
      if (channel >= pass.channels || v_channel >= pass.v_channels) continue;
      float *given = delta_state(&pass, item.number, item.head, channel, v_channel);
      if (item.reversed) {
        state[box][e] = *given * unscaled;
      } else {
        *given = state[box][e];
      }
    }
  }
}

template <int BOXES, auto TAKE_STEP>
DEVICE void take_steps(const chunked_pass &pass, const scan_item &item, char *memory) {
  float state[BOXES][SUMS] = {};
  if (item.reversed) exchange_state<BOXES>(pass, item, state);
  for (int step = 0, stage = 0; step < item.steps; step++, stage = stage + 1 == pass.stages ? 0 : stage + 1) {
    head_tiles kept = tiles_of_head(pass, chunk_at_step(item, step).slot, item.head, item.v_box);
    if (pass.stages == 1) meet_roles();  // The only stage is free.
    meet_roles();
    TAKE_STEP(state, stage_at(pass, memory, stage), kept);
  }
  if (!pass.backward) exchange_state<BOXES>(pass, item, state);
}

// In backward, the odd blocks scan in reverse. One scan alone would leave half of a large GPU idle.
template <fo_dtype T, int BOXES>
static __global__ void __launch_bounds__(SCAN_THREADS, 1) scan_chunks(const __grid_constant__ chunked_pass pass) {
  char *memory = block_memory();
  await_previous_kernel();
  scan_item item;
  int index = (int)(pass.backward ? blockIdx.x / 2 : blockIdx.x);
  item.reversed = pass.backward && blockIdx.x % 2;
  item.v_box = index % pass.v_boxes, item.head = index / pass.v_boxes % pass.heads;
  item.number = index / pass.v_boxes / pass.heads, item.document = whole_document(pass, item.number);
  item.steps = (item.document.count + TILE - 1) / TILE;
  if (threadIdx.x >= TILE_THREADS) {
    load_steps(pass, item, memory);
  } else if (item.reversed) {
    take_steps<BOXES, step_back<T, BOXES>>(pass, item, memory);
  } else {
    take_steps<BOXES, step_forward<T, BOXES>>(pass, item, memory);
  }
}
