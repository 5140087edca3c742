#include "ops/gradient_norm.h"

#include "common/launch.cuh"
#include "common/ragged.cuh"

enum { THREADS = 256, TOTAL_THREADS = 1024 };
enum { JOBS_A_LAUNCH = 144 };  // which fit in the 4 KiB of a kernel's parameters

constexpr int STRIDE = (int)THREADS * PACKET;

typedef struct {
  const void *gradient;
  float *sums;
  int64_t values;
} squares_job;

typedef struct {
  squares_job jobs[JOBS_A_LAUNCH];
  uint32_t starts[JOBS_A_LAUNCH + 1];
  int count;
} squares_jobs;

static_assert(sizeof(squares_jobs) <= 4096 && FO_SQUARES_RUN % STRIDE == 0);

// Thread 0 gets the sum. The whole block calls this, once.
DEVICE double sum_of_block(double value) {
  __shared__ double by_warp[WARP];
  value = sum_of_lanes<WARP>(value);
  if (lane_id() == 0) by_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  if (threadIdx.x >= WARP) return 0.0;
  return sum_of_lanes<WARP>(threadIdx.x < blockDim.x / WARP ? by_warp[threadIdx.x] : 0.0);
}

template <fo_dtype T>
DEVICE void add_squares(const void *gradient, piece at, float *sums) {
  packet<T> loaded = load_piece<T, PACKET>(gradient, at);
#pragma unroll
  for (int i = 0; i < PACKET; i++) sums[i] = __fmaf_rn(element(loaded, i), element(loaded, i), sums[i]);
}

// A block for each run. Both loops add in the same order, so alignment does not change the sum.
template <fo_dtype T>
static __global__ void __launch_bounds__(THREADS) sum_squares(const __grid_constant__ squares_jobs all) {
  await_previous_kernel();
  int index = job_of_block(all.starts, all.count);
  const squares_job &job = all.jobs[index];
  int64_t run = blockIdx.x - all.starts[index], end = fo_min((run + 1) * FO_SQUARES_RUN, job.values);
  int64_t start = run * FO_SQUARES_RUN + threadIdx.x * PACKET;
  bool aligned = (uintptr_t)job.gradient % 16 == 0;
  float sums[PACKET] = {};
  if (aligned && end % FO_SQUARES_RUN == 0) {
#pragma unroll 4
    for (int done = 0; done < FO_SQUARES_RUN; done += STRIDE) {
      add_squares<T>(job.gradient, {start + done, PACKET, true}, sums);
    }
  } else {
    for (; start < end; start += STRIDE) add_squares<T>(job.gradient, piece_at(start, PACKET, end, aligned), sums);
  }
  float own = ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
  double total = sum_of_block(own);
  if (threadIdx.x == 0) job.sums[run] = (float)total;
}

static __global__ void __launch_bounds__(TOTAL_THREADS) find_factor(const __grid_constant__ gradient_factor_args args) {
  await_previous_kernel();
  const float *sums = (const float *)args.sums.data;
  double total = 0.0;
#pragma unroll 8
  for (int64_t run = threadIdx.x; run < args.sums.shape[0]; run += TOTAL_THREADS) total += sums[run];
  total = sum_of_block(total);
  if (threadIdx.x == 0) fo_write_gradient_factor(&args, total);
}

// Those of the calls that have this dtype. None is empty, since each writes something.
template <fo_dtype T>
static void launch_squares(const gradient_squares_args *calls, int64_t count, const fo_gpu *gpu) {
  for (int64_t next = 0; next < count;) {
    squares_jobs all = {};
    for (; next < count && all.count < JOBS_A_LAUNCH; next++) {
      const gradient_squares_args &args = calls[next];
      if (args.gradient.dtype != T) continue;
      all.jobs[all.count] = {args.gradient.data, (float *)args.sums.data, args.gradient.shape[0]};
      all.starts[all.count + 1] = all.starts[all.count] + (uint32_t)args.sums.shape[0];
      all.count++;
    }
    if (all.count > 0) launch_early(sum_squares<T>, {all.starts[all.count], THREADS}, gpu, all);
  }
}

void gradient_squares_cuda_each(const gradient_squares_args *calls, int64_t count, const fo_gpu *gpu) {
  launch_squares<FO_BF16>(calls, count, gpu);
  launch_squares<FO_F32>(calls, count, gpu);
  launch_squares<FO_F16>(calls, count, gpu);
}

void gradient_factor_cuda(const gradient_factor_args *args, const fo_gpu *gpu) {
  launch_early(find_factor, {1, TOTAL_THREADS}, gpu, *args);
}
