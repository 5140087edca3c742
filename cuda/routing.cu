// The stable sort of slots by expert, for any strides and any GPU.
//
// Each warp owns a run of consecutive slots and a counter for each expert. Summed over lower experts, earlier blocks
// and earlier warps, the counts say where a warp's slots go. One block does that alone. Several need a launch before,
// in which each counts its slots for the others. Only integers are added atomically, so the order cannot show.
#include "ops/routing.h"

#include "common/assertion.cuh"
#include "common/divider.cuh"
#include "common/launch.cuh"
#include "common/warp.cuh"

constexpr int MOST_THREADS = 512;
constexpr int BATCH = 4, COUNT_BATCH = 16;  // the slots, and the other blocks' counts, that a lane loads at once
constexpr int SHARED_BYTES = 96 << 10;      // what every GPU from sm_80 on can give a block
static_assert(SHARED_BYTES >= 3 * FO_MOST_EXPERTS * sizeof(int32_t));

extern __shared__ int32_t counters[];

typedef struct {
  divider slots;  // of a token
  int64_t run;    // slots to a warp: a multiple of WARP
} sort_shape;

typedef struct {
  int64_t start, end;
} slot_range;

typedef struct {
  uint32_t number, token, slot;
  bool inside;
} slot_place;

static __device__ __forceinline__ slot_range run_of_warp(const route_args &args, const sort_shape &shape) {
  int64_t start = (blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP) * shape.run;
  return {start, fo_min(start + shape.run, args.token_of_row.shape[0])};
}

static __device__ __forceinline__ void clear_counters(int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) counters[i] = 0;
  __syncthreads();
}

// Lane l takes slots first + l, first + l + WARP and so on. Past the end it reads the last slot again, since loads
// behind branches would wait for each other.
static __device__ __forceinline__ slot_place place_in_batch(const sort_shape &shape, int64_t first, int64_t end,
                                                            int b) {
  int64_t i = first + b * WARP + threadIdx.x % WARP;
  uint32_t number = (uint32_t)fo_min(i, end - 1), token = number, slot = take_digit(&token, shape.slots);
  return {number, token, slot, i < end};
}

static __device__ __forceinline__ void load_experts(const route_args &args, const sort_shape &shape, int64_t first,
                                                    int64_t end, int32_t *experts) {
#pragma unroll
  for (int b = 0; b < BATCH; b++) {
    slot_place at = place_in_batch(shape, first, end, b);
    int32_t expert = expert_of_slot(&args, at.token, at.slot);
    experts[b] = at.inside ? expert : FO_REMOTE_SLOT;
  }
}

static __device__ __forceinline__ void count_run(const route_args &args, const sort_shape &shape, int32_t *counts) {
  slot_range run = run_of_warp(args, shape);
  for (int64_t first = run.start; first < run.end; first += BATCH * WARP) {
    int32_t experts[BATCH];
    load_experts(args, shape, first, run.end, experts);
#pragma unroll
    for (int32_t expert : experts) {
      if (expert >= 0) atomicAdd(&counts[expert], 1);
    }
  }
}

static __global__ void count_slots(const __grid_constant__ route_args args, sort_shape shape) {
  await_previous_kernel();
  int experts = (int)args.offsets.shape[0];
  clear_counters(experts);
  count_run(args, shape, counters);
  __syncthreads();
  for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) {
    *int32_at(&args.partials, slot_offset(&args.partials, blockIdx.x, expert)) = counters[expert];
  }
}

// Adds up each expert's slots in the other blocks, and in the earlier ones. Spare threads share an expert's blocks.
static __device__ __forceinline__ void sum_other_blocks(const route_args &args, int32_t *totals, int32_t *earlier) {
  unsigned experts = (unsigned)args.offsets.shape[0], shares = max(blockDim.x / experts, 1u);
  for (unsigned i = threadIdx.x; i < experts * shares; i += blockDim.x) {
    unsigned expert = i % experts;
    int32_t others = 0, before = 0;
    for (unsigned first = i / experts; first < gridDim.x; first += COUNT_BATCH * shares) {
#pragma unroll
      for (unsigned b = 0; b < COUNT_BATCH; b++) {
        unsigned block =
            first + b * shares < gridDim.x ? first + b * shares : blockIdx.x;  // this block's own count is left out
        int32_t count = *int32_at(&args.partials, slot_offset(&args.partials, block, expert));
        others += block != blockIdx.x ? count : 0;
        before += block < blockIdx.x ? count : 0;
      }
    }
    atomicAdd(&totals[expert], others);
    atomicAdd(&earlier[expert], before);
  }
}

// By one warp: turns each expert's total into its end row, and adds its first row to `earlier`.
static __device__ __forceinline__ void sum_lower_experts(int experts, int32_t *totals, int32_t *earlier) {
  int32_t carried = 0;
  for (int first = 0; first < experts; first += WARP) {
    int expert = first + threadIdx.x;
    int32_t own = expert < experts ? totals[expert] : 0, sum = sum_through_lane(own, threadIdx.x);
    if (expert < experts) {
      totals[expert] = carried + sum;
      earlier[expert] += carried + sum - own;
    }
    carried += __shfl_sync(ALL_LANES, sum, WARP - 1);
  }
}

