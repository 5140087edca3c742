// The passes that follow the routing: gathering rows, summing each token's, and the routing weights' gradient.
#include "common/launch.cuh"
#include "common/places.cuh"
#include "common/row_sum.cuh"
#include "ops/routing.h"

enum { THREADS = 128, GATHERED_PACKETS = 4 };

// The result's dtype differs from the rows' only under autocast, which is not worth a template.
static __device__ __forceinline__ void store_result(const fo_tensor &result, packet_place at, const float *values) {
  int64_t offset = at.row * result.strides[0] + at.column;
  if (result.dtype == FO_BF16) {
    store_packet(result.data, offset, pack<FO_BF16>(values));
  } else if (result.dtype == FO_F32) {
    store_packet(result.data, offset, pack<FO_F32>(values));
  } else {
    store_packet(result.data, offset, pack<FO_F16>(values));
  }
}

static bool takes_packets(const fo_tensor &rows, const fo_tensor &result, const fo_gpu *gpu) {
  int64_t packets = result.shape[0] * result.shape[1] / PACKET;
  bool fits_32_bits = packets <= INT32_MAX - GATHERED_PACKETS * THREADS && result.shape[1] <= UINT32_MAX;
  return !gpu->portable && fits_32_bits && in_packets(rows, 2) && in_packets(result, 2);
}

template <class Args>
static void launch_over(const fo_tensor &result, void (*kernel)(Args, divider), int packets_each, const Args &args,
                        const fo_gpu *gpu) {
  int64_t row_packets = result.shape[1] / PACKET;
  unsigned blocks = (unsigned)fo_ceil_div(result.shape[0] * row_packets, THREADS * packets_each);
  launch_early(kernel, {blocks, THREADS}, gpu, args, divider_of(row_packets));
}

template <fo_dtype T>
static __global__ void gather_packets(const __grid_constant__ gather_rows_args args, divider row_packets) {
  await_previous_kernel();
  packet_place at[GATHERED_PACKETS];
  int64_t from[GATHERED_PACKETS];
  packet<T> loaded[GATHERED_PACKETS] = {};
#pragma unroll
  for (int p = 0; p < GATHERED_PACKETS; p++) {
    at[p] = place_of<THREADS, GATHERED_PACKETS>(p, args.y, row_packets);
    from[p] = at[p].inside ? fo_indexed_row(&args.x, &args.gather, at[p].row) : -1;
  }
#pragma unroll
  for (int p = 0; p < GATHERED_PACKETS; p++) {
    if (from[p] >= 0) loaded[p] = load_packet<T>(args.x.data, from[p] * args.x.strides[0] + at[p].column);
  }
#pragma unroll
  for (int p = 0; p < GATHERED_PACKETS; p++) {
    float scale = from[p] >= 0 ? gathered_scale(&args, at[p].row) : 0.0f, values[PACKET];
#pragma unroll
    for (int i = 0; i < PACKET; i++) values[i] = element(loaded[p], i) * scale;
    if (at[p].inside) store_result(args.y, at[p], values);
  }
}

static __global__ void gather_portable(const __grid_constant__ gather_rows_args args) {
  int64_t columns = args.y.shape[1], count = args.y.shape[0] * columns;
  for (int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x; i < count; i += (int64_t)gridDim.x * THREADS) {
    int64_t row = i / columns, column = i % columns, from = fo_indexed_row(&args.x, &args.gather, row);
    float value = from < 0 ? 0.0f : fo_load(&args.x, fo_offset(&args.x, from, column)) * gathered_scale(&args, row);
    fo_store(&args.y, fo_offset(&args.y, row, column), value);
  }
}

void gather_rows_cuda(const gather_rows_args *args, const fo_gpu *gpu) {
  int64_t count = args->y.shape[0] * args->y.shape[1];
  if (count == 0) return;
  if (takes_packets(args->x, args->y, gpu)) {
    launch_over(args->y, FOR_DTYPE(gather_packets, args->x.dtype), GATHERED_PACKETS, *args, gpu);
  } else {
    gather_portable<<<looping_blocks(count, THREADS), THREADS, 0, stream_of(gpu)>>>(*args);
  }
}

