// Chooses a norm's kernel and its grid.
#pragma once

#include "common/launch.cuh"
#include "norm/backward.cuh"
#include "norm/forward.cuh"
#include "norm/partials.h"
#include "norm/portable.cuh"

// The block shapes that row_sum.cuh allows.
static inline dim3 block_for(int64_t columns, int packets, int least_threads) {
  int needed = (int)fo_ceil_div(columns, packets * PACKET), across = 1;
  while (across < needed) across = across < WARP ? 2 * across : across + WARP;
  return dim3(across, (unsigned)fo_max(least_threads / across, 1));
}

static inline unsigned portable_threads(int64_t columns) {
  return (unsigned)fo_min(fo_ceil_div(columns, 4 * WARP) * WARP, PORTABLE_MAX_THREADS);
}

static inline bool fits_registers(const fo_tensor &x, int packets) {
  return x.shape[0] <= INT32_MAX && x.shape[1] <= NORM_MAX_THREADS * packets * PACKET;
}

// Whether a tensor that the fast kernels read as x's dtype allows that.
static inline bool matches(const fo_tensor &tensor, const fo_tensor &x) {
  return !fo_given(&tensor) || (tensor.dtype == x.dtype && in_packets(tensor, 2));
}

// Whether it is absent, or is a 16-bit term of an fp32 sum or that term's gradient, which the fast kernels also take.
static inline bool is_narrow_term(const fo_tensor &tensor, const fo_tensor &x) {
  return !fo_given(&tensor) || (x.dtype == FO_F32 && tensor.dtype != FO_F32 && in_packets(tensor, 2));
}

template <class Math>
static bool parameter_in_packets(const fo_tensor &parameter) {
  return (Math::traits & FO_NORM_SCALARS) || in_packets(parameter, 1);
}

// Only an RMSNorm is asked for a 16-bit result of fp32 rows. The other norms repeat a pair, which adds no kernel.
template <class Math, fo_dtype Y>
constexpr fo_dtype narrowed = (Math::traits & ~FO_NORM_RESIDUAL) ? FO_F32 : Y;

// The mixed pairs come from fp32 weights and from autocast.
#define FOR_ANY_DTYPE_PAIR(launch, Math, ...)                                                                 \
  (launch<Math, FO_BF16, FO_BF16>(__VA_ARGS__) || launch<Math, FO_F16, FO_F16>(__VA_ARGS__) ||                \
   launch<Math, FO_F32, FO_F32>(__VA_ARGS__) || launch<Math, FO_BF16, FO_F32>(__VA_ARGS__) ||                 \
   launch<Math, FO_F16, FO_F32>(__VA_ARGS__) || launch<Math, FO_F32, narrowed<Math, FO_BF16>>(__VA_ARGS__) || \
   launch<Math, FO_F32, narrowed<Math, FO_F16>>(__VA_ARGS__))

// Two packets a thread keep less in flight, which suits the memory. Four halve the cost of the row's sums, which
// matters more to the norms that have several.
template <class Math>
constexpr bool has_few_sums = Math::forward_sums == 1;

template <class Math, fo_dtype T, fo_dtype Y, int PACKETS>
static bool launch_forward_tile(const fo_norm_forward &norm, const fo_gpu *gpu) {
  if (!fits_registers(norm.x, PACKETS)) return false;
  dim3 block = block_for(norm.x.shape[1], PACKETS, 128);
  unsigned blocks = (unsigned)fo_ceil_div(norm.x.shape[0], block.y);
  launch_early(norm_forward<Math, T, Y, PACKETS>, {blocks, block}, gpu, norm);
  return true;
}

template <class Math, fo_dtype T, fo_dtype Y>
static bool launch_fast_forward(const fo_norm_forward &norm, const fo_gpu *gpu) {
  if (norm.x.dtype != T || norm.y.dtype != Y) return false;
  if constexpr (has_few_sums<Math>) {
    if (norm.x.shape[1] <= 4096) return launch_forward_tile<Math, T, Y, 2>(norm, gpu);
  }
  return launch_forward_tile<Math, T, Y, 4>(norm, gpu);
}

template <class Math>
static void launch_forward(const fo_norm_forward &norm, const fo_gpu *gpu) {
  if (norm.x.shape[0] == 0 || norm.x.shape[1] == 0) return;
  bool packets = !gpu->portable && in_packets(norm.x, 2) && in_packets(norm.y, 2) &&
                 (matches(norm.residual, norm.x) || is_narrow_term(norm.residual, norm.x)) &&
                 matches(norm.sum, norm.x) && parameter_in_packets<Math>(norm.weight) &&
                 parameter_in_packets<Math>(norm.bias);
  if (packets && FOR_ANY_DTYPE_PAIR(launch_fast_forward, Math, norm, gpu)) return;
  norm_forward_portable<Math>
      <<<looping_blocks(norm.x.shape[0], 1), portable_threads(norm.x.shape[1]), 0, stream_of(gpu)>>>(norm);
}

