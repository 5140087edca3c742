// Attention on mma, for any GPU: a block for each item, whose warps load a step together and then multiply.
#pragma once

#include "attention/load.cuh"
#include "attention/rows.cuh"
#include "common/launch.cuh"
#include "common/mma.cuh"

// A warp takes BANDS bands of 16 own rows, which share each fragment that it reads of the others. BLOCKS is how many
// blocks an SM's registers must hold.
template <class Tile, int BANDS, int BLOCKS>
struct portable_tile : Tile {
  static constexpr int bands = BANDS, blocks = BLOCKS, threads = Tile::warps / BANDS * WARP;
};

// products = own other^T, for the own rows from `offset` on.
template <fo_dtype T, class Tile, int WIDTH, class Products>
DEVICE void multiply_rows(const char *own, const char *other, int offset, Products products_of) {
  int lane = lane_id();
#pragma unroll
  for (int i = 0; i < Tile::bands * Tile::step / 2; i++) products_of(i % Tile::bands)[i / Tile::bands] = 0;
  [[maybe_unused]] constexpr int unrolled = WIDTH <= 128 ? 2 : 1;  // Wider heads would spill.
#pragma unroll unrolled
  for (int box = 0; box < WIDTH / BOX_COLUMNS; box++) {
#pragma unroll
    for (int packet = 0; packet < BOX_ROW_PACKETS; packet += 2) {
      uint32_t a[Tile::bands][4], b[4];
#pragma unroll
      for (int band = 0; band < Tile::bands; band++) {
        const char *rows = own + (offset + band * WARP_ROWS) * BOX_ROW_BYTES;
        load_matrices<false>(rows + swizzled_offset<Tile::rows>(lane % 16, packet + lane / 16), a[band]);
      }
#pragma unroll
      for (int row = 0; row < Tile::step; row += 16) {
        const char *rows = other + row * BOX_ROW_BYTES;
        load_matrices<false>(rows + swizzled_offset<Tile::step>(lane / 16 * 8 + lane % 8, packet + lane / 8 % 2), b);
#pragma unroll
        for (int band = 0; band < Tile::bands; band++) {
          multiply_fragments<T>(a[band], b, products_of(band) + row / 2);
          multiply_fragments<T>(a[band], b + 2, products_of(band) + row / 2 + 4);
        }
      }
    }
    own += Tile::rows * BOX_ROW_BYTES, other += Tile::step * BOX_ROW_BYTES;
  }
}

// sums += factors other, for one slice of other's columns.
template <fo_dtype T, class Tile, int COLUMNS, class Factors, class Sums>
DEVICE void add_rows(Factors factors_of, const char *other, int slice, Sums sums_of) {
  other += slice * COLUMNS * 2 * Tile::step;
#pragma unroll
  for (int row = 0; row < Tile::step; row += 16) {
#pragma unroll
    for (int column = 0; column < COLUMNS; column += 16) {
      const char *rows = other + (column / BOX_COLUMNS * Tile::step + row) * BOX_ROW_BYTES;
      uint32_t b[4];
      load_matrices<true>(
          rows + swizzled_offset<Tile::step>(lane_id() % 16, column % BOX_COLUMNS / PACKET + lane_id() / 16), b);
#pragma unroll
      for (int band = 0; band < Tile::bands; band++) {
        multiply_fragments<T>(factors_of(band) + row / 4, b, sums_of(band) + column / 2);
        multiply_fragments<T>(factors_of(band) + row / 4, b + 2, sums_of(band) + column / 2 + 4);
      }
    }
  }
}

#define OF_BAND(array, member) [&](int band) { return (array)[band].member; }

