#include "ops/adamw.h"

#include "common/launch.cuh"
#include "common/ragged.cuh"

enum { THREADS = 256, BLOCK_VALUES = 8192 };
enum { JOBS_A_LAUNCH = 44, COUNTERS_A_LAUNCH = 255 };  // which fit in the 4 KiB of a kernel's parameters

typedef struct {
  void *parameter, *remainder;
  const void *gradient;
  void *moments[2];  // exp_avg and exp_avg_sq, or codes and scales
  const float *step, *factor;
  int64_t values : 60;
  uint64_t gradient_dtype : 3, aligned : 1;
  fo_adamw_settings settings;
} step_job;

typedef struct {
  step_job jobs[JOBS_A_LAUNCH];
  uint32_t starts[JOBS_A_LAUNCH + 1];
  int count;
} step_jobs;

typedef struct {
  struct {
    float *step;
    const float *factor;
  } of[COUNTERS_A_LAUNCH];
} counters;

static_assert(sizeof(step_jobs) <= 4096 && sizeof(counters) <= 4096);

// A thread takes 16 bytes of the moments, so that a warp's accesses to them have no gaps.
template <fo_dtype MOMENTS>
constexpr int WIDTH_FOR = MOMENTS == FO_F32 ? PACKET / 2 : PACKET;

static_assert(WIDTH_FOR<FO_BYTE> == FO_DITHER_RUN);

typedef struct {
  float weight[PACKET], gradient[PACKET], first[PACKET], second[PACKET];
} thread_values;

// Remainders and codes move as bf16's packets, since only their size matters. All loads come before any use.
template <fo_dtype T, fo_dtype MOMENTS>
DEVICE void load_values(const step_job &job, piece at, thread_values *own) {
  constexpr int WIDTH = WIDTH_FOR<MOMENTS>;
  packet<T> parameter = load_piece<T, WIDTH>(job.parameter, at);
  packet<FO_BF16> remainder = {}, codes = {};
  fo_moment_scales scales = {};
  if constexpr (T == FO_BF16) remainder = load_piece<FO_BF16, WIDTH>(job.remainder, at);
  if constexpr (MOMENTS == FO_F32) {
    unpack(load_piece<FO_F32, WIDTH>(job.moments[0], at), own->first);
    unpack(load_piece<FO_F32, WIDTH>(job.moments[1], at), own->second);
  } else {
    codes = load_piece<FO_BF16, WIDTH>(job.moments[0], at);
    if (at.count > 0) scales = ((const fo_moment_scales *)job.moments[1])[(uint64_t)at.start / FO_ADAMW_BLOCK];
  }
  if (job.gradient_dtype == FO_BF16) {
    unpack(load_piece<FO_BF16, WIDTH>(job.gradient, at), own->gradient);
  } else if (job.gradient_dtype == FO_F32) {
    unpack(load_piece<FO_F32, WIDTH>(job.gradient, at), own->gradient);
  } else {
    unpack(load_piece<FO_F16, WIDTH>(job.gradient, at), own->gradient);
  }
#pragma unroll
  for (int i = 0; i < WIDTH; i++) {
    if constexpr (T == FO_BF16) {
      own->weight[i] = fo_join_master(half_word(parameter.word, i), half_word(remainder.word, i));
    } else {
      own->weight[i] = element(parameter, i);
    }
    if constexpr (MOMENTS == FO_BYTE) {
      fo_decode_moments(half_word(codes.word, i), scales, own->first + i, own->second + i);
    }
  }
}

template <fo_dtype T, int WIDTH>
DEVICE void store_weights(const step_job &job, piece at, const float *weights) {
  if constexpr (T == FO_F32) {
    store_piece<T, WIDTH>(job.parameter, at, pack<T>(weights));
  } else {
    packet<T> parameter = {}, remainder = {};
#pragma unroll
    for (int i = 0; i < WIDTH; i += 2) {
      uint16_t high[2], low[2];
      fo_split_master(weights[i], high, low);
      fo_split_master(weights[i + 1], high + 1, low + 1);
      parameter.word[i / 2] = __byte_perm(high[0], high[1], 0x5410);
      remainder.word[i / 2] = __byte_perm(low[0], low[1], 0x5410);
    }
    store_piece<T, WIDTH>(job.parameter, at, parameter);
    store_piece<T, WIDTH>(job.remainder, at, remainder);
  }
}

