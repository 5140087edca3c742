// Attention on wgmma: a persistent kernel with one block on each SM. The first warpgroup loads, and each of the others
// takes 64 own rows. A consumer waits for its own products, so its softmax runs under those of the others.
#include "attention/load.cuh"
#include "attention/passes.h"
#include "attention/rows.cuh"
#include "common/launch.cuh"
#include "common/work_counter.h"

constexpr int WARPGROUP = 128, WARPGROUP_ROWS = 64;

// Being told of an item also means that its own rows have arrived.
template <class Tile>
struct hopper_memory {
  tile_memory<Tile> tiles;
  uint64_t item_full, item_empty, stage_full[Tile::stages], stage_empty[Tile::stages];
  attention_item item;
  uint32_t claims[2];
};

#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
#include "sm90/barrier.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

// The first item is the block's number. Every block claims once for each item that it takes, which leaves the counter
// at zero again.
DEVICE uint32_t claim_item(uint32_t index, uint32_t items, uint32_t *counter, uint32_t *slot) {
  if (!counter) return index + gridDim.x;
  if (threadIdx.x == 0) *slot = gridDim.x + atomicInc(counter, items - 1);
  sync_named_barrier<1, WARPGROUP>();
  return *slot;
}

template <class Tile>
DEVICE void produce_step(const attention_pass &pass, const attention_item &item, attention_step step,
                         hopper_memory<Tile> &memory, pipeline_state *at) {
  mbarrier_wait(shared_address(&memory.stage_empty[at->stage]), at->parity);
  load_step<Tile, WARPGROUP>(pass, item, step, memory.tiles, (int)at->stage);
  mbarrier_arrive_after_copies(shared_address(&memory.stage_full[at->stage]));
  advance<Tile::stages>(at);
}

template <class Tile>
DEVICE void produce_item(const attention_pass &pass, const attention_item &item, hopper_memory<Tile> &memory,
                         uint32_t *parity) {
  mbarrier_wait(shared_address(&memory.item_empty), *parity);
  *parity ^= 1;
  if (step_exists(item, first_step(item))) load_own<Tile, WARPGROUP>(pass, item, memory.tiles);
  if (threadIdx.x == 0) memory.item = item;
  mbarrier_arrive_as_warp(shared_address(&memory.item_full));
  mbarrier_arrive_after_copies(shared_address(&memory.item_full));
}

template <class Tile>
DEVICE void run_producer(const attention_pass &pass, uint32_t *counter, hopper_memory<Tile> &memory) {
  pipeline_state at = {0, 1};
  uint32_t item_parity = 1, items = items_of(pass, Tile::rows);
  for (uint32_t index = blockIdx.x, slot = 0; index < items; slot ^= 1) {
    attention_item item = item_at<Tile>(pass, index);
    // The first step goes before the own rows, whose room the consumers give up later.
    attention_step step = first_step(item);
    bool announced = item.rows == 0;
#pragma unroll 1
    do {
      if (step_exists(item, step)) {
        produce_step(pass, item, step, memory, &at);
        step = next_step<Tile>(pass, item, step);
      }
      if (!announced) produce_item(pass, item, memory, &item_parity);
      announced = true;
    } while (step_exists(item, step));
    index = claim_item(index, items, counter, &memory.claims[slot]);
  }
  produce_item(pass, {}, memory, &item_parity);  // which ends the consumers
  wait_for_copies();
}

// Starts products = own other^T.
template <fo_dtype T, class Tile, int WIDTH>
DEVICE void multiply_rows(uint32_t own, uint32_t other, float *products) {
  uint64_t a = wgmma_descriptor(own), b = wgmma_descriptor(other);
  wgmma_16bit<T, Tile::step, true, true, false>(products, a, b);
#pragma unroll
  for (int packet = 2; packet < WIDTH / PACKET; packet += 2) {
    wgmma_16bit<T, Tile::step, true, true>(products, a + swizzled_offset<Tile::rows>(0, packet) / 16,
                                           b + swizzled_offset<Tile::step>(0, packet) / 16);
  }
}

// Starts sums += factors other, for one slice of other's columns.
template <fo_dtype T, class Tile, int COLUMNS>
DEVICE void add_rows(const uint32_t *factors, uint32_t other, int slice, float *sums) {
  uint64_t b = wgmma_descriptor(other + slice * COLUMNS * 2 * Tile::step, Tile::step * BOX_ROW_BYTES);
#pragma unroll
  for (int row = 0; row < Tile::step; row += 16) {
    wgmma_from_registers<T, COLUMNS>(sums, factors + row / 4, b + row * BOX_ROW_BYTES / 16);
  }
}