template <fo_dtype T, class Tile>
DEVICE void take_step(const attention_pass &pass, attention_step step, const tile_memory<Tile> &memory, int stage,
                      int offset, int slice, own_rows<Tile> *rows) {
  const char *own = memory.own, *first = memory.other[stage], *second = first + memory.second_other;
  step_products<Tile> made[Tile::bands];
  step_factors<Tile> factors[Tile::bands];
  multiply_rows<T, Tile, Tile::qk_width>(own, first, offset, OF_BAND(made, scores));
  if constexpr (Tile::sums_gradients) {
    multiply_rows<T, Tile, Tile::v_width>(own + memory.second_own, second, offset, OF_BAND(made, gradients));
  }
#pragma unroll
  for (int band = 0; band < Tile::bands; band++) {
    weigh<T>(pass, step, memory.statistics[stage], &rows[band], &made[band], &factors[band]);
  }
  if constexpr (Tile::sums_weights) {
    add_rows<T, Tile, Tile::v_slice>(OF_BAND(factors, weights), second, slice, OF_BAND(rows, by_weights));
  }
  if constexpr (Tile::sums_gradients) {
    add_rows<T, Tile, Tile::qk_slice>(OF_BAND(factors, gradients), first, slice, OF_BAND(rows, by_gradients));
  }
}

template <class Tile>
DEVICE void load_own(const attention_pass &pass, const attention_item &item, tile_memory<Tile> &memory) {
  load_rows<Tile::rows, Tile::qk_width, Tile::threads>(memory.own, pass.own[0], item.sequence, item.head, item.first,
                                                       item.rows);
  if constexpr (Tile::sums_gradients) {
    load_rows<Tile::rows, Tile::v_width, Tile::threads>(memory.own + memory.second_own, pass.own[1], item.sequence,
                                                        item.head, item.first, item.rows);
  }
}

template <class Tile>
DEVICE void load_step(const attention_pass &pass, const attention_item &item, attention_step step,
                      tile_memory<Tile> &memory, int stage) {
  load_step_rows<Tile, Tile::threads>(pass, item, step, memory, stage);
  load_step_statistics<Tile, Tile::threads>(pass, item, step, memory, stage);
}

template <fo_dtype T, class Tile>
static __global__ void __launch_bounds__(Tile::threads, Tile::blocks)
    portable_attention(const __grid_constant__ attention_pass pass) {
  static_assert(Tile::stages <= 2 && sizeof(tile_memory<Tile>) <= 99 << 10, "the least that a supported GPU has");
  extern __shared__ __align__(1024) char shared_memory[];
  tile_memory<Tile> &memory = *(tile_memory<Tile> *)shared_memory;
  await_previous_kernel();
  attention_item item = item_at<Tile>(pass, blockIdx.x);
  if (item.rows == 0) return;
  attention_step step = first_step(item);
  if (step_exists(item, step)) {
    load_own(pass, item, memory);
    load_step(pass, item, step, memory, 0);
  }

  constexpr int warp_rows = Tile::bands * WARP_ROWS;
  int warp = (int)threadIdx.x / WARP, offset = warp / Tile::slices * warp_rows, slice = warp % Tile::slices;
  own_rows<Tile> rows[Tile::bands];
#pragma unroll
  for (int band = 0; band < Tile::bands; band++) start_rows(pass, item, offset + band * WARP_ROWS, &rows[band]);
  attention_span needed = others_of_part<Tile>(pass, item, offset, warp_rows);
  for (int stage = 0; step_exists(item, step); stage = (stage + 1) % Tile::stages) {
    attention_step next = next_step<Tile>(pass, step);
    wait_for_copies();
    __syncthreads();
    if (Tile::stages == 2 && step_exists(item, next)) load_step(pass, item, next, memory, 1 - stage);
    if (step.first < needed.end && step.first + Tile::step > needed.first) {
      take_step<T>(pass, step, memory, stage, offset, slice, rows);
    }
    if (Tile::stages == 1 && step_exists(item, next)) {
      __syncthreads();
      load_step(pass, item, next, memory, 0);
    }
    step = next;
  }
#pragma unroll
  for (int band = 0; band < Tile::bands; band++)
    finish_rows<T>(pass, item, offset + band * WARP_ROWS, slice, rows[band]);
}

template <fo_dtype T, class Tile>
static void launch_portably(const attention_pass &pass, const fo_gpu *gpu) {
  launch_early(portable_attention<T, Tile>, {items_of(pass, Tile::rows), Tile::threads, sizeof(tile_memory<Tile>)}, gpu,
               pass);
}
