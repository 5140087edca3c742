// How a pass is cut up for the tensor cores. An item is a tile of one head's own rows. It takes the other rows in
// steps.
//
// Tiles start with their document, and steps with the first row that the tile needs, so neither holds a row of another
// document.
#pragma once

#include "common/warp.cuh"
#include "ops/attention.h"

// A wide head's dk and dv do not fit in the registers together, and take a pass each.
typedef enum { FORWARD, QUERY_GRADIENT, KEY_VALUE_GRADIENT, KEY_GRADIENT, VALUE_GRADIENT } pass_kind;

constexpr int BOX_COLUMNS = 64, WARP_ROWS = 16, WIDEST_SLICE = 256;

// Heads are filled with zeros to these widths. Past WIDEST_SLICE, two warps take the same rows and divide the results.
template <pass_kind KIND, int QK_WIDTH, int V_WIDTH, int ROWS, int STEP, int STAGES>
struct attention_tile {
  static constexpr pass_kind kind = KIND;
  static constexpr int qk_width = QK_WIDTH, v_width = V_WIDTH, rows = ROWS, step = STEP, stages = STAGES;
  static constexpr int slices = QK_WIDTH > WIDEST_SLICE ? 2 : 1, warps = ROWS / WARP_ROWS * slices;
  static constexpr int qk_slice = QK_WIDTH / slices, v_slice = V_WIDTH / slices;
  static constexpr bool by_keys = KIND >= KEY_VALUE_GRADIENT;
  // Whether it makes out[0], for which it needs the scores' gradients, and whether out[1].
  static constexpr bool sums_gradients = KIND != FORWARD && KIND != VALUE_GRADIENT;
  static constexpr bool sums_weights = KIND != QUERY_GRADIENT && KIND != KEY_GRADIENT;
};

typedef struct {
  int sequence, head, first, rows;  // No rows means no work.
  attention_span others;
} attention_item;

// Only the GPU knows the documents' lengths. Document d has the slots from bounds[d] / rows + d on, which is at most
// one more than it needs.
FO_INLINE int slots_of(const attention_pass &pass, int rows) {
  int positions = (int)pass.own[0].shape[1];
  return fo_given(&pass.bounds) ? positions / rows + (int)pass.bounds.shape[0] - 1 : (positions + rows - 1) / rows;
}

FO_INLINE uint32_t items_of(const attention_pass &pass, int rows) {
  return (uint32_t)slots_of(pass, rows) * (uint32_t)(pass.own[0].shape[0] * pass.own[0].shape[2]);
}

DEVICE int bound_of(const attention_pass &pass, int document) {
  return attention_clamp(((const int32_t *)pass.bounds.data)[document * pass.bounds.strides[0]], 0,
                         pass.spans.shape[1]);
}

// The rows that own rows `first` to `last` need.
template <class Tile>
DEVICE attention_span others_of(const attention_pass &pass, int sequence, int first, int last) {
  return {attention_span_at(&pass.spans, sequence, first, Tile::by_keys).first,
          attention_span_at(&pass.spans, sequence, last, Tile::by_keys).end};
}

// Under a causal mask the longest items come first. Heads are the fastest digit, so that a group shares its keys in L2.
template <class Tile>
DEVICE attention_item item_at(const attention_pass &pass, uint32_t index) {
  uint32_t sequences = (uint32_t)pass.own[0].shape[0], heads = (uint32_t)pass.own[0].shape[2];
  attention_item item = {(int)(index / heads % sequences), (int)(index % heads)};
  int slot = (int)(index / heads / sequences), start = 0, end = (int)pass.own[0].shape[1];
  if (!Tile::by_keys) slot = slots_of(pass, Tile::rows) - 1 - slot;
  if (fo_given(&pass.bounds)) {
    int document = 0, after = (int)pass.bounds.shape[0] - 1;
    while (after - document > 1) {
      int middle = (document + after) / 2;
      if (bound_of(pass, middle) / Tile::rows + middle <= slot) {
        document = middle;
      } else {
        after = middle;
      }
    }
    start = bound_of(pass, document), end = bound_of(pass, document + 1);
    slot = max(0, slot - (start / Tile::rows + document));
  }
  item.first = attention_clamp(start + (int64_t)slot * Tile::rows, 0, end);
  item.rows = min(end - item.first, Tile::rows);
  if (item.rows > 0) item.others = others_of<Tile>(pass, item.sequence, item.first, item.first + item.rows - 1);
  return item;
}

// What `count` of the item's rows need, from `offset` on. Whatever the table holds, that is within what the item needs.
template <class Tile>
DEVICE attention_span others_of_part(const attention_pass &pass, const attention_item &item, int offset, int count) {
  if (offset >= item.rows) return {0, 0};
  attention_span part =
      others_of<Tile>(pass, item.sequence, item.first + offset, item.first + min(offset + count, item.rows) - 1);
  return {max(part.first, item.others.first), min(part.end, item.others.end)};
}

typedef struct {
  int turn, first;
} attention_step;

DEVICE attention_step first_step(const attention_item &item) {
  return {0, item.others.first};
}

DEVICE bool step_exists(const attention_item &item, attention_step step) {
  return step.first < item.others.end;
}

template <class Tile>
DEVICE attention_step next_step(const attention_pass &pass, attention_step step) {
  if (Tile::by_keys && step.turn + 1 < pass.group) return {step.turn + 1, step.first};
  return {0, step.first + Tile::step};
}

// Calls `launch(tile)` for each kernel that the pass needs. `Tiles` has a tile for each kind of pass at one width.
template <class Tiles, class Launch>
static void for_tiles_of(const attention_pass &pass, Launch launch) {
  if (!pass.backward) return launch(typename Tiles::forward());
  if (!pass.by_keys) return launch(typename Tiles::queries());
  if constexpr (Tiles::keys::kind == KEY_VALUE_GRADIENT) {
    launch(typename Tiles::keys());
  } else {
    if (fo_given(&pass.out[0])) launch(typename Tiles::keys());
    if (fo_given(&pass.out[1])) launch(typename Tiles::values());
  }
}
