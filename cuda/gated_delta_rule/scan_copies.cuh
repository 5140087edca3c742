// The four warps of a scan's block that only copy, which keeps their address arithmetic off the sequential path. Even
// so it slows the others, so with WGMMA they leave what they can to TMA.
#pragma once

#include "gated_delta_rule/rows.cuh"
#include "gated_delta_rule/scan_block.cuh"
#include "sm90/barrier.cuh"
#include "sm90/cluster.cuh"

constexpr int TMA_LOADER = TILE_THREADS, TMA_STORER = TILE_THREADS + WARP;  // threads

typedef struct {
  CUtensorMap v, y;
  bool exist;
} scan_maps;

// Where the document lies in the maps. TMA takes its whole chunks, since it knows nothing of its end.
typedef struct {
  int sequence, position;
  bool is_mapped;
} mapped_place;

DEVICE mapped_place place_of(const delta_pass &pass, const scan_maps &maps, const chunk &document) {
  int position = document.first % pass.positions;
  return {document.first / pass.positions, position, maps.exist && position + document.count <= pass.positions};
}

template <bool WGMMA, scan_kind KIND, int BOXES>
DEVICE void load_step(const chunked_pass &pass, const scan_maps &maps, const scan_item &item, const mapped_place &place,
                      int step, scan_memory<BOXES> *memory, int index) {
  constexpr int HEAD_TILES = KIND == STATES ? 1 : 2, KEY_TILES = HEAD_TILES * BOXES, GATE_BYTES = GATES * sizeof(note);
  scan_stage<BOXES> &stage = memory->stages[index];
  chunk at = chunk_at_step<KIND>(item, step);
  bool by_tma = WGMMA && place.is_mapped && at.live == TILE;
  if (!by_tma) {
    load_rows(stage.given, KIND == REVERSE ? pass.y : pass.v, KIND == REVERSE ? pass.packed.y : pass.packed.v, at,
              item.head, item.v_box);
  }
  if (WGMMA && threadIdx.x != TMA_LOADER) return;
  key_head_tiles keys = tiles_of_key_head(pass, at.slot, item.head / pass.group);
  head_tiles kept = tiles_of_head(pass, at.slot, item.head);
  char *to = KIND == STATES ? stage.k[0] : stage.q[0], *from = KIND == STATES ? keys.k : keys.q;
  if constexpr (WGMMA) {
    uint32_t barrier = shared_address(memory->loaded + index);
    mbarrier_arrive_expect_tx(barrier, GATE_BYTES + (HEAD_TILES + KEY_TILES + by_tma) * TILE_BYTES);
    if (by_tma) {
      tma_load_4d(shared_address(stage.given), KIND == REVERSE ? &maps.y : &maps.v, item.v_box * TILE,
                  place.position + at.first - item.document.first, item.head, place.sequence, barrier);
    }
    tma_load_bytes<false>(shared_address(stage.notes), kept.notes, GATE_BYTES, barrier);
    if (!pass.is_paired) {
      tma_load_bytes<false>(shared_address(stage.t), kept.t, HEAD_TILES * TILE_BYTES, barrier);
      return tma_load_bytes<false>(shared_address(to), from, KEY_TILES * TILE_BYTES, barrier);
    }
    mbarrier_arrive_in_block(shared_address(memory->freed + index), item.v_box + 1, true);
    mbarrier_wait(shared_address(memory->freed + index), step / MOST_STAGES % 2);
    if (item.v_box % 2) return tma_load_bytes<true>(shared_address(to), from, KEY_TILES * TILE_BYTES, barrier);
    tma_load_bytes<true>(shared_address(stage.t), kept.t, HEAD_TILES * TILE_BYTES, barrier);
  } else {
    load_round(stage.notes, kept.notes);
    load_tiles(stage.t, kept.t, HEAD_TILES);
    load_tiles(to, from, KEY_TILES);
  }
}

template <bool WGMMA, scan_kind KIND, int BOXES>
DEVICE void store_step(const chunked_pass &pass, const scan_maps &maps, const scan_item &item,
                       const mapped_place &place, int step, scan_memory<BOXES> *memory, int stage) {
  const char *results = results_of_step<WGMMA, KIND>(pass, item, memory, step, stage);
  chunk at = chunk_at_step<KIND>(item, step);
  if (KIND == OUTPUTS && !(WGMMA && place.is_mapped && at.count == TILE)) {
    return write_rows(results, pass.y, pass.packed.y, at, item.head, item.v_box);
  }
  if constexpr (WGMMA) {
    if (threadIdx.x != TMA_STORER) return;
    fence_proxy_async();  // Not in the writers: there it would slow the scan, and beside a wgmma it crashes ptxas 12.8.
    if (KIND == OUTPUTS) {
      tma_store_4d(&maps.y, item.v_box * TILE, place.position + at.first - item.document.first, item.head,
                   place.sequence, shared_address(results));
    } else {
      tma_store_bytes(kept_results<KIND>(pass, item, step), shared_address(results), sizeof(memory->results[0]));
    }
    tma_await_stores();
  }
}

// Every turn commits a group of copies, so that groups can be counted.
template <bool WGMMA, scan_kind KIND, int BOXES>
DEVICE void copy_steps(const chunked_pass &pass, const scan_maps &maps, const scan_item &item,
                       scan_memory<BOXES> *memory) {
  mapped_place place = place_of(pass, maps, item.document);
  int ahead = (WGMMA ? MOST_STAGES : pass.stages) - 1;
  for (int step = 0, stage = 0; step <= item.steps + ahead; step++, stage = stage == ahead ? 0 : stage + 1) {
    if (step >= ahead) meet_roles();
    if (step > ahead) store_step<WGMMA, KIND>(pass, maps, item, place, step - ahead - 1, memory, stage);
    if (step < item.steps) load_step<WGMMA, KIND>(pass, maps, item, place, step, memory, stage);
    __syncwarp();
    commit_copies();
    if (ahead == MOST_STAGES - 1) {
      wait_for_older_copies<MOST_STAGES - 2>();
    } else {
      wait_for_copies();
    }
    if (ahead == 0 && step < item.steps) meet_roles();
  }
}