template <fo_dtype T, class Tile>
DEVICE void make_scores(const tile_memory<Tile> &tiles, uint32_t other, int offset, step_products<Tile> *made) {
  uint32_t own = shared_address(tiles.own) + offset * BOX_ROW_BYTES;
  if (Tile::sums_gradients) fence_accumulators<Tile::step>(made->gradients);
  wgmma_begin<Tile::step>(made->scores);
  multiply_rows<T, Tile, Tile::qk_width>(own, other, made->scores);
  if constexpr (Tile::sums_gradients) {
    multiply_rows<T, Tile, Tile::v_width>(own + tiles.second_own, other + tiles.second_other, made->gradients);
  }
  wgmma_commit_and_wait<Tile::step>(made->scores);
  if (Tile::sums_gradients) fence_accumulators<Tile::step>(made->gradients);
}

template <class Tile>
DEVICE void fence_sums(step_products<Tile> *made, own_rows<Tile> *rows) {
  if constexpr (Tile::sums_weights) {
    fence_operand<Tile::step>(made->packed_weights);
    fence_accumulators<Tile::v_slice>(rows->by_weights);
  }
  if constexpr (Tile::sums_gradients) {
    fence_operand<Tile::step>(made->packed_gradients);
    fence_accumulators<Tile::qk_slice>(rows->by_gradients);
  }
}

template <fo_dtype T, class Tile>
DEVICE void add_step(uint32_t other, int slice, step_products<Tile> *made, own_rows<Tile> *rows) {
  uint32_t second = other + tile_memory<Tile>::second_other;
  fence_sums(made, rows);
  wgmma_begin<0>(NULL);
  if (Tile::sums_weights) add_rows<T, Tile, Tile::v_slice>(made->packed_weights, second, slice, rows->by_weights);
  if (Tile::sums_gradients) add_rows<T, Tile, Tile::qk_slice>(made->packed_gradients, other, slice, rows->by_gradients);
  wgmma_commit_and_wait<0>(NULL);
  fence_sums(made, rows);
}

DEVICE attention_span uniform(attention_span span) {
  return {uniform(span.first), uniform(span.end)};
}

template <fo_dtype T, class Tile>
DEVICE void run_consumer(const attention_pass &pass, hopper_memory<Tile> &memory, int consumer) {
  int offset = consumer / Tile::slices * WARPGROUP_ROWS, slice = consumer % Tile::slices;
  int warp_offset = offset + (int)threadIdx.x % WARPGROUP / WARP * WARP_ROWS;
  pipeline_state at = {0, 0};
  for (uint32_t item_parity = 0;; item_parity ^= 1) {
    mbarrier_wait(shared_address(&memory.item_full), item_parity);
    attention_item item = memory.item;
    item.rows = uniform(item.rows), item.others = uniform(item.others);
    if (item.rows == 0) return;
    own_rows<Tile> rows;
    start_rows(pass, item, warp_offset, &rows);
    attention_span needed = uniform(others_of_part<Tile>(pass, item, offset, WARPGROUP_ROWS));
    attention_step step = first_step(item);
    if (!step_exists(item, step)) mbarrier_arrive_as_warp(shared_address(&memory.item_empty));
#pragma unroll 1
    while (step_exists(item, step)) {
      attention_step next = next_step<Tile>(pass, item, step);
      mbarrier_wait(shared_address(&memory.stage_full[at.stage]), at.parity);
      if (step_meets<Tile>(step, needed)) {
        uint32_t other = shared_address(memory.tiles.other[at.stage]);
        step_products<Tile> made;
        fence_proxy_async();
        make_scores<T>(memory.tiles, other, offset, &made);
        if (!step_exists(item, next)) mbarrier_arrive_as_warp(shared_address(&memory.item_empty));
        weigh<T>(pass, step, memory.tiles.statistics[at.stage], &rows, &made);
        add_step<T>(other, slice, &made, &rows);
      } else if (!step_exists(item, next)) {
        mbarrier_arrive_as_warp(shared_address(&memory.item_empty));
      }
      mbarrier_arrive_as_warp(shared_address(&memory.stage_empty[at.stage]));
      advance<Tile::stages>(&at);
      step = next;
    }
    finish_rows<T>(pass, item, warp_offset, slice, rows);
  }
}

