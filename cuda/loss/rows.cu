#include "loss/rows.h"

#include "common/assertion.cuh"
#include "common/launch.cuh"
#include "common/runs.cuh"

enum { THREADS = 256, ORDERING_THREADS = WARP * WARP };

// How many threads of the block before this one are `flagged`, and how many in all.
static __device__ __forceinline__ int flagged_before(bool flagged, int *by_warp, int *total) {
  int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  uint32_t flags = __ballot_sync(ALL_LANES, flagged);
  __syncthreads();  // the last call's readers are done
  if (lane == 0) by_warp[warp] = __popc(flags);
  __syncthreads();
  *total = __reduce_add_sync(ALL_LANES, by_warp[lane]);
  return __reduce_add_sync(ALL_LANES, lane < warp ? by_warp[lane] : 0) + __popc(flags & ((1u << lane) - 1));
}

static __global__ void __launch_bounds__(ORDERING_THREADS)
    put_counted_first(const __grid_constant__ fo_tensor labels, int64_t classes, int64_t ignore_index, int32_t *order,
                      int32_t *counts, int64_t chunk, const __grid_constant__ fo_token_results results) {
  __shared__ int by_warp[WARP];
  await_previous_kernel();
  int64_t tokens = labels.shape[0], counted = 0, placed = 0;
  auto counts_at = [&](int64_t token) { return token < tokens && fo_load_index(&labels, token) != ignore_index; };
  for (int64_t first = 0; first < tokens; first += ORDERING_THREADS) {
    counted += __syncthreads_count(counts_at(first + threadIdx.x));
  }
  for (int64_t index = threadIdx.x; index < fo_chunk_count(tokens, chunk); index += ORDERING_THREADS) {
    counts[index] = (int32_t)fo_max(0, fo_min(counted - index * chunk, chunk));
  }
  for (int64_t first = 0; first < tokens; first += ORDERING_THREADS) {
    int64_t token = first + threadIdx.x;
    bool own = counts_at(token);
    int found;
    int64_t before = placed + flagged_before(own, by_warp, &found);
    if (token < tokens) order[own ? before : counted + token - before] = (int32_t)token;
    if (token < tokens && !own) fo_store_token(&results, token, 0.0f, 0.0f, -1);
    placed += found;
  }
  assert_labels("linear_cross_entropy", labels, classes, ignore_index);
}

void order_tokens(const head_loss_args &args, const fo_gpu *gpu) {
  launch_early(put_counted_first, {1, ORDERING_THREADS}, gpu, args.labels, args.weight.shape[0], args.ignore_index,
               (int32_t *)args.order.data, (int32_t *)args.counts.data, args.factors.shape[0],
               fo_token_results{args.losses, args.entropy, args.predicted});
}

// Calls `work(row, column, count)` for each run of eight columns in so many rows from `first_row` on.
template <class Work>
static __device__ __forceinline__ void for_each_run(int64_t first_row, int64_t rows, int64_t columns, Work work) {
  int64_t runs = fo_ceil_div(columns, PACKET);
  for (int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x; i < rows * runs; i += (int64_t)gridDim.x * THREADS) {
    int64_t row = i / runs, column = (i - row * runs) * PACKET;
    work(first_row + row, column, (int)fo_min(PACKET, columns - column));
  }
}

template <class... Arguments>
static void launch_over_runs(void (*kernel)(fo_head_chunk, Arguments...), int64_t columns, const fo_gpu *gpu,
                             const fo_head_chunk &chunk, Arguments... arguments) {
  int64_t blocks = fo_ceil_div(chunk.factors.shape[0] * fo_ceil_div(columns, PACKET), THREADS);
  if (blocks == 0) return;
  launch_early(kernel, {(unsigned)fo_min(blocks, 64 * gpu->multiprocessors), THREADS}, gpu, chunk, arguments...);
}

