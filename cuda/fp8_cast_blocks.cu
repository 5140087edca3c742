// A warp has 4 x 8 patches: 32 rows by 64 columns. So a block of 32, in either direction, is shared by four lanes.
#include "fp8/patches.cuh"
#include "ops/fp8_cast_blocks.h"

constexpr int SHARERS = FO_MX_BLOCK / PATCH, WARP_ACROSS = WARP / SHARERS, WARPS_ACROSS = PATCHES / WARP_ACROSS;

static __device__ __forceinline__ cast_patch own_patch(const cast_tile &tile) {
  int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  return patch_of(tile, warp / WARPS_ACROSS * SHARERS + lane / WARP_ACROSS,
                  warp % WARPS_ACROSS * WARP_ACROSS + lane % WARP_ACROSS);
}

// Of the block whose four lanes are `distance` apart.
static __device__ __forceinline__ float shared_unit(int format, uint32_t amax, int distance) {
  amax = fo_max_bits(amax, __shfl_xor_sync(ALL_LANES, amax, distance));
  amax = fo_max_bits(amax, __shfl_xor_sync(ALL_LANES, amax, 2 * distance));
  return fo_mx_unit(format, fo_from_bits(amax));
}

typedef struct {
  fo_rounding rounding;
  cast_tiling tiling;
  bool whole_in, whole_out;
} rounding_job;

static __device__ __noinline__ void store_rounded(const fo_tensor &out, cast_patch patch, int i, bool whole, int format,
                                                  wide_row row, wide_row units) {
  float values[PATCH];
  if (format == FO_E4M3) {
#pragma unroll
    for (int j = 0; j < PATCH; j++) values[j] = fo_mx_round(FO_E4M3, element(row, j), element(units, j));
  } else {
#pragma unroll
    for (int j = 0; j < PATCH; j++) values[j] = fo_mx_round(FO_E5M2, element(row, j), element(units, j));
  }
  store_values(out, patch, i, whole, values);
}

template <fo_dtype T>
static __global__ void __launch_bounds__(CAST_THREADS, 2) round_tiles(const __grid_constant__ rounding_job job) {
  const fo_rounding &rounding = job.rounding;
  await_previous_kernel();
  cast_tile tile = find_cast_tile(rounding.from, job.tiling);
  if (tile.height == 0) return;
  cast_patch patch = own_patch(tile);
  packet<T> rows[PATCH];
  load_patch<T>(rounding.from, job.tiling, patch, job.whole_in, rows);
  wide_row units;
  if (fo_given(&rounding.along_rows)) {
#pragma unroll
    for (int i = 0; i < PATCH; i++) {
      uint32_t unit = fo_to_bits(shared_unit(rounding.format, amax_bits<1>(rows + i), 1));
#pragma unroll
      for (int j = 0; j < PATCH; j++) units.word[j] = unit;
      store_rounded(rounding.along_rows, patch, i, job.whole_out, rounding.format, scaled(rows[i], 1.0f), units);
    }
  }
  if (!fo_given(&rounding.along_columns)) return;
#pragma unroll
  for (int j = 0; j < PATCH; j++) {
    uint32_t amax = 0;
#pragma unroll
    for (int i = 0; i < PATCH; i++) amax = fo_max_bits(amax, fo_magnitude_bits(element(rows[i], j)));
    units.word[j] = fo_to_bits(shared_unit(rounding.format, amax, WARP_ACROSS));
  }
#pragma unroll
  for (int i = 0; i < PATCH; i++) {
    store_rounded(rounding.along_columns, patch, i, job.whole_out, rounding.format, scaled(rows[i], 1.0f), units);
  }
}

static void launch_rounding(const fo_rounding &rounding, const fo_gpu *gpu) {
  const fo_tensor &values = rounding.from.values;
  rounding_job job = {
      rounding, tiling_of(rounding.from), !gpu->portable && in_pieces(values, PATCH),
      !gpu->portable && in_pieces(rounding.along_rows, PATCH) && in_pieces(rounding.along_columns, PATCH)};
  auto kernel = FOR_DTYPE(round_tiles, values.dtype);
  launch_early(kernel, {job.tiling.blocks, CAST_THREADS}, gpu, job);
}

void fp8_round_blocks_cuda(const fp8_round_blocks_args *args, const fo_gpu *gpu) {
  launch_rounding(fo_rounding_of_rows(args), gpu);
}

void fp8_round_weight_blocks_cuda(const fp8_round_weight_blocks_args *args, const fo_gpu *gpu) {
  launch_rounding(fo_rounding_of_weight(args), gpu);
}

typedef struct {
  fo_cast_rows from;
  fo_tensor codes, exponents;
  int format;
  cast_tiling tiling;
  bool whole;
} quantizing_job;

template <fo_dtype T>
static __global__ void __launch_bounds__(CAST_THREADS, 2) quantize_tiles(const __grid_constant__ quantizing_job job) {
  await_previous_kernel();
  cast_tile tile = find_cast_tile(job.from, job.tiling);
  if (tile.height == 0) return;
  cast_patch patch = own_patch(tile);
  packet<T> rows[PATCH];
  load_patch<T>(job.from, job.tiling, patch, job.whole, rows);
  int64_t columns = job.codes.shape[2];
  uint2 codes[PATCH];
#pragma unroll
  for (int i = 0; i < PATCH; i++) {
    float unit = shared_unit(job.format, amax_bits<1>(rows + i), 1);
    wide_row row = scaled(rows[i], fo_mx_scale(unit));
    codes[i] = encode_row(job.format, row);
    if (threadIdx.x % SHARERS != 0 || i >= patch.height || patch.column >= columns) continue;
    int64_t offset = fo_offset_in_group(&job.exponents, 0, patch.row + i, patch.column / FO_MX_BLOCK);
    ((uint8_t *)job.exponents.data)[offset] = fo_mx_exponent(unit);
  }
  store_code_patch(job.codes, patch, job.whole, codes);
}

void fp8_quantize_blocks_cuda(const fp8_quantize_blocks_args *args, const fo_gpu *gpu) {
  fo_tensor values = fo_as_one_group(&args->values), codes = fo_as_one_group(&args->codes);
  fo_cast_rows from = fo_weight_to_cast(&values);
  bool whole = !gpu->portable && in_pieces(values, PATCH) && in_pieces(codes, PATCH);
  quantizing_job job = {from, codes, fo_as_one_group(&args->exponents), args->format, tiling_of(from), whole};
  auto kernel = FOR_DTYPE(quantize_tiles, values.dtype);
  launch_early(kernel, {job.tiling.blocks, CAST_THREADS}, gpu, job);
}
