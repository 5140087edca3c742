// Each thread makes one walk of ops/causal_conv1d_walk.h, and a block's threads take neighbouring channels.
#include "common/assertion.cuh"
#include "common/launch.cuh"
#include "common/warp.cuh"
#include "ops/causal_conv1d_walk.h"

constexpr int THREADS = 128, WIDE_THREADS = 512, ANY_TAPS = 0, SUM_WARPS = 8;

// With DENSE as FO_ABSENT it takes any dtype and strides. Otherwise a thread keeps 64 bytes in flight.
template <fo_dtype DENSE, int TAPS, bool BACKWARD>
static __global__ void __launch_bounds__(BACKWARD &&TAPS != ANY_TAPS ? WIDE_THREADS : THREADS, TAPS == ANY_TAPS ? 2
                                                                                               : BACKWARD       ? 1
                                                                                                                : 5)
    convolve(const __grid_constant__ conv_problem problem, unsigned blocks_per_run) {
  constexpr int AHEAD = DENSE == FO_ABSENT ? 1 : CONV_MOST_AHEAD / (DENSE == FO_F32 ? 2 : 1) / (BACKWARD ? 2 : 1);
  await_previous_kernel();
  int64_t channel = ((int64_t)(blockIdx.x % blocks_per_run) * blockDim.x + threadIdx.x) * CONV_LANES;
  if (channel >= problem.x.shape[2]) return;
  conv_form form = {DENSE, TAPS == ANY_TAPS ? (int)problem.weight.shape[1] : TAPS, AHEAD};
  conv_walk(form, BACKWARD, &problem, (int)(blockIdx.x / blocks_per_run), channel);
}

// A block takes one of the sums for a warp's width of channels, and its warps share out the runs.
static __global__ void __launch_bounds__(WARP *SUM_WARPS) add_up_runs(const __grid_constant__ conv_problem problem) {
  __shared__ double totals[SUM_WARPS][WARP];
  await_previous_kernel();
  int64_t channel = (int64_t)blockIdx.x * WARP + threadIdx.x;
  int runs = channel < problem.x.shape[2] ? problem.runs : 0;
  double total = 0;
#pragma unroll 8
  for (int run = threadIdx.y; run < runs; run += SUM_WARPS) total += *conv_partial(&problem, run, blockIdx.y, channel);
  totals[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y > 0 || runs == 0) return;
  for (int warp = 1; warp < SUM_WARPS; warp++) total += totals[warp][threadIdx.x];
  conv_store_gradient(&problem, blockIdx.y, channel, (float)total);
}

static __global__ void __launch_bounds__(THREADS)
    assert_boundaries(const __grid_constant__ fo_tensor cu_seqlens, int tokens) {
  await_previous_kernel();
  int64_t bad = -1, step = (int64_t)gridDim.x * THREADS;
  for (int64_t index = (int64_t)blockIdx.x * THREADS + threadIdx.x; index < cu_seqlens.shape[0]; index += step) {
    if (!fo_boundary_is_valid(&cu_seqlens, index, tokens)) bad = index;
  }
  if (bad < 0) return;
  FAIL_ASSERTION("causal_conv1d", "0 == cu_seqlens[0] <= cu_seqlens[i - 1] <= cu_seqlens[i] <= tokens", FO_BAD_BOUNDARY,
                 (long long)bad, (long long)fo_load_index(&cu_seqlens, bad), (long long)tokens);
}

// See `conv_form`. True of an absent tensor.
static bool is_dense(const fo_tensor &x) {
  if (!fo_given(&x)) return true;
  bool is_even = x.shape[0] == 1 || x.strides[0] == x.shape[1] * x.strides[1];
  bool is_near = x.strides[1] >= 0 && x.strides[1] < 1 << 30;
  return is_even && is_near && x.strides[2] == 1 && x.shape[2] % CONV_LANES == 0 && x.strides[1] % CONV_LANES == 0 &&
         (uintptr_t)x.data % (CONV_LANES * fo_item_size(x.dtype)) == 0;
}

template <bool BACKWARD>
static void launch_walks(const conv_problem &problem, const fo_gpu *gpu) {
  if (int64_t boundaries = problem.cu_seqlens.shape[0]; boundaries > 0) {
    launch_early(assert_boundaries, {looping_blocks(boundaries, THREADS), THREADS}, gpu, problem.cu_seqlens,
                 problem.tokens);
  }
  int64_t channels = problem.x.shape[2], taps = problem.weight.shape[1];
  if (channels == 0 || problem.runs == 0) return;
  auto kernel = convolve<FO_ABSENT, ANY_TAPS, BACKWARD>;
  unsigned threads = THREADS;
  if (!gpu->portable && is_dense(problem.x) && is_dense(problem.dy) && is_dense(problem.out)) {
    kernel = taps == 4   ? FOR_DTYPE(convolve, problem.x.dtype, 4, BACKWARD)
             : taps == 3 ? FOR_DTYPE(convolve, problem.x.dtype, 3, BACKWARD)
                         : FOR_DTYPE(convolve, problem.x.dtype, ANY_TAPS, BACKWARD);
    // Backward's long runs drift apart, and memory is faster when a wide block reads much of a row at once.
    if (BACKWARD && (taps == 3 || taps == 4) && channels % (WIDE_THREADS * CONV_LANES) == 0) threads = WIDE_THREADS;
  }
  unsigned blocks_per_run = (unsigned)fo_ceil_div(channels, threads * CONV_LANES);
  launch_early(kernel, {blocks_per_run * problem.runs, threads}, gpu, problem, blocks_per_run);
}

void causal_conv1d_forward_cuda(const causal_conv1d_forward_args *args, const fo_gpu *gpu) {
  launch_walks<false>(conv_forward_problem(args), gpu);
}

void causal_conv1d_backward_cuda(const causal_conv1d_backward_args *args, const fo_gpu *gpu) {
  conv_problem problem = conv_backward_problem(args);
  launch_walks<true>(problem, gpu);
  dim3 blocks((unsigned)fo_ceil_div(args->partials.shape[2], WARP), (unsigned)args->partials.shape[1]);
  if (blocks.x > 0) launch_early(add_up_runs, {blocks, dim3(WARP, SUM_WARPS)}, gpu, problem);
}