// As many blocks as the GPU holds at once, where there is work and room in `partials` for them.
static inline int backward_blocks(const fo_norm_backward &norm, int64_t wanted, int64_t resident) {
  return (int)fo_min(fo_min(wanted, resident), fo_norm_most_blocks(&norm));
}

template <class Math, fo_dtype T, fo_dtype Y, int PACKETS>
static bool launch_backward_tile(const fo_norm_backward &norm, const fo_gpu *gpu) {
  if (!fits_registers(norm.x, PACKETS)) return false;
  dim3 block = block_for(norm.x.shape[1], PACKETS, PACKETS == 2 ? NORM_MAX_THREADS / 2 : NORM_MAX_THREADS);
  size_t bytes = backward_shared_bytes<Math, T, Y, PACKETS>(block);
  // More threads than this put so many loads in flight that the memory slows down.
  int64_t per_sm = fo_min(NORM_MAX_THREADS / (block.x * block.y), gpu->shared_bytes / bytes);
  if (per_sm == 0) return false;
  // The blocks of a dependent launch go to whichever SMs have room first. Asking for more shared memory than is needed
  // keeps any SM from taking more than its share.
  if (fo_ceil_div(norm.x.shape[0], block.y) > gpu->multiprocessors) {
    bytes = (size_t)fo_max((int64_t)bytes, gpu->shared_bytes / (per_sm + 1) + 1024);
  }
  int blocks = backward_blocks(norm, fo_ceil_div(norm.x.shape[0], block.y), per_sm * gpu->multiprocessors);
  launch_early(norm_backward<Math, T, Y, PACKETS>, {(unsigned)blocks, block, bytes}, gpu, norm);
  if (blocks > 1) launch_add_up_partials(norm, blocks, gpu);
  return true;
}

template <class Math, fo_dtype T, fo_dtype Y>
static bool launch_fast_backward(const fo_norm_backward &norm, const fo_gpu *gpu) {
  if (norm.x.dtype != T || norm.dy.dtype != Y) return false;
  if constexpr (has_few_sums<Math>) {
    if (launch_backward_tile<Math, T, Y, 2>(norm, gpu)) return true;
  }
  return launch_backward_tile<Math, T, Y, 4>(norm, gpu);
}

template <class Math>
static void launch_backward(const fo_norm_backward &norm, const fo_gpu *gpu) {
  if (norm.x.shape[0] == 0 || norm.x.shape[1] == 0) return launch_add_up_partials(norm, 0, gpu);
  bool packets = !gpu->portable && in_packets(norm.x, 2) && in_packets(norm.dy, 2) && matches(norm.dsum, norm.x) &&
                 matches(norm.dx, norm.x) && is_narrow_term(norm.dx_copy, norm.x) &&
                 parameter_in_packets<Math>(norm.weight);
  if (packets && FOR_ANY_DTYPE_PAIR(launch_fast_backward, Math, norm, gpu)) return;
  unsigned threads = portable_threads(norm.x.shape[1]);
  int blocks = backward_blocks(norm, norm.x.shape[0], PORTABLE_MAX_THREADS / threads * gpu->multiprocessors);
  size_t bytes = fo_given(&norm.partials) ? 0 : fo_norm_slots(&norm) * sizeof(float);
  norm_backward_portable<Math><<<blocks, threads, bytes, stream_of(gpu)>>>(norm);
  if (fo_given(&norm.partials)) launch_add_up_partials(norm, blocks, gpu);
}

// Defines both of an op's launchers.
#define FO_CUDA_NORM(op, math)                                                                                     \
  struct op##_math {                                                                                               \
    static constexpr int traits = op##_traits, forward_sums = math##_forward_sums,                                 \
                         backward_sums = math##_backward_sums;                                                     \
    static __device__ void forward_terms(float x, float *sums) {                                                   \
      math##_forward_terms(x, sums);                                                                               \
    }                                                                                                              \
    static __device__ void forward_factors(const float *sums, fo_norm_row row, float *factors) {                   \
      math##_forward_factors(sums, row, factors);                                                                  \
    }                                                                                                              \
    static __device__ float forward_value(const float *factors, float x) {                                         \
      return math##_forward_value(factors, x);                                                                     \
    }                                                                                                              \
    static __device__ void backward_terms(float x, float g, float *sums) {                                         \
      math##_backward_terms(x, g, sums);                                                                           \
    }                                                                                                              \
    static __device__ void backward_factors(const float *sums, fo_norm_row row, float *factors, float *dscalars) { \
      math##_backward_factors(sums, row, factors, dscalars);                                                       \
    }                                                                                                              \
    static __device__ float backward_value(const float *factors, float x, float g) {                               \
      return math##_backward_value(factors, x, g);                                                                 \
    }                                                                                                              \
  };                                                                                                               \
  void op##_forward_cuda(const op##_forward_args *args, const fo_gpu *gpu) {                                       \
    launch_forward<op##_math>(op##_forward_problem(args), gpu);                                                    \
  }                                                                                                                \
  void op##_backward_cuda(const op##_backward_args *args, const fo_gpu *gpu) {                                     \
    launch_backward<op##_math>(op##_backward_problem(args), gpu);                                                  \
  }
