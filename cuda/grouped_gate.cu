// Where the Hopper kernel does not apply: a plain GEMM, and then a pass over its result. Also that pass alone.
#include "common/groups.cuh"
#include "common/launch.cuh"
#include "common/row_sum.cuh"
#include "common/runs.cuh"
#include "gemm/hopper.h"
#include "ops/gemm.h"

// A thread has one run of hidden columns, and so half a warp has a part of dscales.
enum { THREADS = 256, PART_THREADS = (int)FO_DSCALE_COLUMNS / PACKET, BLOCK_PARTS = THREADS / PART_THREADS };

// The two runs of `pre` that hold a run of hidden's gate and up.
static __device__ __forceinline__ column_run pre_run(const fo_tensor &pre, int layout, column_run run, int second) {
  if (layout == FO_INTERLEAVED) {
    run.column = 2 * run.column + second * PACKET;
    run.count = (int)fo_min(2 * run.count - second * PACKET, PACKET);
  } else if (second) {
    run.column += pre.shape[1] / 2;
    run.count = layout == FO_UNGATED ? 0 : run.count;
  }
  return run;
}

template <fo_dtype T>
static __device__ __forceinline__ void load_pairs(const fo_tensor &pre, int layout, column_run run, float *gate,
                                                  float *up) {
  float both[2 * PACKET];
#pragma unroll
  for (int second = 0; second < 2; second++)
    load_run<T>(pre, pre_run(pre, layout, run, second), both + second * PACKET);
#pragma unroll
  for (int i = 0; i < PACKET; i++) {
    gate[i] = layout == FO_INTERLEAVED ? both[2 * i] : both[i];
    up[i] = layout == FO_INTERLEAVED ? both[2 * i + 1] : both[PACKET + i];
  }
}

template <fo_dtype T>
static __device__ __forceinline__ void store_pairs(const fo_tensor &pre, int layout, column_run run, const float *gate,
                                                   const float *up) {
  float both[2 * PACKET];
#pragma unroll
  for (int i = 0; i < 2 * PACKET; i++) {
    both[i] = layout == FO_INTERLEAVED ? (i % 2 ? up : gate)[i / 2] : (i < PACKET ? gate : up)[i % PACKET];
  }
#pragma unroll
  for (int second = 0; second < 2; second++)
    store_run<T>(pre, pre_run(pre, layout, run, second), both + second * PACKET);
}

// Runs `compute(gate)` with a constant activation, so that there is no branch between a run's elements.
template <class Compute>
static __device__ __forceinline__ void by_activation(fo_gate gate, Compute compute) {
#define COMPUTE(ACTIVATION) \
  if (gate.activation == ACTIVATION) compute(fo_gate{ACTIVATION, gate.layout, gate.limit, gate.up_offset});
  FOR_EACH_ACTIVATION(COMPUTE)
}

template <fo_dtype T>
static __device__ __forceinline__ void one_run(const gate_pass_forward_args &args, column_run run, bool valid) {
  float gate[PACKET], up[PACKET], hidden[PACKET] = {};
  load_pairs<T>(args.pre, args.layout, run, gate, up);
  by_activation(GATE_OF(&args), [&](fo_gate settings) {
#pragma unroll
    for (int i = 0; i < PACKET; i++) hidden[i] = valid ? gate_value(settings, T, gate[i], up[i]) : NAN;
  });
  store_run<T>(args.hidden, run, hidden);
}

template <fo_dtype T>
static __device__ __forceinline__ void one_run(const gate_pass_backward_args &args, column_run run, bool valid) {
  float gate[PACKET], up[PACKET], dh[PACKET], dgate[PACKET] = {}, dup[PACKET] = {};
  load_pairs<T>(args.pre, args.layout, run, gate, up);
  load_run<T>(args.dh, run, dh);
  by_activation(GATE_OF(&args), [&](fo_gate settings) {
#pragma unroll
    for (int i = 0; i < PACKET; i++) {
      fo_gate_gradients result = gate_gradients(settings, T, gate[i], up[i], dh[i]);
      dgate[i] = valid ? result.dgate : NAN, dup[i] = valid ? result.dup : NAN;
    }
  });
  store_pairs<T>(args.dpre, args.layout, run, dgate, dup);
}