// A kept chunk is the caller's, so neither its count nor its order is trusted.
static __device__ __forceinline__ int64_t counted_rows(const fo_head_chunk &chunk) {
  return fo_max(0, fo_min(*chunk.count, chunk.factors.shape[0]));
}

// Negative where it is no token.
static __device__ __forceinline__ int64_t token_of(const fo_head_chunk &chunk, int64_t row) {
  return chunk.order[row] < chunk.hidden.shape[0] ? chunk.order[row] : -1;
}

static __device__ __forceinline__ float scale_of(const fo_head_chunk &chunk, int64_t row) {
  int64_t token = token_of(chunk, row);
  return token < 0 ? NAN : chunk.row_scales[row] * fo_incoming_at(&chunk.late, token);
}

template <fo_dtype T>
static __global__ void __launch_bounds__(THREADS)
    gather_hidden(const __grid_constant__ fo_head_chunk chunk, bool scaled, bool whole) {
  await_previous_kernel();
  for_each_run(0, chunk.packed.shape[0], chunk.packed.shape[1], [&](int64_t row, int64_t column, int count) {
    float values[PACKET] = {}, scale = 1.0f;
    if (row < *chunk.count) {
      int64_t token = token_of(chunk, row);
      if (token >= 0) load_run<T>(chunk.hidden, {token, column, count, whole}, values);
      if (scaled) scale = scale_of(chunk, row);
    }
    for (float &value : values) value *= scale;
    store_run<T>(chunk.packed, {row, column, count, whole}, values);
  });
}

void pack_rows(const fo_head_chunk &chunk, bool scaled, const fo_gpu *gpu) {
  launch_over_runs(FOR_DTYPE(gather_hidden, chunk.hidden.dtype), chunk.hidden.shape[1], gpu, chunk, scaled,
                   in_packets(chunk.hidden, 2) && in_packets(chunk.packed, 2));
}

template <fo_dtype T>
static __global__ void __launch_bounds__(THREADS)
    scatter_dhidden(const __grid_constant__ fo_head_chunk chunk, int splits, bool whole) {
  await_previous_kernel();
  fo_tensor parts = {chunk.parts.data, FO_F32, 0, {}, {chunk.parts.shape[2], 1}};
  for_each_run(0, chunk.factors.shape[0], chunk.hidden.shape[1], [&](int64_t row, int64_t column, int count) {
    int64_t token = token_of(chunk, row);
    if (token < 0) return;
    float totals[PACKET] = {}, values[PACKET];
    if (row < *chunk.count) {
      if (splits == 0) load_run<T>(chunk.dhidden, {token, column, count, whole}, totals);
      for (int split = 0; split < splits; split++) {
        load_run<FO_F32>(parts, {split * chunk.parts.shape[1] + row, column, count, whole}, values);
        for (int i = 0; i < PACKET; i++) totals[i] += values[i];
      }
      float scale = scale_of(chunk, row);
      for (float &total : totals) total *= scale;
    }
    store_run<T>(chunk.dhidden, {token, column, count, whole}, totals);
  });
}

void combine_parts(const fo_head_chunk &chunk, int splits, const fo_gpu *gpu) {
  launch_over_runs(FOR_DTYPE(scatter_dhidden, chunk.dhidden.dtype), chunk.hidden.shape[1], gpu, chunk, splits,
                   in_packets(chunk.parts, 3) && in_packets(chunk.dhidden, 2));
}

template <fo_dtype T>
static __global__ void __launch_bounds__(THREADS)
    scale_by_token(const __grid_constant__ scale_directions_args args, bool whole) {
  await_previous_kernel();
  for_each_run(0, args.dhidden.shape[0], args.dhidden.shape[1], [&](int64_t token, int64_t column, int count) {
    float values[PACKET], scale = fo_direction_scale(&args, token);
    load_run<FO_F32>(args.directions, {token, column, count, whole}, values);
    for (float &value : values) value *= scale;
    store_run<T>(args.dhidden, {token, column, count, whole}, values);
  });
}

