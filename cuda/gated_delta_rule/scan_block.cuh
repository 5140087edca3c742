// What the two roles in a scan's block share: its work, its shared memory and its barrier.
#pragma once

#include "gated_delta_rule/chunks.cuh"

constexpr int SCAN_THREADS = 2 * TILE_THREADS, MOST_STAGES = 3;

// OUTPUTS is forward's scan. Backward runs the other two.
typedef enum { OUTPUTS, STATES, REVERSE } scan_kind;

typedef struct {
  chunk document;
  int number, head, v_box, steps;  // `number` is the document's
} scan_item;

template <scan_kind KIND>
DEVICE chunk chunk_at_step(const scan_item &item, int step) {
  return chunk_of(item.document, KIND == REVERSE ? item.steps - 1 - step : step);
}

template <int BOXES>
struct scan_stage {
  gate_notes notes;
  tile_bytes t, p, q[BOXES], k[BOXES];
  tile_bytes given;  // V or dY
};

// Without WGMMA a block has only the stages, and perhaps fewer.
template <int BOXES>
struct scan_memory {
  scan_stage<BOXES> stages[MOST_STAGES];
  tile_bytes results[2][1 + BOXES];  // on their way out: Y, U and the state, or Z and the state's gradient
  // mbarriers: TMA has filled the stage, and the other block of a pair is done with its own.
  uint64_t loaded[MOST_STAGES], freed[MOST_STAGES];
};

// In scratch.
template <scan_kind KIND>
DEVICE char *kept_results(const delta_pass &pass, const scan_item &item, int step) {
  head_tiles kept = tiles_of_head(pass, chunk_at_step<KIND>(item, step).slot, item.head, item.v_box);
  return KIND == REVERSE ? kept.z : kept.u;
}

// Where the warps that multiply put them. Without WGMMA, Y replaces V.
template <bool WGMMA, scan_kind KIND, int BOXES>
DEVICE char *results_of_step(const delta_pass &pass, const scan_item &item, scan_memory<BOXES> *memory, int step,
                             int stage) {
  if (WGMMA) return memory->results[step % 2][0];
  return KIND == OUTPUTS ? memory->stages[stage].given : kept_results<KIND>(pass, item, step);
}

// At each meeting one step's cp.asyncs have come, and the step before is done. A lone stage takes two meetings a step.
// The roles reach this from different code, which __syncthreads does not allow.
DEVICE void meet_roles() {
  sync_named_barrier<SCAN_THREADS>(1);
}
