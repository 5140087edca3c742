// Attention on mma, for any GPU: a block for each item, whose warps load a step together and then multiply.
#include "attention/load.cuh"
#include "attention/passes.h"
#include "attention/rows.cuh"
#include "common/launch.cuh"
#include "common/mma.cuh"

// products = own other^T, for the 16 own rows from `offset` on.
template <fo_dtype T, class Tile, int WIDTH>
DEVICE void multiply_rows(const char *own, const char *other, int offset, float *products) {
  int lane = lane_id();
#pragma unroll
  for (int i = 0; i < Tile::step / 2; i++) products[i] = 0;
#pragma unroll 1
  for (int box = 0; box < WIDTH / BOX_COLUMNS; box++) {
#pragma unroll
    for (int packet = 0; packet < BOX_ROW_PACKETS; packet += 2) {
      uint32_t a[4], b[4];
      load_matrices<false>(own + swizzled_offset<Tile::rows>(offset + lane % 16, packet + lane / 16), a);
#pragma unroll
      for (int row = 0; row < Tile::step; row += 16) {
        const char *rows = other + row * BOX_ROW_BYTES;
        load_matrices<false>(rows + swizzled_offset<Tile::step>(lane / 16 * 8 + lane % 8, packet + lane / 8 % 2), b);
        multiply_fragments<T>(a, b, products + row / 2);
        multiply_fragments<T>(a, b + 2, products + row / 2 + 4);
      }
    }
    own += Tile::rows * BOX_ROW_BYTES, other += Tile::step * BOX_ROW_BYTES;
  }
}

// sums += factors other, for one slice of other's columns.
template <fo_dtype T, class Tile, int COLUMNS>
DEVICE void add_rows(const uint32_t *factors, const char *other, int slice, float *sums) {
  other += slice * COLUMNS * 2 * Tile::step;
#pragma unroll
  for (int row = 0; row < Tile::step; row += 16) {
#pragma unroll
    for (int column = 0; column < COLUMNS; column += 16) {
      const char *rows = other + (column / BOX_COLUMNS * Tile::step + row) * BOX_ROW_BYTES;
      uint32_t b[4];
      load_matrices<true>(
          rows + swizzled_offset<Tile::step>(lane_id() % 16, column % BOX_COLUMNS / PACKET + lane_id() / 16), b);
      multiply_fragments<T>(factors + row / 4, b, sums + column / 2);
      multiply_fragments<T>(factors + row / 4, b + 2, sums + column / 2 + 4);
    }
  }
}

template <fo_dtype T, class Tile>
DEVICE void take_step(const attention_pass &pass, attention_step step, const tile_memory<Tile> &memory, int stage,
                      int offset, int slice, own_rows<Tile> *rows) {
  const char *first = memory.other[stage], *second = first + memory.second_other;
  step_products<Tile> made;
  multiply_rows<T, Tile, Tile::qk_width>(memory.own, first, offset, made.scores);
  if constexpr (Tile::sums_gradients) {
    multiply_rows<T, Tile, Tile::v_width>(memory.own + memory.second_own, second, offset, made.gradients);
  }
  weigh<T>(pass, step, memory.statistics[stage], rows, &made);
  if (Tile::sums_weights) add_rows<T, Tile, Tile::v_slice>(made.packed_weights, second, slice, rows->by_weights);
  if (Tile::sums_gradients) add_rows<T, Tile, Tile::qk_slice>(made.packed_gradients, first, slice, rows->by_gradients);
}

template <fo_dtype T, class Tile>
static __global__ void __launch_bounds__(Tile::warps *WARP)
    portable_attention(const __grid_constant__ attention_pass pass) {
  static_assert(Tile::stages <= 2 && sizeof(tile_memory<Tile>) <= 99 << 10, "the least that a supported GPU has");
  constexpr int threads = Tile::warps * WARP;
  extern __shared__ __align__(1024) char shared_memory[];
  tile_memory<Tile> &memory = *(tile_memory<Tile> *)shared_memory;
  await_previous_kernel();
  attention_item item = item_at<Tile>(pass, blockIdx.x);
  if (item.rows == 0) return;
  attention_step step = first_step(item);
  if (step_exists(item, step)) {
    load_own<Tile, threads>(pass, item, memory);
    load_step<Tile, threads>(pass, item, step, memory, 0);
  }

  int warp = (int)threadIdx.x / WARP, offset = warp / Tile::slices * WARP_ROWS, slice = warp % Tile::slices;
  own_rows<Tile> rows;
  start_rows(pass, item, offset, &rows);
  attention_span needed = others_of_part<Tile>(pass, item, offset, WARP_ROWS);
  for (int stage = 0; step_exists(item, step); stage = (stage + 1) % Tile::stages) {
    attention_step next = next_step<Tile>(pass, item, step);
    wait_for_copies();
    __syncthreads();
    if (Tile::stages == 2 && step_exists(item, next)) load_step<Tile, threads>(pass, item, next, memory, 1 - stage);
    if (step_meets<Tile>(step, needed)) take_step<T>(pass, step, memory, stage, offset, slice, &rows);
    if (Tile::stages == 1 && step_exists(item, next)) {
      __syncthreads();
      load_step<Tile, threads>(pass, item, next, memory, 0);
    }
    step = next;
  }
  finish_rows<T>(pass, item, offset, slice, rows);
}

// Backward keeps two matrices of own rows, except for the values' gradient.
template <int WIDTH, int ROWS, int STEP, int BACKWARD_ROWS, int BACKWARD_STEP, int STAGES>
struct portable_tiles {
  static constexpr pass_kind by_keys = WIDTH <= 128 ? KEY_VALUE_GRADIENT : KEY_GRADIENT;
  using forward = attention_tile<FORWARD, WIDTH, WIDTH, ROWS, STEP, STAGES>;
  using queries = attention_tile<QUERY_GRADIENT, WIDTH, WIDTH, BACKWARD_ROWS, BACKWARD_STEP, STAGES>;
  using keys = attention_tile<by_keys, WIDTH, WIDTH, BACKWARD_ROWS, BACKWARD_STEP, STAGES>;
  using values = attention_tile<VALUE_GRADIENT, WIDTH, WIDTH, ROWS, STEP, STAGES>;
};

void attend_portably(const attention_pass &pass, const fo_gpu *gpu) {
  auto launch = [&](auto tile) {
    using Tile = decltype(tile);
    launch_early(pass.own[0].dtype == FO_BF16 ? portable_attention<FO_BF16, Tile> : portable_attention<FO_F16, Tile>,
                 {items_of(pass, Tile::rows), Tile::warps * WARP, sizeof(tile_memory<Tile>)}, gpu, pass);
  };
  int64_t width = fo_max(pass.other[0].shape[3], pass.other[1].shape[3]);
  if (width <= 64) return for_tiles_of<portable_tiles<64, 128, 64, 128, 64, 2>>(pass, launch);
  if (width <= 128) return for_tiles_of<portable_tiles<128, 128, 64, 128, 32, 2>>(pass, launch);
  if (width <= 256) return for_tiles_of<portable_tiles<256, 64, 32, 64, 16, 2>>(pass, launch);
  for_tiles_of<portable_tiles<512, 64, 16, 32, 16, 1>>(pass, launch);
}
