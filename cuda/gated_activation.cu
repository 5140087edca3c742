#include "common/launch.cuh"
#include "common/packet.cuh"
#include "ops/gated_activation.h"

enum { THREADS = 256 };

// One packet a thread, in blocks that the card schedules in address order: full occupancy keeps enough loads in flight.
typedef struct {
  uint32_t row, column;
} place;

static __device__ __forceinline__ place place_of_thread(const fo_tensor &matrix) {
  uint32_t index = blockIdx.x * blockDim.x + threadIdx.x, row_packets = (uint32_t)(matrix.shape[1] / PACKET);
  uint32_t row = index / row_packets;
  return {row, (index - row * row_packets) * PACKET};
}

template <fo_dtype T>
static __device__ __forceinline__ packet<T> load_at(const fo_tensor &matrix, place at) {
  return load_packet<T>(matrix.data, fo_row_offset(&matrix, at.row) + at.column);
}

template <fo_dtype T>
static __device__ __forceinline__ packet<T> load_up(const fo_tensor &up, place at) {
  const float ones[PACKET] = {1, 1, 1, 1, 1, 1, 1, 1};
  return fo_given(&up) ? load_at<T>(up, at) : pack<T>(ones);
}

template <fo_dtype T>
static __device__ __forceinline__ void store_at(const fo_tensor &matrix, place at, const float *values) {
  if (fo_given(&matrix)) store_packet(matrix.data, fo_row_offset(&matrix, at.row) + at.column, pack<T>(values));
}

template <fo_dtype T, fo_activation ACTIVATION>
static __global__ void gated_packets(const __grid_constant__ gated_activation_forward_args args) {
  place at = place_of_thread(args.gate);
  if (at.row >= args.gate.shape[0]) return;
  packet<T> gate = load_at<T>(args.gate, at), up = load_up<T>(args.up, at);
  float y[PACKET];
#pragma unroll
  for (int i = 0; i < PACKET; i++) y[i] = gated_value(ACTIVATION, T, element(gate, i), element(up, i));
  store_at<T>(args.y, at, y);
}

template <fo_dtype T, fo_activation ACTIVATION>
static __global__ void gated_packets(const __grid_constant__ gated_activation_backward_args args) {
  place at = place_of_thread(args.gate);
  if (at.row >= args.gate.shape[0]) return;
  packet<T> gate = load_at<T>(args.gate, at), dy = load_at<T>(args.dy, at), up = load_up<T>(args.up, at);
  float dgate[PACKET], dup[PACKET];
#pragma unroll
  for (int i = 0; i < PACKET; i++) {
    dgate[i] = gate_gradient(ACTIVATION, T, element(gate, i), element(up, i), element(dy, i));
    dup[i] = up_gradient(ACTIVATION, T, element(gate, i), element(dy, i));
  }
  store_at<T>(args.dgate, at, dgate);
  store_at<T>(args.dup, at, dup);
}

static __device__ __forceinline__ float load_or_one(const fo_tensor &matrix, int64_t row, int64_t column) {
  return fo_given(&matrix) ? fo_load(&matrix, fo_offset(&matrix, row, column)) : 1.0f;
}

static __device__ __forceinline__ void one_element(const gated_activation_forward_args &args, int64_t row,
                                                   int64_t column) {
  float gate = load_or_one(args.gate, row, column), up = load_or_one(args.up, row, column);
  fo_store(&args.y, fo_offset(&args.y, row, column),
           gated_value((fo_activation)args.activation, args.gate.dtype, gate, up));
}

static __device__ __forceinline__ void one_element(const gated_activation_backward_args &args, int64_t row,
                                                   int64_t column) {
  fo_activation activation = (fo_activation)args.activation;
  float gate = load_or_one(args.gate, row, column), up = load_or_one(args.up, row, column);
  float dy = load_or_one(args.dy, row, column);
  if (fo_given(&args.dgate)) {
    fo_store(&args.dgate, fo_offset(&args.dgate, row, column),
             gate_gradient(activation, args.gate.dtype, gate, up, dy));
  }
  if (fo_given(&args.dup)) {
    fo_store(&args.dup, fo_offset(&args.dup, row, column), up_gradient(activation, args.gate.dtype, gate, dy));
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
  int threads = tune("FO_ACT_THREADS", THREADS);
  unsigned blocks = (unsigned)fo_ceil_div(packets, threads);
#define LAUNCH(ACTIVATION) \
  if (args.activation == ACTIVATION) gated_packets<T, ACTIVATION><<<blocks, threads, 0, stream_of(gpu)>>>(args);
  FOR_EACH_ACTIVATION(LAUNCH)
}

template <class Args>
static void launch(const Args &args, bool others_in_packets, const fo_gpu *gpu) {
  int64_t count = args.gate.shape[0] * args.gate.shape[1];
  if (count == 0) return;
  bool fits_32_bits = count / PACKET <= INT32_MAX && args.gate.shape[1] <= UINT32_MAX;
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