// Adds SLOTS slots from `first` on to each packet's sums. All their rows are on their way before any is used.
// Indices and scales are read even where they are not wanted, from a safe place: branches would serialise the loads.
template <fo_dtype T, int SLOTS, int PACKETS>
static __device__ __forceinline__ void add_slots(const combine_rows_args &args, const packet_place *at, uint32_t first,
                                                 float (*sums)[PACKET]) {
  uint32_t slots = (uint32_t)args.row_of_slot.shape[1];
  int32_t row[PACKETS * SLOTS];
  float scale[PACKETS * SLOTS];
  packet<T> loaded[PACKETS * SLOTS] = {};
#pragma unroll
  for (int n = 0; n < PACKETS * SLOTS; n++) {
    uint32_t token = at[n / SLOTS].inside ? at[n / SLOTS].row : 0, slot = first + n % SLOTS;
    int32_t found = checked_row(&args.row_of_slot, token, min(slot, slots - 1), args.y.shape[0]);
    row[n] = at[n / SLOTS].inside && slot < slots ? found : FO_REMOTE_SLOT;
  }
#pragma unroll
  for (int n = 0; n < PACKETS * SLOTS; n++) {
    uint32_t from = (uint32_t)combined_row(&args, at[n / SLOTS].row, first + n % SLOTS, row[n]);
    if (row[n] >= 0) loaded[n] = load_packet<T>(args.y.data, from * args.y.strides[0] + at[n / SLOTS].column);
  }
#pragma unroll
  for (int n = 0; n < PACKETS * SLOTS; n++) scale[n] = combined_scale(&args, max(row[n], 0));
#pragma unroll
  for (int n = 0; n < PACKETS * SLOTS; n++) scale[n] = row[n] >= 0 ? scale[n] : marker_value(row[n]);
#pragma unroll
  for (int n = 0; n < PACKETS * SLOTS; n++) {
#pragma unroll
    for (int i = 0; i < PACKET; i++) sums[n / SLOTS][i] = fmaf(scale[n], element(loaded[n], i), sums[n / SLOTS][i]);
  }
}

template <fo_dtype T, int SLOTS, int PACKETS>
static __global__ void combine_packets(const __grid_constant__ combine_rows_args args, divider row_packets) {
  await_previous_kernel();
  packet_place at[PACKETS];
  float sums[PACKETS][PACKET] = {};
#pragma unroll
  for (int p = 0; p < PACKETS; p++) at[p] = place_of<THREADS, PACKETS>(p, args.out, row_packets);
#pragma unroll 1
  for (uint32_t first = 0; first < (uint32_t)args.row_of_slot.shape[1]; first += SLOTS) {
    add_slots<T, SLOTS, PACKETS>(args, at, first, sums);
  }
#pragma unroll
  for (int p = 0; p < PACKETS; p++) {
    if (!at[p].inside) continue;
    if (fo_given(&args.addend)) {
      float addend[PACKET];
      load_reused(args.addend, at[p].row * args.addend.strides[0] + at[p].column, addend);
#pragma unroll
      for (int i = 0; i < PACKET; i++) sums[p][i] = fo_round(T, sums[p][i]) + addend[i];
    }
    store_result(args.out, at[p], sums[p]);
  }
}

static __global__ void combine_portable(const __grid_constant__ combine_rows_args args) {
  int64_t columns = args.out.shape[1], count = args.out.shape[0] * columns;
  for (int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x; i < count; i += (int64_t)gridDim.x * THREADS) {
    int64_t token = i / columns, column = i % columns;
    float sum = 0.0f;
    for (int64_t slot = 0; slot < args.row_of_slot.shape[1]; slot++) {
      int32_t row = checked_row(&args.row_of_slot, token, slot, args.y.shape[0]);
      int64_t offset = fo_offset(&args.y, combined_row(&args, token, slot, row), column);
      sum = row < 0 ? sum + marker_value(row) : fmaf(combined_scale(&args, row), fo_load(&args.y, offset), sum);
    }
    if (fo_given(&args.addend)) {
      sum = fo_round(args.y.dtype, sum) + fo_load(&args.addend, fo_offset(&args.addend, token, column));
    }
    fo_store(&args.out, fo_offset(&args.out, token, column), sum);
  }
}

template <int SLOTS, int PACKETS>
static void launch_combine(const combine_rows_args &args, const fo_gpu *gpu) {
  launch_over(args.out, FOR_DTYPE(combine_packets, args.y.dtype, SLOTS, PACKETS), PACKETS, args, gpu);
}