// A whole warp calls this. Four neighbouring lanes hold a block, and have all read its old scales by the shuffles.
DEVICE void store_codes(const step_job &job, piece at, const float *firsts, const float *roots, uint32_t step) {
  float most_first = 0.0f, most_root = 0.0f;
#pragma unroll
  for (int i = 0; i < PACKET; i++) {
    most_first = fmaxf(most_first, fabsf(firsts[i])), most_root = fmaxf(most_root, roots[i]);
  }
#pragma unroll
  for (int distance = 1; distance < FO_ADAMW_BLOCK / WIDTH_FOR<FO_BYTE>; distance *= 2) {
    most_first = fmaxf(most_first, __shfl_xor_sync(ALL_LANES, most_first, distance));
    most_root = fmaxf(most_root, __shfl_xor_sync(ALL_LANES, most_root, distance));
  }
  fo_moment_scales scales = fo_scales_for(most_first, most_root), inverses = fo_inverse_scales(scales);
  uint32_t dither = fo_dither_seed(at.start, step);
  packet<FO_BF16> codes;
#pragma unroll
  for (int i = 0; i < PACKET; i += 2) {
    uint32_t even = fo_encode_moments(firsts[i], roots[i], inverses, &dither);
    codes.word[i / 2] = __byte_perm(even, fo_encode_moments(firsts[i + 1], roots[i + 1], inverses, &dither), 0x5410);
  }
  store_piece<FO_BF16, PACKET>(job.moments[0], at, codes);
  if (at.count > 0 && (uint64_t)at.start % FO_ADAMW_BLOCK == 0) {
    ((fo_moment_scales *)job.moments[1])[(uint64_t)at.start / FO_ADAMW_BLOCK] = scales;
  }
}

// Values that do not exist have zero moments, so they leave their block's scales alone.
template <fo_dtype T, fo_dtype MOMENTS>
DEVICE void update_piece(const step_job &job, const fo_adamw_terms &terms, piece at) {
  constexpr int WIDTH = WIDTH_FOR<MOMENTS>;
  thread_values own = {};
  load_values<T, MOMENTS>(job, at, &own);
  float roots[WIDTH];
#pragma unroll
  for (int i = 0; i < WIDTH; i++) {
    roots[i] =
        fo_adamw_update(&terms, own.gradient[i], MOMENTS == FO_BYTE, own.weight + i, own.first + i, own.second + i);
  }
  store_weights<T, WIDTH>(job, at, own.weight);
  if constexpr (MOMENTS == FO_F32) {
    store_piece<FO_F32, WIDTH>(job.moments[0], at, pack<FO_F32>(own.first));
    store_piece<FO_F32, WIDTH>(job.moments[1], at, pack<FO_F32>(own.second));
  } else {
    store_codes(job, at, own.first, roots, terms.step);
  }
}

template <fo_dtype T, fo_dtype MOMENTS>
static __global__ void __launch_bounds__(THREADS, 4) update(const __grid_constant__ step_jobs all) {
  constexpr int WIDTH = WIDTH_FOR<MOMENTS>;
  __shared__ fo_adamw_terms shared_terms;
  await_previous_kernel();
  int index = job_of_block(all.starts, all.count);
  const step_job &job = all.jobs[index];
  // One thread's work, since it is in double precision.
  if (threadIdx.x == 0) shared_terms = fo_adamw_terms_of(job.settings, *job.step, job.factor);
  __syncthreads();
  const fo_adamw_terms terms = shared_terms;
  if (fo_skips_step(&terms.factor)) return;

  int64_t first = (int64_t)(blockIdx.x - all.starts[index]) * BLOCK_VALUES;
  int values = (int)fo_min(BLOCK_VALUES, job.values - first);
  // Every condition here is the same for the whole block, as the shuffles need.
#pragma unroll 1
  for (int done = 0; done < values; done += THREADS * WIDTH) {
    int64_t start = first + done + threadIdx.x * WIDTH;
    if (job.aligned && done + THREADS * WIDTH <= values) {
      update_piece<T, MOMENTS>(job, terms, {start, WIDTH, true});
    } else {
      update_piece<T, MOMENTS>(job, terms, piece_at(start, WIDTH, first + values, false));
    }
  }
}

