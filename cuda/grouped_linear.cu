#include "common/groups.cuh"
#include "common/launch.cuh"
#include "common/runs.cuh"
#include "gemm/hopper.h"
#include "gemm/portable.h"

void grouped_gemm_cuda(const grouped_gemm_args *args, const fo_gpu *gpu) {
  if (args->y.shape[0] == 0 || args->y.shape[1] == 0) return;
  if (tries_hopper(gpu) && launch_on_hopper(*args, gpu)) return;
  launch_portable(*args, gpu);
}

void grouped_weight_gradient_cuda(const grouped_weight_gradient_args *args, const fo_gpu *gpu) {
  if (args->dweight.shape[0] == 0 || args->dweight.shape[1] == 0 || args->dweight.shape[2] == 0) return;
  if (tries_hopper(gpu) && launch_on_hopper(*args, gpu)) return;
  launch_portable(*args, gpu);
}

enum { THREADS = 512, WARPS = THREADS / WARP, BATCH = 4 };

// Adds every `step`-th row from `first` on. A batch of rows is loaded at once and summed in fp32; the totals are
// double, since a thread may have thousands of rows.
template <fo_dtype T, bool IN_PACKETS>
static __device__ __forceinline__ void add_rows(const grouped_bias_gradient_args &args, int64_t first, int64_t end,
                                                int step, int64_t column, double *totals) {
  int count = (int)fo_min(PACKET, args.dy.shape[1] - column);
  if (count <= 0) return;
  for (int64_t top = first; top < end; top += BATCH * step) {
    int64_t rows[BATCH];
    float scales[BATCH], values[BATCH][PACKET];
#pragma unroll
    for (int b = 0; b < BATCH; b++) {
      int64_t row = top + b * step;
      rows[b] = row < end ? fo_indexed_row(&args.dy, &args.gather, row) : -1;
      bool scaled = rows[b] >= 0 && fo_given(&args.scales);
      scales[b] = scaled ? ((const float *)args.scales.data)[row * args.scales.strides[0]] : 1.0f;
    }
    if constexpr (IN_PACKETS) {
      packet<T> loaded[BATCH] = {};
#pragma unroll
      for (int b = 0; b < BATCH; b++) {
        if (rows[b] >= 0) loaded[b] = load_packet<T>(args.dy.data, rows[b] * args.dy.strides[0] + column);
      }
#pragma unroll
      for (int b = 0; b < BATCH; b++) unpack(loaded[b], values[b]);
    } else {
#pragma unroll
      for (int b = 0; b < BATCH; b++) load_run<T>(args.dy, {rows[b], column, rows[b] < 0 ? 0 : count}, values[b]);
    }
#pragma unroll
    for (int i = 0; i < PACKET; i++) {
      float sum = 0.0f;
#pragma unroll
      for (int b = 0; b < BATCH; b++) sum = fmaf(scales[b], values[b][i], sum);
      totals[i] += sum;
    }
  }
}

// A block sums all of a group's rows for a strip of `across` packets, in a fixed order.
template <fo_dtype T, bool IN_PACKETS>
static __global__ void __launch_bounds__(THREADS)
    sum_group_rows(const __grid_constant__ grouped_bias_gradient_args args, int across, unsigned strips) {
  __shared__ double by_warp[WARPS][WARP * PACKET];
  await_previous_kernel();
  int64_t group = blockIdx.x / strips, strip = (int64_t)(blockIdx.x % strips) * across * PACKET;
  int64_t rows = fo_indexed_rows(&args.dy, &args.gather);
  bool valid = grouped_rows(args.offsets, rows) >= 0;
  double totals[PACKET] = {};
  if (valid) {
    add_rows<T, IN_PACKETS>(args, fo_group_end(&args.offsets, group - 1, rows) + threadIdx.x / across,
                            fo_group_end(&args.offsets, group, rows), THREADS / across,
                            strip + threadIdx.x % across * PACKET, totals);
  }
  int lane = threadIdx.x % WARP;
#pragma unroll
  for (int i = 0; i < PACKET; i++) {
    for (int distance = across; distance < WARP; distance *= 2) {
      totals[i] += __shfl_xor_sync(ALL_LANES, totals[i], distance);
    }
    if (lane < across) by_warp[threadIdx.x / WARP][lane * PACKET + i] = totals[i];
  }
  __syncthreads();
  int64_t column = strip + threadIdx.x;
  if ((int)threadIdx.x >= across * PACKET || column >= args.dbias.shape[1]) return;
  double total = 0;
  for (const auto &sums : by_warp) total += sums[threadIdx.x];
  fo_store(&args.dbias, fo_offset(&args.dbias, group, column), valid ? (float)total : NAN);
}

void grouped_bias_gradient_cuda(const grouped_bias_gradient_args *args, const fo_gpu *gpu) {
  int64_t groups = args->dbias.shape[0], packets = fo_ceil_div(args->dbias.shape[1], PACKET);
  if (groups == 0 || packets == 0) return;
  // Strips narrow, down to a memory sector, until there are blocks enough for the GPU.
  int across = WARP;
  while (across > 2 && groups * fo_ceil_div(packets, across) < gpu->multiprocessors) across /= 2;
  unsigned strips = (unsigned)fo_ceil_div(packets, across);
  auto kernel = in_packets(args->dy, 2) ? FOR_DTYPE(sum_group_rows, args->dy.dtype, true)
                                        : FOR_DTYPE(sum_group_rows, args->dy.dtype, false);
  launch_early(kernel, {(unsigned)groups * strips, THREADS}, gpu, *args, across, strips);
}
