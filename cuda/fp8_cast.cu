#include "fp8/copy_transposed.h"
#include "fp8/scales.cuh"
#include "fp8/transposed.cuh"

// In place of a format: the kernel reads it from its job.
constexpr int ANY_FORMAT = -1;

typedef struct {
  fo_cast cast;
  cast_tiling tiling;
  bool records;  // raises the amax
} cast_job;

// Returns the patch's amax as bits.
template <fo_dtype T, bool WHOLE, int FORMAT>
static __device__ __forceinline__ uint32_t encode_patch(const cast_job &job, const cast_patch &patch, uint2 *codes) {
  const fo_cast &cast = job.cast;
  packet<T> rows[PATCH];
  load_patch<T>(cast.from, job.tiling, patch, WHOLE, rows);
  bool writes = fo_given(&cast.codes) || fo_given(&cast.transposed);
  float scale = writes ? fo_cast_scale(&cast, patch.group) : 1.0f;
  uint32_t amax = amax_bits<PATCH>(rows);
  if (!writes) return amax;
#pragma unroll
  for (int i = 0; i < PATCH; i++) {
    codes[i] = encode_row(FORMAT == ANY_FORMAT ? cast.format : FORMAT, scaled(rows[i], scale));
  }
  return amax;
}

template <fo_dtype T, bool WHOLE, int FORMAT>
static __global__ void __launch_bounds__(CAST_THREADS, T == FO_F32 || FORMAT == ANY_FORMAT ? 2 : 4)
    cast_tiles(const __grid_constant__ cast_job job) {
  __shared__ transposed_tile shared;
  __shared__ uint32_t amax_of_warp[CAST_THREADS / WARP];
  const fo_cast &cast = job.cast;
  await_previous_kernel();
  cast_tile tile = find_cast_tile(cast.from, job.tiling);
  if (blockIdx.x == 0) write_inverse_scales(cast, tile.valid);
  if (tile.height == 0) return;

  int down = threadIdx.x / PATCHES, across = threadIdx.x % PATCHES;
  cast_patch patch = patch_of(tile, down, across);
  uint2 codes[PATCH] = {};
  if constexpr (T == FO_BYTE) {
    load_code_patch(cast.from.values, job.tiling, patch, WHOLE, codes);
  } else {
    uint32_t amax = __reduce_max_sync(ALL_LANES, encode_patch<T, WHOLE, FORMAT>(job, patch, codes));
    if (threadIdx.x % WARP == 0) amax_of_warp[threadIdx.x / WARP] = amax;
  }
  store_code_patch(cast.codes, patch, WHOLE, codes);
  if (fo_given(&cast.transposed)) share_transposed(codes, down, across, shared);
  __syncthreads();
  if (fo_given(&cast.transposed)) store_transposed<WHOLE>(cast.transposed, tile, shared);
  if (T != FO_BYTE && job.records && threadIdx.x == 0) raise_amax(cast, tile.group, amax_of_warp);
}

template <bool WHOLE, int FORMAT>
static auto kernel_for(fo_dtype dtype) {
  if (dtype == FO_BYTE) return cast_tiles<FO_BYTE, WHOLE, FO_E4M3>;
  return FOR_DTYPE(cast_tiles, dtype, WHOLE, FORMAT);
}

static void launch_tiles(const fo_cast &cast, bool records, const fo_gpu *gpu) {
  cast_job job = {cast, tiling_of(cast.from), records};
  fo_dtype dtype = cast.from.values.dtype;
  bool whole = !gpu->portable && in_pieces(cast.from.values, PATCH) && in_pieces(cast.codes, PATCH) &&
               in_pieces(cast.transposed, 16);
  auto kernel = !whole                   ? kernel_for<false, ANY_FORMAT>(dtype)
                : cast.format == FO_E4M3 ? kernel_for<true, FO_E4M3>(dtype)
                                         : kernel_for<true, FO_E5M2>(dtype);
  bool only_scales = !records && !fo_given(&cast.codes) && !fo_given(&cast.transposed);
  launch_early(kernel, {only_scales ? 1 : job.tiling.blocks, CAST_THREADS}, gpu, job);
}

// Finds the amax of groups whose scale has no history yet. There are seldom any, so a small grid loops over the tiles,
// and usually exits at once.
template <fo_dtype T>
static __global__ void __launch_bounds__(CAST_THREADS) measure_cold(const __grid_constant__ cast_job job, bool whole) {
  const fo_cast &cast = job.cast;
  await_previous_kernel();
  bool cold = false;
  for (int64_t i = threadIdx.x % WARP; i < cast.scales.shape[0]; i += WARP) cold |= fo_scales_by_amax(&cast, i);
  if (!__any_sync(ALL_LANES, cold)) return;
  for (uint32_t number = blockIdx.x; number < job.tiling.blocks; number += gridDim.x) {
    cast_tile tile = find_cast_tile(cast.from, job.tiling, number);
    if (tile.height == 0 || !fo_needs_first_pass(&cast, tile.group)) continue;
    packet<T> rows[PATCH];
    load_patch<T>(cast.from, job.tiling, patch_of(tile, threadIdx.x / PATCHES, threadIdx.x % PATCHES), whole, rows);
    uint32_t amax = __reduce_max_sync(ALL_LANES, amax_bits<PATCH>(rows));
    if (threadIdx.x % WARP == 0) atomicMax((unsigned *)fo_entry(&cast.amax, tile.group), amax);
  }
}

static void launch_cast(const fo_cast &cast, bool warm, const fo_gpu *gpu) {
  bool current = !fo_given(&cast.scales);
  if (current) {
    launch_early(clear_vector, {1, CAST_THREADS}, gpu, cast.amax);
    launch_tiles(fo_amax_pass(&cast), true, gpu);
  } else if (may_be_cold(cast, warm, gpu)) {
    cast_job job = {cast, tiling_of(cast.from), true};
    unsigned blocks = (unsigned)fo_min(job.tiling.blocks, 2 * gpu->multiprocessors);
    launch_early(FOR_DTYPE(measure_cold, cast.from.values.dtype), {blocks, CAST_THREADS}, gpu, job,
                 in_pieces(cast.from.values, PATCH));
  }
  launch_tiles(cast, !current && fo_given(&cast.amax), gpu);
}

void fp8_cast_cuda(const fp8_cast_args *args, const fo_gpu *gpu) {
  launch_cast(fo_cast_of_rows(args), args->warm, gpu);
}

void fp8_cast_weight_cuda(const fp8_cast_weight_args *args, const fo_gpu *gpu) {
  launch_cast(fo_cast_of_weight(args), args->warm, gpu);
}

void launch_copy_transposed(const fp8_cast_args *args, const fo_gpu *gpu) {
  fp8_cast_args copy = {.x = args->x, .transposed = args->transposed};
  launch_tiles(fo_cast_of_rows(&copy), false, gpu);
}

static __global__ void copy_vector(const float *from, const __grid_constant__ group_starts starts,
                                   const __grid_constant__ fo_tensor to) {
  await_previous_kernel();
  for (int64_t i = threadIdx.x; i < to.shape[0]; i += CAST_THREADS) *fo_entry(&to, i) = from[starts[i]];
}

void fp8_arrange_codes_cuda(const fp8_arrange_codes_args *args, const fo_gpu *gpu) {
  const fo_tensor &given = args->weight_inverse_scales;
  launch_early(copy_vector, {1, CAST_THREADS}, gpu, (const float *)given.data, starts_of(given), args->inverse_scales);
  launch_tiles(fo_cast_of_codes(args), false, gpu);
}
