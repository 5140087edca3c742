// A consumer's products. Each `start_` function commits one batch.
#pragma once

#include "attention/hopper/block.cuh"
#include "attention/rows.cuh"
#include "common/mma.cuh"
#include "sm90/wgmma.cuh"

// A consumer's slice of its 64 rows of own[0] or own[1], as the left operand.
template <class Tile, int WIDTH>
struct own_operand {
  uint32_t address, fragments[WIDTH / 4];
};

// `matrix` has all the tile's rows.
template <class Tile, int WIDTH>
DEVICE void find_operand(const char *matrix, int offset, int slice, own_operand<Tile, WIDTH> *own) {
  matrix += slice * WIDTH * 2 * Tile::rows;
  own->address = shared_address(matrix) + offset * BOX_ROW_BYTES;
  if constexpr (Tile::holds_own) {
    uint32_t thread = thread_read_again();
    int row = offset + (int)(thread % WARPGROUP / WARP * WARP_ROWS + thread % 16), half = (int)(thread % WARP / 16);
#pragma unroll
    for (int packet = 0; packet < WIDTH / PACKET; packet += 2) {
      load_matrices<false>(matrix + swizzled_offset<Tile::rows>(row, packet + half), own->fragments + 2 * packet);
    }
  }
}

template <fo_dtype T, bool ACCUMULATE, class Tile, int WIDTH>
DEVICE void multiply_packets(const own_operand<Tile, WIDTH> &own, uint32_t other, int packet, float *products) {
  uint64_t b = wgmma_descriptor(other) + swizzled_offset<Tile::step>(0, packet) / 16;
  if constexpr (Tile::holds_own) {
    wgmma_from_registers<T, Tile::step, true, ACCUMULATE>(products, own.fragments + 2 * packet, b);
  } else {
    uint64_t a = wgmma_descriptor(own.address) + swizzled_offset<Tile::rows>(0, packet) / 16;
    wgmma_16bit<T, Tile::step, true, true, ACCUMULATE>(products, a, b);
  }
}

// products = own other^T, over the same slice of both.
template <fo_dtype T, class Tile, int WIDTH>
DEVICE void start_multiplying(own_operand<Tile, WIDTH> *own, uint32_t other, int slice, float *products) {
  other += slice * WIDTH * 2 * Tile::step;
  // Or the compiler would keep every descriptor in registers from step to step.
  if (!Tile::holds_own) own->address = uniform((int)own->address);
  wgmma_begin<Tile::step>(products);
  multiply_packets<T, false>(*own, other, 0, products);
#pragma unroll
  for (int packet = 2; packet < WIDTH / PACKET; packet += 2) multiply_packets<T, true>(*own, other, packet, products);
  wgmma_commit();
}

// sums += factors other, for one slice of other's columns.
template <fo_dtype T, class Tile, int COLUMNS>
DEVICE void add_rows(const uint32_t *factors, uint32_t other, int slice, float *sums) {
  uint64_t b = wgmma_descriptor(other + slice * COLUMNS * 2 * Tile::step, Tile::step * BOX_ROW_BYTES);
#pragma unroll
  for (int row = 0; row < Tile::step; row += 16) {
    wgmma_from_registers<T, COLUMNS, false>(sums, factors + row / 4, b + row * BOX_ROW_BYTES / 16);
  }
}

template <class Tile>
DEVICE void wait_for_products(step_products<Tile> *made) {
  wgmma_wait<0>();
  fence_accumulators<Tile::step>(made->scores);
  if (Tile::sums_gradients) fence_accumulators<Tile::step>(made->gradients);
}

template <class Tile>
DEVICE void fence_sums(step_factors<Tile> *factors, own_rows<Tile> *rows) {
  if constexpr (Tile::sums_weights) {
    fence_operand<Tile::step>(factors->weights);
    fence_accumulators<Tile::v_slice>(rows->by_weights);
  }
  if constexpr (Tile::sums_gradients) {
    fence_operand<Tile::step>(factors->gradients);
    fence_accumulators<Tile::qk_slice>(rows->by_gradients);
  }
}

template <fo_dtype T, class Tile>
DEVICE void start_sums(uint32_t other, int slice, step_factors<Tile> *factors, own_rows<Tile> *rows) {
  uint32_t second = other + tile_memory<Tile>::second_other;
  fence_sums(factors, rows);
  wgmma_begin<0>(NULL);
  if (Tile::sums_weights) add_rows<T, Tile, Tile::v_slice>(factors->weights, second, slice, rows->by_weights);
  if (Tile::sums_gradients) add_rows<T, Tile, Tile::qk_slice>(factors->gradients, other, slice, rows->by_gradients);
  wgmma_commit();
}

// LATER batches have been started since.
template <int LATER, class Tile>
DEVICE void wait_for_sums(step_factors<Tile> *factors, own_rows<Tile> *rows) {
  wgmma_wait<LATER>();
  fence_sums(factors, rows);
}
