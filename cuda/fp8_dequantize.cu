#include "fp8/patches.cuh"
#include "ops/fp8_cast.h"
#include "ops/fp8_cast_blocks.h"

typedef struct {
  fo_cast_rows from;
  fo_tensor values, inverse_scales, exponents;  // one of the last two
  cast_tiling tiling;
  bool whole;
} dequantizing_job;

template <int FORMAT>
static __global__ void __launch_bounds__(CAST_THREADS) dequantize_tiles(const __grid_constant__ dequantizing_job job) {
  await_previous_kernel();
  cast_tile tile = find_cast_tile(job.from, job.tiling);
  cast_patch patch = patch_of(tile, threadIdx.x / PATCHES, threadIdx.x % PATCHES);
  if (patch.height <= 0 || columns_within(job.values, patch) == 0) return;
  uint2 rows[PATCH];
  load_code_patch(job.from.values, job.tiling, patch, job.whole, rows);
  float factors[PATCH];
#pragma unroll
  for (int i = 0; i < PATCH; i++) {
    if (fo_given(&job.exponents)) {
      int64_t offset = fo_offset_in_group(&job.exponents, 0, patch.row + i, patch.column / FO_MX_BLOCK);
      factors[i] = fo_from_mx_exponent(i < patch.height ? ((const uint8_t *)job.exponents.data)[offset] : 0);
    } else {
      factors[i] = *fo_entry(&job.inverse_scales, patch.group);
    }
  }
#pragma unroll
  for (int i = 0; i < PATCH; i++) {
    float values[PATCH];
#pragma unroll
    for (int j = 0; j < PATCH; j++) {
      values[j] = fo_from_fp8(FORMAT, (uint8_t)((j < 4 ? rows[i].x : rows[i].y) >> j % 4 * 8)) * factors[i];
    }
    store_values(job.values, patch, i, job.whole, values);
  }
}

static void launch(const fo_tensor &codes, const fo_tensor &values, const fo_tensor &inverse_scales,
                   const fo_tensor &exponents, int format, const fo_gpu *gpu) {
  fo_cast_rows from = fo_weight_to_cast(&codes);
  bool whole = !gpu->portable && in_pieces(codes, PATCH) && in_pieces(values, PATCH);
  dequantizing_job job = {from, values, inverse_scales, exponents, tiling_of(from), whole};
  auto kernel = format == FO_E4M3 ? dequantize_tiles<FO_E4M3> : dequantize_tiles<FO_E5M2>;
  launch_early(kernel, {job.tiling.blocks, CAST_THREADS}, gpu, job);
}

void fp8_dequantize_cuda(const fp8_dequantize_args *args, const fo_gpu *gpu) {
  launch(args->codes, args->values, args->inverse_scales, {}, args->format, gpu);
}

void fp8_dequantize_blocks_cuda(const fp8_dequantize_blocks_args *args, const fo_gpu *gpu) {
  launch(fo_as_one_group(&args->codes), fo_as_one_group(&args->values), {}, fo_as_one_group(&args->exponents),
         args->format, gpu);
}