void combine_rows_cuda(const combine_rows_args *args, const fo_gpu *gpu) {
  int64_t count = args->out.shape[0] * args->out.shape[1], slots = args->row_of_slot.shape[1];
  if (count == 0) return;
  if (!takes_packets(args->y, args->out, gpu) || !in_packets(args->addend, 2) || args->y.shape[0] > INT32_MAX) {
    combine_portable<<<looping_blocks(count, THREADS), THREADS, 0, stream_of(gpu)>>>(*args);
    return;
  }
  if (slots <= 2) return launch_combine<2, 2>(*args, gpu);
  if (slots <= 4) return launch_combine<4, 1>(*args, gpu);
  if (slots <= 8) return launch_combine<8, 1>(*args, gpu);
  launch_combine<16, 1>(*args, gpu);
}

// One of `lanes` shares of the dot product. T is the partners' dtype, or FO_ABSENT for any dtype and strides.
template <fo_dtype T>
static __device__ __forceinline__ float share_of_dot(const routing_weight_gradient_args &args, int64_t token,
                                                     int64_t partner, int lane, int lanes) {
  const fo_tensor &x = args.x, &partners = args.partners;
  float sum = 0.0f;
  if constexpr (T == FO_ABSENT) {
    for (int64_t column = lane; column < x.shape[1]; column += lanes) {
      sum += fo_load(&x, fo_offset(&x, token, column)) * fo_load(&partners, fo_offset(&partners, partner, column));
    }
  } else {
#pragma unroll 4
    for (int64_t column = lane * PACKET; column < x.shape[1]; column += lanes * PACKET) {
      packet<T> other = load_packet<T>(partners.data, partner * partners.strides[0] + column);
      float own[PACKET], part = 0.0f;
      load_reused(x, token * x.strides[0] + column, own);
#pragma unroll
      for (int i = 0; i < PACKET; i++) part += own[i] * element(other, i);
      sum += part;
    }
  }
  return sum;
}

// A block is (lanes of a slot, slots). Whole warps go round the loop together, for the shuffles.
template <fo_dtype T>
static __global__ void sum_weight_gradients(const __grid_constant__ routing_weight_gradient_args args) {
  await_previous_kernel();
  int64_t slots = args.dweights.shape[1], count = args.dweights.shape[0] * slots;
  for (int64_t first = (int64_t)blockIdx.x * blockDim.y; first < count; first += (int64_t)gridDim.x * blockDim.y) {
    int64_t i = first + threadIdx.y, token = i / slots, slot = i % slots;
    int32_t row = i < count ? checked_row(&args.row_of_slot, token, slot, gradient_rows(&args)) : FO_REMOTE_SLOT;
    float sum = 0.0f;
    if (row >= 0) {
      for (int64_t part = threadIdx.x; part < args.dscales.shape[1]; part += blockDim.x) {
        sum += ((const float *)args.dscales.data)[slot_offset(&args.dscales, row, part)];
      }
      sum += share_of_dot<T>(args, token, partner_of_row(&args, row), threadIdx.x, blockDim.x);
    }
    sum_over_lanes<1>(&sum, blockDim.x);
    if (i < count && threadIdx.x == 0) {
      fo_store(&args.dweights, slot_offset(&args.dweights, token, slot), row < 0 ? marker_value(row) : sum);
    }
  }
}

void routing_weight_gradient_cuda(const routing_weight_gradient_args *args, const fo_gpu *gpu) {
  int64_t count = args->dweights.shape[0] * args->dweights.shape[1];
  if (count == 0) return;
  unsigned lanes = fo_given(&args->x) ? WARP : 1;
  while (lanes < WARP && 4 * lanes < args->dscales.shape[1]) lanes *= 2;
  bool packets = !gpu->portable && fo_given(&args->x) && in_packets(args->x, 2) && in_packets(args->partners, 2);
  auto kernel = packets ? FOR_DTYPE(sum_weight_gradients, args->partners.dtype) : sum_weight_gradients<FO_ABSENT>;
  launch_early(kernel, {looping_blocks(count * lanes, THREADS), dim3(lanes, THREADS / lanes)}, gpu, *args);
}
