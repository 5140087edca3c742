// The casts' tiles and patches. A thread has up to three inputs, so it takes its patch in halves to save registers.
#include "common/gate_range.cuh"
#include "fp8/scales.cuh"
#include "fp8/transposed.cuh"
#include "ops/fp8_gate.h"

constexpr int HALF = PATCH / 2;

// Forward has one result. Backward has two: the gradients of gate and of up.
template <int RESULTS>
struct gate_job {
  fo_cast casts[RESULTS];  // the values of each are the gate
  fo_tensor up, dy;        // of three dimensions, like those
  cast_grid grid;
  int activation;
  bool whole, first_pass;
};
static_assert(sizeof(gate_job<2>) <= 4096, "older drivers take no larger parameters");

// Zeros outside the array, for which every activation gives the zero codes that padding needs.
template <fo_dtype T>
static __device__ __forceinline__ packet<T> load_row(const fo_tensor &values, const cast_patch &patch, int i,
                                                     bool whole) {
  int count = columns_within(values, patch);
  int64_t offset = (patch.row + i) * values.strides[1];
  if (i >= patch.height || count == 0) return {};
  if (whole) return load_packet<T>(values.data, offset + patch.column);
  float row[PATCH];
#pragma unroll
  for (int j = 0; j < PATCH; j++) {
    row[j] = j < count ? fo_load(&values, offset + (patch.column + j) * values.strides[2]) : 0.0f;
  }
  return pack<T>(row);
}

// One row of each result.
template <fo_dtype T, int RESULTS>
static __device__ __forceinline__ void gate_row(fo_activation activation, bool moderate, const packet<T> &gate,
                                                const packet<T> &up, const packet<T> &dy, packet<T> *results) {
  float first[PATCH], second[PATCH];
#pragma unroll
  for (int j = 0; j < PATCH; j++) {
    if constexpr (RESULTS == 1) {
      first[j] = gated_value(activation, T, element(gate, j), element(up, j), moderate);
    } else {
      first[j] = gate_gradient(activation, T, element(gate, j), element(up, j), element(dy, j), moderate);
      second[j] = up_gradient(activation, T, element(gate, j), element(dy, j), moderate);
    }
  }
  results[0] = pack<T>(first);
  if constexpr (RESULTS == 2) results[1] = pack<T>(second);
}

// SWIGLU is for silu on whole arrays. The other instance reads both choices from the job.
template <fo_dtype T, int RESULTS, bool SWIGLU>
static __global__ void __launch_bounds__(CAST_THREADS, T == FO_F32 ? 1
                                                       : !SWIGLU   ? 2
                                                                   : 5 - RESULTS)
    gate_tiles(const __grid_constant__ gate_job<RESULTS> job) {
  __shared__ transposed_tile shared[RESULTS];
  __shared__ uint32_t amax_of_warp[RESULTS][CAST_THREADS / WARP];
  const fo_cast *casts = job.casts;
  await_previous_kernel();
  if (job.first_pass && !fo_scales_by_amax(casts, 0) && !fo_scales_by_amax(casts + RESULTS - 1, 0)) return;
  float scales[RESULTS];
#pragma unroll
  for (int r = 0; r < RESULTS; r++) {
    scales[r] = fo_cast_scale(casts + r, 0);
    if (blockIdx.x == 0) write_inverse_scales(casts[r], true);
  }
  cast_tile tile = find_cast_tile(casts->from, job.grid);
  if (tile.height == 0) return;

  bool whole = SWIGLU || job.whole;
  int down = threadIdx.x / PATCHES, across = threadIdx.x % PATCHES;
  cast_patch patch = patch_of(tile, down, across);
  patch.group = 0;  // as a constant
  uint32_t amax[RESULTS] = {};
#pragma unroll 1
  for (int half = 0; half < 2; half++, patch.row += HALF, patch.height -= HALF) {
    packet<T> gate[HALF], up[HALF], dy[HALF] = {};
#pragma unroll
    for (int i = 0; i < HALF; i++) {
      gate[i] = load_row<T>(casts->from.values, patch, i, whole), up[i] = load_row<T>(job.up, patch, i, whole);
      if (RESULTS == 2) dy[i] = load_row<T>(job.dy, patch, i, whole);
    }
    packet<T> results[RESULTS][HALF];
#pragma unroll
    for (int i = 0; i < HALF; i++) {
      packet<T> row[RESULTS];
      if constexpr (SWIGLU) {
        by_range<T, FO_SILU>(
            gate[i], [&](bool moderate) { gate_row<T, RESULTS>(FO_SILU, moderate, gate[i], up[i], dy[i], row); });
      } else {
        gate_row<T, RESULTS>((fo_activation)job.activation, false, gate[i], up[i], dy[i], row);
      }
#pragma unroll
      for (int r = 0; r < RESULTS; r++) results[r][i] = row[r];
    }
#pragma unroll
    for (int r = 0; r < RESULTS; r++) {
      amax[r] = fo_max_bits(amax[r], amax_bits<HALF>(results[r]));
      uint2 codes[HALF];
      auto encode = [&](int format) {
#pragma unroll
        for (int i = 0; i < HALF; i++) codes[i] = encode_row(format, scaled(results[r][i], scales[r]));
      };
      RESULTS == 1 || casts->format == FO_E4M3 ? encode(FO_E4M3) : encode(FO_E5M2);
      store_code_patch<HALF>(casts[r].codes, patch, whole, codes);
      if (fo_given(&casts[r].transposed)) share_transposed_half(codes, down, across, half, shared[r]);
    }
  }
#pragma unroll
  for (int r = 0; r < RESULTS; r++) {
    uint32_t of_warp = __reduce_max_sync(ALL_LANES, amax[r]);
    if (threadIdx.x % WARP == 0) amax_of_warp[r][threadIdx.x / WARP] = of_warp;
  }
  __syncthreads();
#pragma unroll
  for (int r = 0; r < RESULTS; r++) {
    // Where the first pass has found the amax, which other blocks are reading, this leaves it as it is.
    if (threadIdx.x == 0 && fo_given(&casts[r].amax)) raise_amax(casts[r], 0, amax_of_warp[r]);
    if (!fo_given(&casts[r].transposed)) continue;
    whole ? store_transposed<true>(casts[r].transposed, tile, shared[r])
          : store_transposed<false>(casts[r].transposed, tile, shared[r]);
  }
}

