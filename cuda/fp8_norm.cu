// For the same bits, each kernel here must sum a row as its counterpart in norm/ does, in blocks of the same shape.
#include "fp8/copy_transposed.h"
#include "fp8/patches.cuh"
#include "norm/launch.cuh"
#include "ops/fp8_norm.h"

typedef struct {
  fo_norm_forward norm;
  const float *scale;
  unsigned *amax;
} coded_norm_job;

static __global__ void start_scaling(const float *scale, unsigned *amax, float *inverse_scale) {
  await_previous_kernel();
  *amax = 0;
  *inverse_scale = 1.0f / *scale;
}

// By every thread of a block of whole warps. All blocks share the address, so each makes just one atomic.
static __device__ __forceinline__ void raise_by_block(unsigned *amax, uint32_t bits) {
  __shared__ uint32_t amax_of_warp[WARP];
  unsigned thread = threadIdx.y * blockDim.x + threadIdx.x, warps = blockDim.x * blockDim.y / WARP;
  bits = __reduce_max_sync(ALL_LANES, bits);
  if (thread % WARP == 0) amax_of_warp[thread / WARP] = bits;
  __syncthreads();
  if (thread >= WARP) return;
  bits = __reduce_max_sync(ALL_LANES, thread < warps ? amax_of_warp[thread] : 0u);
  if (thread == 0) atomicMax(amax, bits);
}

template <fo_dtype T, int PACKETS, bool RESIDUAL>
static __global__ __launch_bounds__(
    NORM_MAX_THREADS, resident_blocks((RESIDUAL ? 2 : 1) * PACKETS *
                                      packet<T>::words)) void coded_norm(const __grid_constant__ coded_norm_job job) {
  __shared__ row_sum_buffers buffers;
  const fo_norm_forward &norm = job.norm;
  await_previous_kernel();
  int turn = 0;
  uint32_t row = blockIdx.x * blockDim.y + threadIdx.y;
  int columns = row < norm.x.shape[0] ? (int)norm.x.shape[1] : 0;  // rows past the end still join the sums
  packet<T> x[PACKETS];
  load_row<T, PACKETS>(norm.x, row, columns, x);
  if (RESIDUAL) {
    if (T != FO_F32 || norm.residual.dtype == FO_F32) {
      add_residual<T, T, PACKETS>(norm, row, columns, x);
    } else if (norm.residual.dtype == FO_BF16) {
      add_residual<T, FO_BF16, PACKETS>(norm, row, columns, x);
    } else {
      add_residual<T, FO_F16, PACKETS>(norm, row, columns, x);
    }
  }
  fo_norm_row constants = fo_norm_row_of(rms_norm_traits, norm.x.shape[1], norm.eps, NULL, NULL);
  float scale = *job.scale, sum = 0.0f, factor;
  FOR_EACH_PACKET(p, column, columns) {
    FOR_EACH_ELEMENT(i) rms_forward_terms(element(x[p], i), &sum);
  }
  sum_over_row<1>(&sum, &buffers, &turn);
  rms_forward_factors(&sum, constants, &factor);
  keep_row_packed<T, PACKETS>(x);

  uint8_t *codes = (uint8_t *)norm.y.data + row * norm.y.strides[0];
  uint32_t amax = 0;
  FOR_EACH_PACKET(p, column, columns) {
    float y[PACKET];
    FOR_EACH_ELEMENT(i) y[i] = rms_forward_value(&factor, element(x[p], i));
    if (norm.round_before_weight) unpack(pack<T>(y), y);
    if (fo_given(&norm.weight)) {
      apply_weight(norm.weight, norm.offset, norm.round_before_weight ? norm.weight.dtype : FO_F32, column, y);
    }
    packet<T> rounded = pack<T>(y);
    amax = fo_max_bits(amax, amax_bits<1>(&rounded));
    __stwb((uint2 *)(codes + column), encode_row(FO_E4M3, scaled(rounded, scale)));
  }
  raise_by_block(job.amax, amax);
}

