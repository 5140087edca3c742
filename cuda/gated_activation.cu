#include "common/gate_range.cuh"
#include "common/launch.cuh"
#include "common/places.cuh"
#include "ops/gated_activation.h"

enum { THREADS = 128, PACKETS = 2 };

// Ones, where there is nothing to load.
template <fo_dtype T>
static __device__ __forceinline__ packet<T> load_at(const fo_tensor &matrix, packet_place at) {
  packet<T> values;
#pragma unroll
  for (uint32_t &word : values.word) word = T == FO_F32 ? 0x3f800000u : T == FO_BF16 ? 0x3f803f80u : 0x3c003c00u;
  if (at.inside && fo_given(&matrix)) values = load_packet<T>(matrix.data, fo_row_offset(&matrix, at.row) + at.column);
  return values;
}

template <fo_dtype T>
static __device__ __forceinline__ void store_at(const fo_tensor &matrix, packet_place at, const float *values) {
  if (at.inside && fo_given(&matrix)) {
    store_packet(matrix.data, fo_row_offset(&matrix, at.row) + at.column, pack<T>(values));
  }
}

template <fo_dtype T, fo_activation ACTIVATION>
static __global__ void gated_packets(const __grid_constant__ gated_activation_forward_args args, divider row_packets) {
  await_previous_kernel();
  packet_place at[PACKETS];
  packet<T> gate[PACKETS], up[PACKETS];
#pragma unroll
  for (int p = 0; p < PACKETS; p++) {
    at[p] = place_of<THREADS, PACKETS>(p, args.gate, row_packets);
    gate[p] = load_at<T>(args.gate, at[p]), up[p] = load_at<T>(args.up, at[p]);
  }
#pragma unroll
  for (int p = 0; p < PACKETS; p++) {
    float y[PACKET];
    by_range<T, ACTIVATION>(gate[p], [&](bool moderate) {
#pragma unroll
      for (int i = 0; i < PACKET; i++) {
        y[i] = gated_value(ACTIVATION, T, element(gate[p], i), element(up[p], i), moderate);
      }
    });
    store_at<T>(args.y, at[p], y);
  }
}

template <fo_dtype T, fo_activation ACTIVATION>
static __global__ void gated_packets(const __grid_constant__ gated_activation_backward_args args, divider row_packets) {
  await_previous_kernel();
  packet_place at[PACKETS];
  packet<T> gate[PACKETS], up[PACKETS], dy[PACKETS];
#pragma unroll
  for (int p = 0; p < PACKETS; p++) {
    at[p] = place_of<THREADS, PACKETS>(p, args.gate, row_packets);
    gate[p] = load_at<T>(args.gate, at[p]), up[p] = load_at<T>(args.up, at[p]), dy[p] = load_at<T>(args.dy, at[p]);
  }
#pragma unroll
  for (int p = 0; p < PACKETS; p++) {
    float dgate[PACKET], dup[PACKET];
    by_range<T, ACTIVATION>(gate[p], [&](bool moderate) {
#pragma unroll
      for (int i = 0; i < PACKET; i++) {
        dgate[i] = gate_gradient(ACTIVATION, T, element(gate[p], i), element(up[p], i), element(dy[p], i), moderate);
        dup[i] = up_gradient(ACTIVATION, T, element(gate[p], i), element(dy[p], i), moderate);
      }
    });
    store_at<T>(args.dgate, at[p], dgate);
    store_at<T>(args.dup, at[p], dup);
  }
}

static __device__ __forceinline__ float load_or_one(const fo_tensor &matrix, int64_t row, int64_t column) {
  return fo_given(&matrix) ? fo_load(&matrix, fo_offset(&matrix, row, column)) : 1.0f;
}

static __device__ __forceinline__ void one_element(const gated_activation_forward_args &args, int64_t row,
                                                   int64_t column) {
  float gate = load_or_one(args.gate, row, column), up = load_or_one(args.up, row, column);
  fo_store(&args.y, fo_offset(&args.y, row, column),
           gated_value((fo_activation)args.activation, args.gate.dtype, gate, up, false));
}

static __device__ __forceinline__ void one_element(const gated_activation_backward_args &args, int64_t row,
                                                   int64_t column) {
  fo_activation activation = (fo_activation)args.activation;
  float gate = load_or_one(args.gate, row, column), up = load_or_one(args.up, row, column);
  float dy = load_or_one(args.dy, row, column);
  if (fo_given(&args.dgate)) {
    fo_store(&args.dgate, fo_offset(&args.dgate, row, column),
             gate_gradient(activation, args.gate.dtype, gate, up, dy, false));
  }
  if (fo_given(&args.dup)) {
    fo_store(&args.dup, fo_offset(&args.dup, row, column), up_gradient(activation, args.gate.dtype, gate, dy, false));
  }
}

template <class Args>
static __global__ void gated_portable(const __grid_constant__ Args args) {
  int64_t columns = args.gate.shape[1], count = args.gate.shape[0] * columns;
  for (int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x; i < count; i += (int64_t)gridDim.x * THREADS) {
    one_element(args, i / columns, i % columns);
  }
}

template <fo_dtype T, class Args>
static void launch_packets(const Args &args, int64_t packets, const fo_gpu *gpu) {
  unsigned blocks = (unsigned)fo_ceil_div(packets, THREADS * PACKETS);
  divider row_packets = divider_of(args.gate.shape[1] / PACKET);
  void (*kernel)(Args, divider) = NULL;
#define CHOOSE(ACTIVATION) \
  if (args.activation == ACTIVATION) kernel = gated_packets<T, ACTIVATION>;
  FOR_EACH_ACTIVATION(CHOOSE)
  launch_early(kernel, {blocks, THREADS}, gpu, args, row_packets);
}

template <class Args>
static void launch(const Args &args, bool others_in_packets, const fo_gpu *gpu) {
  int64_t count = args.gate.shape[0] * args.gate.shape[1];
  if (count == 0) return;
  bool fits_32_bits = count / PACKET <= INT32_MAX - PACKETS * THREADS && args.gate.shape[1] <= UINT32_MAX;
  if (gpu->portable || !fits_32_bits || !others_in_packets || !in_packets(args.gate, 2) || !in_packets(args.up, 2)) {
    gated_portable<<<looping_blocks(count, THREADS), THREADS, 0, stream_of(gpu)>>>(args);
  } else if (args.gate.dtype == FO_BF16) {
    launch_packets<FO_BF16>(args, count / PACKET, gpu);
  } else if (args.gate.dtype == FO_F16) {
    launch_packets<FO_F16>(args, count / PACKET, gpu);
  } else {
    launch_packets<FO_F32>(args, count / PACKET, gpu);
  }
}

void gated_activation_forward_cuda(const gated_activation_forward_args *args, const fo_gpu *gpu) {
  launch(*args, in_packets(args->y, 2), gpu);
}

void gated_activation_backward_cuda(const gated_activation_backward_args *args, const fo_gpu *gpu) {
  launch(*args, in_packets(args->dy, 2) && in_packets(args->dgate, 2) && in_packets(args->dup, 2), gpu);
}

void packed_activation_forward_cuda(const packed_activation_forward_args *args, const fo_gpu *gpu) {
  gated_activation_forward_args halves = split_forward(args);
  gated_activation_forward_cuda(&halves, gpu);
}

void packed_activation_backward_cuda(const packed_activation_backward_args *args, const fo_gpu *gpu) {
  gated_activation_backward_args halves = split_backward(args);
  gated_activation_backward_cuda(&halves, gpu);
}