template <fo_dtype T, class Tile>
DEVICE void run_block(const attention_pass &pass, uint32_t *counter) {
  extern __shared__ __align__(1024) char shared_memory[];  // the swizzle repeats every 1024 bytes
  hopper_memory<Tile> &memory = *(hopper_memory<Tile> *)shared_memory;
  if (threadIdx.x < Tile::stages) {
    mbarrier_init(shared_address(&memory.stage_full[threadIdx.x]), WARPGROUP);
    mbarrier_init(shared_address(&memory.stage_empty[threadIdx.x]), Tile::warps);
  }
  if (threadIdx.x == 0) {
    mbarrier_init(shared_address(&memory.item_full), WARPGROUP + WARPGROUP / WARP);
    mbarrier_init(shared_address(&memory.item_empty), Tile::warps);
  }
  __syncthreads();
  await_previous_kernel();
  constexpr bool three_consumers = Tile::warps * WARP == 3 * WARPGROUP;
  int warpgroup = uniform((int)threadIdx.x / WARPGROUP);
  if (warpgroup == 0) {
    shrink_registers<(three_consumers ? 32 : 40)>();
    run_producer(pass, counter, memory);
  } else {
    grow_registers<(three_consumers ? 160 : 232)>();
    run_consumer<T>(pass, memory, warpgroup - 1);
  }
}
#endif

template <fo_dtype T, class Tile>
static __global__ void __launch_bounds__(WARPGROUP + Tile::warps * WARP, 1)
    hopper_attention([[maybe_unused]] const __grid_constant__ attention_pass pass, [[maybe_unused]] uint32_t *counter) {
  static_assert(Tile::rows % WARPGROUP_ROWS == 0 && sizeof(hopper_memory<Tile>) <= 227 << 10);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  run_block<T, Tile>(pass, counter);
#endif
}

// After the widths come a tile's rows, a step's rows and the stages.
struct tiles_of_64 {
  using forward = attention_tile<FORWARD, 64, 64, 192, 128, 4>;
  using queries = attention_tile<QUERY_GRADIENT, 64, 64, 192, 64, 6>;
  using keys = attention_tile<KEY_VALUE_GRADIENT, 64, 64, 128, 96, 4>;
};

struct tiles_of_128 {
  using forward = attention_tile<FORWARD, 128, 128, 128, 128, 3>;
  using queries = attention_tile<QUERY_GRADIENT, 128, 128, 128, 96, 3>;
  using keys = attention_tile<KEY_VALUE_GRADIENT, 128, 128, 128, 64, 4>;
};

struct tiles_of_192 {
  using forward = attention_tile<FORWARD, 192, 128, 128, 64, 4>;
  using queries = attention_tile<QUERY_GRADIENT, 192, 128, 128, 64, 3>;
  using keys = attention_tile<KEY_VALUE_GRADIENT, 192, 128, 128, 32, 6>;
};

struct tiles_of_256 {
  using forward = attention_tile<FORWARD, 256, 256, 128, 48, 3>;
  using queries = attention_tile<QUERY_GRADIENT, 256, 256, 128, 32, 3>;
  using keys = attention_tile<KEY_GRADIENT, 256, 256, 128, 32, 3>;
  using values = attention_tile<VALUE_GRADIENT, 256, 256, 128, 48, 3>;
};

struct tiles_of_512 {
  using forward = attention_tile<FORWARD, 512, 512, 64, 32, 2>;
  using queries = attention_tile<QUERY_GRADIENT, 512, 512, 64, 16, 3>;
  using keys = attention_tile<KEY_GRADIENT, 512, 512, 64, 16, 3>;
  using values = attention_tile<VALUE_GRADIENT, 512, 512, 64, 32, 2>;
};

void attend_on_hopper(const attention_pass &pass, const fo_gpu *gpu) {
  auto launch = [&](auto tile) {
    using Tile = decltype(tile);
    uint32_t items = items_of(pass, Tile::rows), blocks = (uint32_t)fo_min(items, gpu->multiprocessors);
    launch_early(pass.own[0].dtype == FO_BF16 ? hopper_attention<FO_BF16, Tile> : hopper_attention<FO_F16, Tile>,
                 {blocks, WARPGROUP + Tile::warps * WARP, sizeof(hopper_memory<Tile>)}, gpu, pass,
                 items > blocks ? work_counter_for(gpu) : NULL);
  };
  int64_t v_width = pass.other[1].shape[3], width = fo_max(pass.other[0].shape[3], v_width);
  if (width <= 64) return for_tiles_of<tiles_of_64>(pass, launch);
  if (width <= 128) return for_tiles_of<tiles_of_128>(pass, launch);
  if (width <= 192 && v_width <= 128) return for_tiles_of<tiles_of_192>(pass, launch);
  if (width <= 256) return for_tiles_of<tiles_of_256>(pass, launch);
  for_tiles_of<tiles_of_512>(pass, launch);
}