static __global__ __launch_bounds__(PORTABLE_MAX_THREADS) void coded_norm_portable(
    const __grid_constant__ coded_norm_job job) {
  __shared__ row_sum_buffers buffers;
  const fo_norm_forward &norm = job.norm;
  int turn = 0;
  int64_t columns = norm.x.shape[1];
  fo_norm_row constants = fo_norm_row_of(rms_norm_traits, columns, norm.eps, NULL, NULL);
  float scale = *job.scale;
  uint32_t amax = 0;
  for (int64_t row = blockIdx.x; row < norm.x.shape[0]; row += gridDim.x) {
    row_view x = view_row(norm.x, row);
    if (fo_given(&norm.residual)) {
      row_view residual = view_row(norm.residual, row), summed = view_row(norm.sum, row);
      FOR_EACH_COLUMN(column, columns) put(summed, column, get(x, column) + get(residual, column));
      x = summed;
    }
    float sum = 0.0f, factor;
    FOR_EACH_COLUMN(column, columns) rms_forward_terms(get(x, column), &sum);
    sum_over_row<1>(&sum, &buffers, &turn);
    rms_forward_factors(&sum, constants, &factor);
    FOR_EACH_COLUMN(column, columns) {
      float y = rms_forward_value(&factor, get(x, column));
      float weight =
          fo_given(&norm.weight) ? fo_load(&norm.weight, column * norm.weight.strides[0]) + norm.offset : 1.0f;
      y = norm.round_before_weight ? fo_round(norm.x.dtype, y) * fo_round(norm.weight.dtype, weight) : y * weight;
      y = fo_round(norm.x.dtype, y);
      amax = fo_max_bits(amax, fo_magnitude_bits(y));
      ((uint8_t *)norm.y.data)[fo_offset(&norm.y, row, column)] = fo_to_fp8(FO_E4M3, __fmul_rn(y, scale));
    }
  }
  raise_by_block(job.amax, amax);
}

template <int PACKETS>
static void launch_rows(const coded_norm_job &job, const fo_gpu *gpu) {
  const fo_tensor &x = job.norm.x;
  dim3 block = block_for(x.shape[1], PACKETS, 128);
  auto kernel = fo_given(&job.norm.residual) ? FOR_DTYPE(coded_norm, x.dtype, PACKETS, true)
                                             : FOR_DTYPE(coded_norm, x.dtype, PACKETS, false);
  launch_early(kernel, {(unsigned)fo_ceil_div(x.shape[0], block.y), block}, gpu, job);
}

void fp8_norm_forward_cuda(const fp8_norm_forward_args *args, const fo_gpu *gpu) {
  coded_norm_job job = {fo_coded_norm(args), (const float *)args->scales.data, (unsigned *)args->amax.data};
  const fo_tensor &x = args->x;
  launch_early(start_scaling, {1, 1}, gpu, job.scale, job.amax, (float *)args->inverse_scales.data);
  if (x.shape[0] == 0 || x.shape[1] == 0) return;
  bool packets = !gpu->portable && in_packets(x, 2) && fits_registers(x, 4) && matches(args->summed, x) &&
                 (matches(args->residual, x) || is_narrow_term(args->residual, x)) && in_packets(args->weight, 1) &&
                 in_pieces(fo_as_one_group(&args->codes), PACKET);
  if (!packets) {
    coded_norm_portable<<<looping_blocks(x.shape[0], 1), portable_threads(x.shape[1]), 0, stream_of(gpu)>>>(job);
  } else if (x.shape[1] <= 4096) {
    launch_rows<2>(job, gpu);
  } else {
    launch_rows<4>(job, gpu);
  }
  fp8_cast_args rest = fo_cast_after_norm(args);
  if (fo_given(&args->transposed)) launch_copy_transposed(&rest, gpu);
}
