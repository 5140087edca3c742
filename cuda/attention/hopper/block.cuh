// What the warpgroups of a block share. The first loads, and each of the others is a consumer that takes 64 own rows.
#pragma once

#include <cuda.h>

#include "attention/load.cuh"

constexpr int WARPGROUP = 128, WARPGROUP_ROWS = 64;

enum {
  // The own rows are held in registers, which frees their buffer for the next item's at once.
  HOLDS_OWN = 1,
  // A step's scores are queued behind the sums of the step before, which takes registers for both.
  QUEUES_SCORES = 2,
  // The consumers start each step's products in turn, so that one's softmax runs under another's products.
  TAKES_TURNS = 4,
  // The consumers get every register that they can, which makes the producer spill.
  MOST_REGISTERS = 8,
};

template <class Tile, int OPTIONS = 0>
struct hopper_tile : Tile {
  static constexpr int consumers = Tile::warps * WARP / WARPGROUP;
  static constexpr int registers = consumers == 3 ? 160 : OPTIONS & MOST_REGISTERS ? 240 : 232;
  static constexpr bool holds_own = OPTIONS & HOLDS_OWN, queues_scores = OPTIONS & QUEUES_SCORES;
  static constexpr bool takes_turns = OPTIONS & TAKES_TURNS;
};

// Their boxes have a tile's rows, or a step's. Own rows never mix, so those past an item's end may hold anything.
typedef struct {
  CUtensorMap own[2], other[2];
} row_maps;

// Being told of an item also means that its own rows have arrived.
template <class Tile>
struct hopper_memory {
  tile_memory<Tile> tiles;
  // Two slices each make half of a step's first products, and swap them here. Even and odd steps have their own room.
  float4 halves[2][Tile::slices > 1 ? Tile::step / (Tile::sums_gradients ? 4 : 8) * 2 * WARPGROUP : 1];
  uint64_t item_full, item_empty, stage_full[Tile::stages], stage_empty[Tile::stages];
  attention_item item;
  attention_span needed[Tile::consumers];  // within the item's others
  uint32_t claims[2];
};

// A step's rows past the item's others must be zeros. TMA makes them only at the tensor's end, and cp.async anywhere.
template <class Tile>
DEVICE bool comes_by_tma(const attention_pass &pass, const attention_item &item, attention_step step) {
  return step.first + Tile::step <= item.others.end || item.others.end == (int)pass.own[0].shape[1];
}