template <fo_dtype T>
static __device__ __forceinline__ void one_run(const grouped_gate_backward_args &args, column_run run, bool valid) {
  float gate[PACKET], up[PACKET], dh[PACKET], dgate[PACKET], dup[PACKET], hidden[PACKET];
  load_pairs<T>(args.pre, args.layout, run, gate, up);
  load_pairs<T>(args.dpre, args.layout == FO_INTERLEAVED ? FO_INTERLEAVED : FO_UNGATED, run, dh, dup);
  float scale = 1.0f, dscale = 0.0f;
  if (run.count > 0 && fo_given(&args.scales)) scale = fo_load(&args.scales, run.row * args.scales.strides[0]);
  fo_gate_gradients results[PACKET] = {};
  by_activation(GATE_OF(&args), [&](fo_gate settings) {
#pragma unroll
    for (int i = 0; i < PACKET; i++) results[i] = gate_gradients(settings, T, gate[i], up[i], scale * dh[i]);
  });
#pragma unroll
  for (int i = 0; i < PACKET; i++) {
    if (!valid) results[i] = {NAN, NAN, NAN};
    dgate[i] = results[i].dgate, dup[i] = results[i].dup, hidden[i] = scale * results[i].hidden;
    if (i < run.count) dscale = fmaf(dh[i], results[i].hidden, dscale);
  }
  store_pairs<T>(args.dpre, args.layout, run, dgate, dup);
  if (fo_given(&args.scaled_hidden)) store_run<T>(args.scaled_hidden, run, hidden);
  if (!fo_given(&args.dscales)) return;
  sum_over_lanes<1>(&dscale, PART_THREADS);
  if (run.count > 0 && threadIdx.x % PART_THREADS == 0) {
    fo_store(&args.dscales, fo_offset(&args.dscales, run.row, run.column / FO_DSCALE_COLUMNS), dscale);
  }
}

// Every thread of a block runs the same number of iterations, since the shuffles need whole warps.
template <fo_dtype T, class Args>
static __global__ void __launch_bounds__(THREADS)
    gate_pass(const __grid_constant__ Args args, int64_t columns, bool in_packets) {
  await_previous_kernel();
  int64_t end = grouped_rows(args.offsets, args.pre.shape[0]), rows = end < 0 ? args.pre.shape[0] : end;
  int64_t parts = fo_ceil_div(columns, FO_DSCALE_COLUMNS), step = (int64_t)gridDim.x * BLOCK_PARTS;
  for (int64_t first = (int64_t)blockIdx.x * BLOCK_PARTS; first < rows * parts; first += step) {
    int64_t part = first + threadIdx.x / PART_THREADS, row = part / parts;
    int64_t column = (part - row * parts) * FO_DSCALE_COLUMNS + threadIdx.x % PART_THREADS * PACKET;
    int count = row < rows ? (int)fo_max(0, fo_min(PACKET, columns - column)) : 0;
    one_run<T>(args, {row, column, count, in_packets}, end >= 0);
  }
}

template <class Args>
static void launch_pass(const Args &args, int64_t columns, bool others_in_packets, const fo_gpu *gpu) {
  int64_t parts = args.pre.shape[0] * fo_ceil_div(columns, FO_DSCALE_COLUMNS);
  // Few enough blocks that each can afford to check the offsets.
  unsigned blocks = (unsigned)fo_min(fo_ceil_div(parts, BLOCK_PARTS), 24 * gpu->multiprocessors);
  auto kernel = FOR_DTYPE(gate_pass, args.pre.dtype, Args);
  bool packets = others_in_packets && in_packets(args.pre, 2) && columns % PACKET == 0;
  launch_early(kernel, {blocks, THREADS}, gpu, args, columns, packets);
}

void gate_pass_forward_cuda(const gate_pass_forward_args *args, const fo_gpu *gpu) {
  if (args->pre.shape[0] == 0 || args->pre.shape[1] == 0) return;
  launch_pass(*args, args->hidden.shape[1], in_packets(args->hidden, 2), gpu);
}

void gate_pass_backward_cuda(const gate_pass_backward_args *args, const fo_gpu *gpu) {
  if (args->pre.shape[0] == 0 || args->pre.shape[1] == 0) return;
  launch_pass(*args, args->dh.shape[1], in_packets(args->dh, 2) && in_packets(args->dpre, 2), gpu);
}

void grouped_gate_forward_cuda(const grouped_gate_forward_args *args, const fo_gpu *gpu) {
  if (args->pre.shape[0] == 0 || args->pre.shape[1] == 0) return;
  if (tries_hopper(gpu) && launch_on_hopper(*args, gpu)) return;
  for (int up = 0; up <= fo_given(&args->up_weight); up++) {
    grouped_gemm_args gemm = fo_pre_gemm(args, up);
    grouped_gemm_cuda(&gemm, gpu);
  }
  gate_pass_forward_args pass = gate_pass_of(args);
  gate_pass_forward_cuda(&pass, gpu);
}

void grouped_gate_backward_cuda(const grouped_gate_backward_args *args, const fo_gpu *gpu) {
  if (args->pre.shape[0] == 0 || args->pre.shape[1] == 0) return;
  if (tries_hopper(gpu) && launch_on_hopper(*args, gpu)) return;
  grouped_gemm_args gemm = fo_dh_gemm(args);
  grouped_gemm_cuda(&gemm, gpu);
  launch_pass(*args, args->weight.shape[1], in_packets(args->dpre, 2) && in_packets(args->scaled_hidden, 2), gpu);
}