template <int RESULTS>
static void launch(gate_job<RESULTS> job, bool warm, const fo_gpu *gpu) {
  const fo_cast_rows &from = job.casts[0].from;
  job.grid = grid_of(from);
  job.whole = !gpu->portable && in_pieces(from.values, PATCH) && in_pieces(job.up, PATCH) && in_pieces(job.dy, PATCH);
  bool measures = false;
  for (const fo_cast &cast : job.casts) {
    job.whole &= in_pieces(cast.codes, PATCH) && in_pieces(cast.transposed, 16);
    if (!fo_given(&cast.scales)) launch_early(clear_vector, {1, CAST_THREADS}, gpu, cast.amax);
    measures |= !fo_given(&cast.scales) || may_be_cold(cast, warm, gpu);
  }
  auto kernel = job.whole && job.activation == FO_SILU ? FOR_DTYPE(gate_tiles, from.values.dtype, RESULTS, true)
                                                       : FOR_DTYPE(gate_tiles, from.values.dtype, RESULTS, false);
  if (measures) {
    gate_job<RESULTS> first = job;
    first.first_pass = true;
    for (fo_cast &cast : first.casts) cast.codes = cast.transposed = cast.inverse_scales = {};
    launch_early(kernel, {job.grid.blocks, CAST_THREADS}, gpu, first);
  }
  launch_early(kernel, {job.grid.blocks, CAST_THREADS}, gpu, job);
}

void fp8_gate_forward_cuda(const fp8_gate_forward_args *args, const fo_gpu *gpu) {
  fp8_cast_args hidden = fo_hidden_cast(args);
  gate_job<1> job = {
      .casts = {fo_cast_of_rows(&hidden)}, .up = fo_as_one_group(&args->up), .activation = args->activation};
  launch(job, args->warm, gpu);
}

void fp8_gate_backward_cuda(const fp8_gate_backward_args *args, const fo_gpu *gpu) {
  fp8_cast_args dgate = fo_gradient_cast(args, false), dup = fo_gradient_cast(args, true);
  gate_job<2> job = {.casts = {fo_cast_of_rows(&dgate), fo_cast_of_rows(&dup)},
                     .up = fo_as_one_group(&args->up),
                     .dy = fo_as_one_group(&args->dy),
                     .activation = args->activation};
  launch(job, args->warm, gpu);
}