// A launch of its own, after every block has read the old count.
static __global__ void count_steps(const __grid_constant__ counters all) {
  await_previous_kernel();
  if (!fo_skips_step(all.of[threadIdx.x].factor)) *all.of[threadIdx.x].step += 1.0f;
}

static step_job job_of(const adamw_step_args &args) {
  bool coded = fo_given(&args.codes);
  step_job job = {args.parameter.data, args.remainder.data, args.gradient.data};
  job.moments[0] = (coded ? args.codes : args.exp_avg).data;
  job.moments[1] = (coded ? args.scales : args.exp_avg_sq).data;
  job.step = (const float *)args.step.data, job.factor = (const float *)args.factor.data;
  job.values = args.parameter.shape[0], job.gradient_dtype = args.gradient.dtype;
  uintptr_t addresses = (uintptr_t)job.parameter | (uintptr_t)job.remainder | (uintptr_t)job.gradient;
  job.aligned = (addresses | (uintptr_t)job.moments[0] | (uintptr_t)job.moments[1]) % 16 == 0;
  job.settings = fo_adamw_settings_of(&args);
  return job;
}

// Those of the calls that this instance of the kernel serves.
template <fo_dtype T, fo_dtype MOMENTS>
static void launch_updates(const adamw_step_args *calls, int64_t count, const fo_gpu *gpu) {
  for (int64_t next = 0; next < count;) {
    step_jobs all = {};
    for (; next < count && all.count < JOBS_A_LAUNCH; next++) {
      const adamw_step_args &args = calls[next];
      int64_t values = args.parameter.shape[0];
      if (values == 0 || args.parameter.dtype != T || fo_given(&args.codes) != (MOMENTS == FO_BYTE)) continue;
      all.jobs[all.count] = job_of(args);
      all.starts[all.count + 1] = all.starts[all.count] + (uint32_t)fo_ceil_div(values, BLOCK_VALUES);
      all.count++;
    }
    if (all.count > 0) launch_early(update<T, MOMENTS>, {all.starts[all.count], THREADS}, gpu, all);
  }
}

void adamw_step_cuda_each(const adamw_step_args *calls, int64_t count, const fo_gpu *gpu) {
  launch_updates<FO_BF16, FO_BYTE>(calls, count, gpu);
  launch_updates<FO_BF16, FO_F32>(calls, count, gpu);
  launch_updates<FO_F32, FO_BYTE>(calls, count, gpu);
  launch_updates<FO_F32, FO_F32>(calls, count, gpu);
  for (int64_t first = 0; first < count; first += COUNTERS_A_LAUNCH) {
    counters all = {};
    unsigned threads = (unsigned)fo_min(COUNTERS_A_LAUNCH, count - first);
    for (unsigned i = 0; i < threads; i++) {
      all.of[i] = {(float *)calls[first + i].step.data, (const float *)calls[first + i].factor.data};
    }
    launch_early(count_steps, {1, threads}, gpu, all);
  }
}

// These two run once, when a checkpoint is loaded, so a thread simply takes a block.
static __global__ void __launch_bounds__(THREADS) compress(const __grid_constant__ adamw_compress_args args) {
  await_previous_kernel();
  int64_t block = (int64_t)blockIdx.x * THREADS + threadIdx.x;
  if (2 * block < args.scales.shape[0]) fo_adamw_compress_block(&args, block);
}

static __global__ void __launch_bounds__(THREADS) expand(const __grid_constant__ adamw_expand_args args) {
  await_previous_kernel();
  int64_t block = (int64_t)blockIdx.x * THREADS + threadIdx.x;
  if (2 * block < args.scales.shape[0]) fo_adamw_expand_block(&args, block);
}

void adamw_compress_cuda(const adamw_compress_args *args, const fo_gpu *gpu) {
  launch_early(compress, {(unsigned)fo_ceil_div(args->scales.shape[0] / 2, THREADS), THREADS}, gpu, *args);
}

void adamw_expand_cuda(const adamw_expand_args *args, const fo_gpu *gpu) {
  launch_early(expand, {(unsigned)fo_ceil_div(args->scales.shape[0] / 2, THREADS), THREADS}, gpu, *args);
}
