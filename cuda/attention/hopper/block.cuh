// What the warpgroups of a block share. The first loads, and each of the others is a consumer that takes 64 own rows.
#pragma once

#include <cuda.h>

#include "attention/load.cuh"

constexpr int WARPGROUP = 128, WARPGROUP_ROWS = 64;

// When a consumer starts a step's scores, in relation to the sums of the step before. The later ones need fewer
// registers.
typedef enum { BEFORE_SUMS, BEHIND_SUMS, AFTER_SUMS } score_order;

// Where the own rows stay. With one buffer, the next item's cannot come until this item's last scores are made.
typedef enum { ONE_BUFFER, TWO_BUFFERS, IN_REGISTERS } own_place;

template <class Tile, score_order ORDER, own_place OWN, bool TURNS, int REGISTERS = 232>
struct hopper_tile : Tile {
  static constexpr score_order order = ORDER;
  static constexpr own_place own = OWN;
  static constexpr bool takes_turns = TURNS;
  static constexpr int registers = REGISTERS;
  static constexpr int own_buffers = OWN == TWO_BUFFERS ? 2 : 1, consumers = Tile::warps * WARP / WARPGROUP;
};

// Their boxes have a tile's rows, or a step's. Own rows never mix, so those past an item's end may hold anything.
typedef struct {
  CUtensorMap own[2], other[2];
} row_maps;

// Being told of an item also means that its own rows have arrived.
template <class Tile>
struct hopper_memory {
  tile_memory<Tile> tiles;
  uint64_t item_full[Tile::own_buffers], item_empty[Tile::own_buffers];
  uint64_t stage_full[Tile::stages], stage_empty[Tile::stages];
  attention_item items[Tile::own_buffers];
  attention_span needed[Tile::own_buffers][Tile::consumers];  // within the item's others
  uint32_t claims[2];
};

// A step's rows past the item's others must be zeros. TMA makes them only at the tensor's end, and cp.async anywhere.
template <class Tile>
DEVICE bool comes_by_tma(const attention_pass &pass, const attention_item &item, attention_step step) {
  return step.first + Tile::step <= item.others.end || item.others.end == (int)pass.own[0].shape[1];
}