// `starts` has the block's first row for each expert, and `taken` counts the rows before the warp's next.
// Returns the number of one of this lane's slots whose id is bad, or -1.
static __device__ __forceinline__ int32_t place_run(const route_args &args, const sort_shape &shape,
                                                    const int32_t *starts, int32_t *taken) {
  slot_range run = run_of_warp(args, shape);
  unsigned lane = threadIdx.x % WARP;
  int32_t bad = -1;
  for (int64_t first = run.start; first < run.end; first += BATCH * WARP) {
    int32_t experts[BATCH];
    slot_place at[BATCH];
    float weight[BATCH];
    load_experts(args, shape, first, run.end, experts);
#pragma unroll
    for (int b = 0; b < BATCH; b++) {
      at[b] = place_in_batch(shape, first, run.end, b);
      weight[b] = fo_load(&args.top_k_weights, slot_offset(&args.top_k_weights, at[b].token, at[b].slot));
    }
#pragma unroll
    for (int b = 0; b < BATCH; b++) {
      int32_t expert = experts[b];
      if (expert == FO_BAD_SLOT) bad = (int32_t)at[b].number;
      unsigned peers = __match_any_sync(ALL_LANES, expert), rank = __popc(peers & ((1u << lane) - 1));
      int32_t row = expert >= 0 ? starts[expert] + taken[expert] + rank : expert;
      __syncwarp();  // all have read the counter before its first lane moves it on
      if (expert >= 0 && rank == 0) taken[expert] += __popc(peers);
      __syncwarp();
      if (at[b].inside) *int32_at(&args.row_of_slot, slot_offset(&args.row_of_slot, at[b].token, at[b].slot)) = row;
      if (row >= 0 && row < args.token_of_row.shape[0]) describe_row(&args, row, at[b].token, at[b].number, weight[b]);
    }
  }
  return bad;
}

static __device__ __forceinline__ void fail_at_slot(const route_args &args, const sort_shape &shape, uint32_t number) {
  uint32_t token = number, slot = take_digit(&token, shape.slots);
  long long id = id_of_slot(&args, token, slot), experts = args.offsets.shape[0];
  FAIL_ASSERTION("moe_experts", "0 <= expert id <= experts", FO_BAD_EXPERT, (long long)token, (long long)slot, id,
                 experts, experts);
}

static __global__ void __launch_bounds__(MOST_THREADS)
    sort_slots(const __grid_constant__ route_args args, sort_shape shape) {
  await_previous_kernel();
  int experts = (int)args.offsets.shape[0], warps = blockDim.x / WARP;
  int32_t *totals = counters, *earlier = totals + experts, *by_warp = earlier + experts;
  int32_t *own = by_warp + threadIdx.x / WARP * experts;
  clear_counters((warps + 2) * experts);
  count_run(args, shape, own);
  if (gridDim.x > 1) sum_other_blocks(args, totals, earlier);
  __syncthreads();

  for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) {
    int32_t sum = 0;
    for (int warp = 0; warp < warps; warp++) {
      int32_t count = by_warp[warp * experts + expert];
      by_warp[warp * experts + expert] = sum;
      sum += count;
    }
    totals[expert] += sum;
  }
  __syncthreads();
  if (threadIdx.x < WARP) sum_lower_experts(experts, totals, earlier);
  __syncthreads();

  int32_t bad = place_run(args, shape, earlier, own);
  int64_t thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  for (int64_t expert = thread; expert < experts; expert += threads) {
    *int32_at(&args.offsets, expert * args.offsets.strides[0]) = totals[expert];
  }
  for (int64_t row = totals[experts - 1] + thread; row < args.token_of_row.shape[0]; row += threads) {
    describe_row(&args, row, -1, -1, 0.0f);
  }
  if (bad >= 0) fail_at_slot(args, shape, bad);
}

void route_cuda(const route_args *args, const fo_gpu *gpu) {
  int64_t rows = args->token_of_row.shape[0];
  size_t counter_bytes = args->offsets.shape[0] * sizeof(int32_t);
  int64_t warps = fo_min(MOST_THREADS / WARP, SHARED_BYTES / counter_bytes - 2);
  warps = fo_min(warps, fo_max(4, fo_ceil_div(rows, WARP)));
  int64_t blocks = fo_max(1, fo_min(args->partials.shape[0], fo_ceil_div(rows, warps * BATCH * WARP)));
  sort_shape shape = {divider_of(fo_max(1, args->top_k_index.shape[1])),
                      fo_ceil_div(rows, blocks * warps * WARP) * WARP};
  unsigned threads = (unsigned)(warps * WARP);
  if (blocks > 1) launch_early(count_slots, {(unsigned)blocks, threads, counter_bytes}, gpu, *args, shape);
  launch_early(sort_slots, {(unsigned)blocks, threads, (warps + 2) * counter_bytes}, gpu, *args, shape);
}