void scale_directions_cuda(const scale_directions_args *args, const fo_gpu *gpu) {
  int64_t runs = args->dhidden.shape[0] * fo_ceil_div(args->dhidden.shape[1], PACKET);
  if (runs == 0) return;
  launch_early(FOR_DTYPE(scale_by_token, args->dhidden.dtype), {looping_blocks(runs, THREADS), THREADS}, gpu, *args,
               in_packets(args->directions, 2) && in_packets(args->dhidden, 2));
}

// The padding lets every run of `factors` be a whole packet.
static bool factors_in_packets(const fo_head_chunk &chunk) {
  return (uintptr_t)chunk.factors.data % 16 == 0;
}

template <fo_dtype T>
static __global__ void __launch_bounds__(THREADS) clear_rest(const __grid_constant__ fo_head_chunk chunk, bool whole) {
  await_previous_kernel();
  const fo_tensor &factors = chunk.factors;
  float zeros[PACKET] = {};
  int64_t counted = counted_rows(chunk);
  for_each_run(counted, factors.shape[0] - counted, factors.shape[1], [&](int64_t row, int64_t column, int count) {
    store_run<T>(factors, {row, column, count, whole}, zeros);
  });
}

void clear_uncounted_factors(const fo_head_chunk &chunk, const fo_gpu *gpu) {
  launch_over_runs(FOR_DTYPE(clear_rest, chunk.factors.dtype), chunk.factors.shape[1], gpu, chunk,
                   factors_in_packets(chunk));
}

enum { STRIP_RUNS = 8, STRIP_COLUMNS = STRIP_RUNS * PACKET, STRIP_ROWS = THREADS / STRIP_RUNS };

// A block sums a strip of columns, in a fixed order.
template <fo_dtype T>
static __global__ void __launch_bounds__(THREADS) sum_strip(const __grid_constant__ fo_head_chunk chunk, bool whole) {
  __shared__ float by_row[STRIP_ROWS][STRIP_COLUMNS];
  await_previous_kernel();
  int own_row = threadIdx.x / STRIP_RUNS, own_column = threadIdx.x % STRIP_RUNS * PACKET;
  int64_t strip = (int64_t)blockIdx.x * STRIP_COLUMNS, room = chunk.factors.shape[1] - strip;
  int64_t counted = counted_rows(chunk);
  float totals[PACKET] = {}, lost[PACKET] = {}, values[PACKET];
#pragma unroll 4
  for (int64_t row = own_row; row < counted; row += STRIP_ROWS) {
    load_run<T>(chunk.factors, {row, strip + own_column, (int)fo_min(PACKET, room - own_column), whole}, values);
    float scale = scale_of(chunk, row);
    for (int i = 0; i < PACKET; i++) {  // Kahan's sum: a label's term dwarfs the many others.
      float term = fmaf(scale, values[i], lost[i]), total = totals[i] + term;
      lost[i] = isfinite(total) ? term - (total - totals[i]) : 0.0f, totals[i] = total;
    }
  }
  for (int i = 0; i < PACKET; i++) by_row[own_row][own_column + i] = totals[i];
  __syncthreads();
  if (threadIdx.x >= fo_min(STRIP_COLUMNS, room)) return;
  float *dbias = (float *)chunk.dbias.data + strip + threadIdx.x;
  double total = chunk.accumulate ? *dbias : 0.0;
  for (const auto &sums : by_row) total += sums[threadIdx.x];
  *dbias = (float)total;
}

void sum_factors_for_dbias(const fo_head_chunk &chunk, const fo_gpu *gpu) {
  unsigned strips = (unsigned)fo_ceil_div(chunk.factors.shape[1], STRIP_COLUMNS);
  launch_early(FOR_DTYPE(sum_strip, chunk.factors.dtype), {strips, THREADS}, gpu, chunk, factors_in_packets(chunk));
}
