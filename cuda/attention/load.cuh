// Brings an item's rows into shared memory by cp.async, which takes any strides and can zero the rows past a document's
// end.
#pragma once

#include "attention/tiles.cuh"
#include "common/async_copy.cuh"
#include "common/packet.cuh"

constexpr int BOX_ROW_BYTES = 2 * BOX_COLUMNS, BOX_ROW_PACKETS = BOX_COLUMNS / PACKET;

// A matrix is kept as boxes of BOX_COLUMNS columns, in the 128-byte swizzle, which suits both ldmatrix and wgmma.
template <int ROWS>
DEVICE int swizzled_offset(int row, int packet) {
  return (packet / BOX_ROW_PACKETS * ROWS + row) * BOX_ROW_BYTES + (packet % BOX_ROW_PACKETS ^ row % 8) * 16;
}

// Each matrix starts at a multiple of 1024 bytes.
template <class Tile>
struct tile_memory {
  char own[Tile::rows * 2 * (Tile::qk_width + (Tile::sums_gradients ? Tile::v_width : 0))];
  char other[Tile::stages][Tile::step * 2 * (Tile::qk_width + Tile::v_width)];
  float statistics[Tile::stages][2][Tile::by_keys ? Tile::step : 2];  // a step's log_sums and deltas

  // Where own[1] and other[1] start.
  static constexpr int second_own = Tile::rows * 2 * Tile::qk_width, second_other = Tile::step * 2 * Tile::qk_width;
};

// `count` rows come from `x`, and the others are zeros.
template <int ROWS, int WIDTH, int THREADS>
DEVICE void load_rows(char *to, const fo_tensor &x, int sequence, int head, int first, int count) {
  constexpr int at_once = THREADS / BOX_ROW_PACKETS;
  static_assert(at_once % 8 == 0, "a thread must keep its place in the swizzle");
  uint32_t thread = thread_read_again();
  int row = (int)(thread / BOX_ROW_PACKETS), packet = (int)(thread % BOX_ROW_PACKETS);
  uint32_t place = shared_address(to) + swizzled_offset<ROWS>(row, packet);
  const uint16_t *from = (const uint16_t *)x.data + attention_offset(&x, sequence, first + row, head) + packet * PACKET;
  int rows = count - row, columns = (int)x.shape[3] - packet * PACKET;
#pragma unroll
  for (int skipped = 0; skipped < ROWS; skipped += at_once, from += at_once * x.strides[1]) {
    if (skipped + at_once > ROWS && row >= ROWS - skipped) break;
#pragma unroll
    for (int box = 0; box < WIDTH / BOX_COLUMNS; box++) {
      copy_async_prefetching(place + (box * ROWS + skipped) * BOX_ROW_BYTES, from + box * BOX_COLUMNS,
                             skipped >= rows || box * BOX_COLUMNS >= columns);
    }
  }
}

// The block's first THREADS threads call these.
template <class Tile, int THREADS>
DEVICE void load_step_rows(const attention_pass &pass, const attention_item &item, attention_step step,
                           tile_memory<Tile> &memory, int stage) {
  int head = attention_other_head(&pass, item.head, step.turn), count = item.others.end - step.first;
  char *to = memory.other[stage];
  load_rows<Tile::step, Tile::qk_width, THREADS>(to, pass.other[0], item.sequence, head, step.first, count);
  load_rows<Tile::step, Tile::v_width, THREADS>(to + memory.second_other, pass.other[1], item.sequence, head,
                                                step.first, count);
}

template <class Tile, int THREADS>
DEVICE void load_step_statistics(const attention_pass &pass, const attention_item &item, attention_step step,
                                 tile_memory<Tile> &memory, int stage) {
  if constexpr (Tile::by_keys) {
    int head = attention_other_head(&pass, item.head, step.turn), count = item.others.end - step.first;
    static_assert(Tile::step <= THREADS);
    int row = (int)thread_read_again();
    if (row >= Tile::step) return;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      copy_word_async(shared_address(&memory.statistics[stage][i][row]),
                      attention_statistic(i ? &pass.deltas : &pass.log_sums, item.sequence, head, step.first + row),
                      row >= count);
    }
  }
}
