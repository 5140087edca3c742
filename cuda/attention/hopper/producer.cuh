// The warpgroup that claims items and loads their rows.
#pragma once

#include "attention/hopper/block.cuh"
#include "sm90/barrier.cuh"
#include "sm90/tma.cuh"

constexpr int PRODUCER_BARRIER = 1;

// The first item is the block's number. Every block claims once for each item that it takes, which leaves the counter
// at zero again.
DEVICE uint32_t claim_item(uint32_t index, uint32_t items, uint32_t *counter, uint32_t *slot) {
  if (!counter) return index + gridDim.x;
  if (threadIdx.x == 0) *slot = gridDim.x + atomicInc(counter, items - 1);
  sync_named_barrier<WARPGROUP>(PRODUCER_BARRIER);
  return *slot;
}

// One thread calls this. The second matrix, if it has a width, lands behind the first.
template <int ROWS, int FIRST_WIDTH, int SECOND_WIDTH>
DEVICE void load_by_tma(const char *to, const CUtensorMap *maps, int sequence, int head, int first, uint32_t full) {
  mbarrier_expect_tx(full, 2 * ROWS * (FIRST_WIDTH + SECOND_WIDTH));
#pragma unroll
  for (int column = 0; column < FIRST_WIDTH + SECOND_WIDTH; column += BOX_COLUMNS) {
    bool second = column >= FIRST_WIDTH;
    tma_load_4d(shared_address(to) + 2 * ROWS * column, &maps[second], second ? column - FIRST_WIDTH : column, first,
                head, sequence, full);
  }
}

template <class Tile>
DEVICE void produce_step(const attention_pass &pass, const row_maps &maps, const attention_item &item,
                         attention_step step, hopper_memory<Tile> &memory, pipeline_state *at) {
  uint32_t full = shared_address(&memory.stage_full[at->stage]);
  mbarrier_wait(shared_address(&memory.stage_empty[at->stage]), at->parity);
  if (!comes_by_tma<Tile>(pass, item, step)) {
    load_step_rows<Tile, WARPGROUP>(pass, item, step, memory.tiles, (int)at->stage);
  } else if (threadIdx.x == 0) {
    load_by_tma<Tile::step, Tile::qk_width, Tile::v_width>(memory.tiles.other[at->stage], maps.other, item.sequence,
                                                           attention_other_head(&pass, item.head, step.turn),
                                                           step.first, full);
  }
  load_step_statistics<Tile, WARPGROUP>(pass, item, step, memory.tiles, (int)at->stage);
  mbarrier_arrive_after_copies(full);
  advance<Tile::stages>(at);
}

// The first warp alone does this.
template <class Tile>
DEVICE void produce_item(const attention_pass &pass, const row_maps &maps, const attention_item &item,
                         hopper_memory<Tile> &memory, uint32_t *parity) {
  if (threadIdx.x >= WARP) return;
  uint32_t full = shared_address(&memory.item_full);
  attention_span needed =
      others_of_part<Tile>(pass, item, (int)thread_read_again() / Tile::slices * WARPGROUP_ROWS, WARPGROUP_ROWS);
  mbarrier_wait(shared_address(&memory.item_empty), *parity);
  *parity ^= 1;
  if (threadIdx.x == 0 && step_exists(item, first_step(item))) {
    load_by_tma<Tile::rows, Tile::qk_width, Tile::sums_gradients ? Tile::v_width : 0>(
        memory.tiles.own, maps.own, item.sequence, item.head, item.first, full);
  }
  if (threadIdx.x == 0) memory.item = item;
  if (threadIdx.x < Tile::consumers) memory.needed[threadIdx.x] = needed;
  mbarrier_arrive(full);
}

template <class Tile>
DEVICE void run_producer(const attention_pass &pass, const row_maps &maps, uint32_t *counter,
                         hopper_memory<Tile> &memory) {
  pipeline_state at = {0, 1};
  uint32_t item_parity = 1, items = items_of(pass, Tile::rows);
  for (uint32_t index = blockIdx.x, slot = 0; index < items; slot ^= 1) {
    attention_item item = item_at<Tile>(pass, index);
    attention_step step = first_step(item);
    bool announced = item.rows == 0;
#pragma unroll 1
    do {
      // There is room for the first step before there is any for the own rows, unless the consumers hold theirs.
      if (step_exists(item, step) && (announced || !Tile::holds_own)) {
        produce_step(pass, maps, item, step, memory, &at);
        step = next_step<Tile>(pass, step);
      }
      if (!announced) produce_item(pass, maps, item, memory, &item_parity);
      announced = true;
    } while (step_exists(item, step));
    index = claim_item(index, items, counter, &memory.claims[slot]);
  }
  produce_item(pass, maps, {}, memory, &item_parity);  // which ends the consumers
  wait_for_copies();
}
