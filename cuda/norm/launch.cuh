// Chooses a norm's kernel and its grid.
#pragma once

#include "common/launch.cuh"
#include "norm/fast.cuh"
#include "norm/portable.cuh"

// With no blocks, writes zeros.
void launch_add_up_partials(const fo_norm_backward &norm, int blocks, const fo_gpu *gpu);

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

template <class Math>
static bool parameter_in_packets(const fo_tensor &parameter) {
  return (Math::traits & FO_NORM_SCALARS) || in_packets(parameter, 1);
}

// The mixed pairs come from fp32 weights and from autocast.
#define FOR_ANY_DTYPE_PAIR(launch, Math, ...)                                                  \
  (launch<Math, FO_BF16, FO_BF16>(__VA_ARGS__) || launch<Math, FO_F16, FO_F16>(__VA_ARGS__) || \
   launch<Math, FO_F32, FO_F32>(__VA_ARGS__) || launch<Math, FO_BF16, FO_F32>(__VA_ARGS__) ||  \
   launch<Math, FO_F16, FO_F32>(__VA_ARGS__))

template <class Math, fo_dtype T, fo_dtype Y, int PACKETS = 4>
static bool launch_fast_forward(const fo_norm_forward &norm, const fo_gpu *gpu) {
  if constexpr (PACKETS == 4 && T == FO_BF16 && Y == FO_BF16) {
    if (tune("FO_FWD_PACKETS", 4) == 2 && launch_fast_forward<Math, T, Y, 2>(norm, gpu)) return true;
  }
  if (norm.x.dtype != T || norm.y.dtype != Y || !fits_registers(norm.x, PACKETS)) return false;
  dim3 block = block_for(norm.x.shape[1], PACKETS, tune("FO_FWD_THREADS", 128));
  norm_forward<Math, T, Y, PACKETS>
      <<<(unsigned)fo_ceil_div(norm.x.shape[0], block.y), block, 0, stream_of(gpu)>>>(norm);
  return true;
}

template <class Math>
static void launch_forward(const fo_norm_forward &norm, const fo_gpu *gpu) {
  if (norm.x.shape[0] == 0 || norm.x.shape[1] == 0) return;
  bool packets = !gpu->portable && in_packets(norm.x, 2) && in_packets(norm.y, 2) && matches(norm.residual, norm.x) &&
                 matches(norm.sum, norm.x) && parameter_in_packets<Math>(norm.weight) &&
                 parameter_in_packets<Math>(norm.bias);
  if (packets && FOR_ANY_DTYPE_PAIR(launch_fast_forward, Math, norm, gpu)) return;
  norm_forward_portable<Math>
      <<<looping_blocks(norm.x.shape[0], 1), portable_threads(norm.x.shape[1]), 0, stream_of(gpu)>>>(norm);
}

// Without parameter gradients nothing is carried from row to row, and every `wanted` block can run.
static inline int backward_blocks(const fo_norm_backward &norm, int64_t wanted, int64_t resident) {
  if (norm.partials.shape[1] == 0) return (int)looping_blocks(wanted, 1);
  return (int)fo_min(fo_min(wanted, resident), norm.partials.shape[0]);
}

template <class Math, fo_dtype T, fo_dtype Y, int PACKETS>
static bool launch_backward_tile(const fo_norm_backward &norm, const fo_gpu *gpu) {
  enum { ONE_BLOCK_ELEMENTS = 1 << 15 };  // below this, one block takes less time than a second launch
  if (!fits_registers(norm.x, PACKETS)) return false;
  dim3 block = block_for(norm.x.shape[1], PACKETS, tune("FO_BWD_THREADS", 256));
  int per_sm = resident_blocks(backward_registers<Math, T, Y, PACKETS>) * NORM_MAX_THREADS / (block.x * block.y);
  bool small = norm.x.shape[0] * norm.x.shape[1] <= ONE_BLOCK_ELEMENTS;
  int blocks = backward_blocks(norm, fo_ceil_div(norm.x.shape[0], block.y),
                               small ? 1 : per_sm * gpu->multiprocessors * tune("FO_BWD_QUARTERS", 4) / 4);
  norm_backward<Math, T, Y, PACKETS><<<blocks, block, 0, stream_of(gpu)>>>(norm, tune("FO_BWD_PREFETCH", 0));
  if (blocks > 1) launch_add_up_partials(norm, blocks, gpu);
  return true;
}

template <class Math, fo_dtype T, fo_dtype Y>
static bool launch_fast_backward(const fo_norm_backward &norm, const fo_gpu *gpu) {
  return norm.x.dtype == T && norm.dy.dtype == Y &&
         ((tune("FO_BWD_PACKETS", 2) == 2 && launch_backward_tile<Math, T, Y, 2>(norm, gpu)) ||
          launch_backward_tile<Math, T, Y, 4>(norm, gpu));
}

template <class Math>
static void launch_backward(const fo_norm_backward &norm, const fo_gpu *gpu) {
  if (norm.x.shape[0] == 0 || norm.x.shape[1] == 0) return launch_add_up_partials(norm, 0, gpu);
  bool packets = !gpu->portable && in_packets(norm.x, 2) && in_packets(norm.dy, 2) && matches(norm.dsum, norm.x) &&
                 matches(norm.dx, norm.x) && parameter_in_packets<Math>(norm.weight);
  if (packets && FOR_ANY_DTYPE_PAIR(launch_fast_backward, Math, norm, gpu)) return;
  unsigned threads = portable_threads(norm.x.shape[1]);
  int blocks = backward_blocks(norm, norm.x.shape[0], PORTABLE_MAX_THREADS / threads * gpu->multiprocessors);
  norm_backward_portable<Math><<<blocks, threads, 0, stream_of(gpu)>>>(norm);
  launch_add_up_partials(norm, blocks, gpu);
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
