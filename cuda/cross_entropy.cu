// One kernel serves forward, backward and both at once. A block is (threads of a row, rows), both powers of two.
// Its portable form is the same with no packets.
#include "common/assertion.cuh"
#include "common/launch.cuh"
#include "cross_entropy/sums.cuh"

// At 64 registers a thread, a multiprocessor holds MOST_THREADS.
enum { MOST_THREADS = 1024, SHARED_BLOCK_THREADS = 128 };

template <fo_dtype T, bool PLAIN, bool CAPPED>
static __device__ __forceinline__ fo_softmax normalise_row(const fo_logit_rows &rows, fo_logit_map map, int64_t row,
                                                           fo_row_label label, bool inside, bool use_packets,
                                                           row_buffers *buffers, int *turn) {
  bool predicts = fo_given(&rows.results.predicted);
  running_sums<PLAIN> running;
  if (!label.ignored) {
    row_memory<T> logits(rows.logits, row);
    row_split split = split_row(logits, rows.logits.shape[1], (uint32_t)label.label, use_packets);
    auto on_packet = [&](uint32_t column, float *values) {
#pragma unroll
      for (int i = 0; i < PACKET; i++) values[i] = fo_map_logit(map, CAPPED, values[i]).z;
      running.template add<PACKET>(column, values, false, predicts);
    };
    auto on_element = [&](uint32_t column, float logit) {
      float z = fo_map_logit(map, CAPPED, logit).z;
      running.template add<1>(column, &z, column == (uint32_t)label.label, predicts);
    };
    auto walk_packets = [&] { walk_aligned<T, false>(logits, split, on_packet); };
    walk_row(logits, split, walk_packets, on_element);
  }
  running.join(predicts, buffers, turn);
  fo_softmax softmax = fo_softmax_of(running.sums, label);
  if (inside && threadIdx.x == 0) {
    fo_store_row_results(&rows, label, running.sums, softmax, running.predicted == NO_COLUMN ? 0 : running.predicted);
  }
  return softmax;
}

template <fo_dtype T>
static __device__ __forceinline__ void write_zeros(row_memory<T> dlogits, row_split split) {
  for (uint32_t index = threadIdx.x; index < split.packets; index += blockDim.x) {
    store_packet(dlogits.start, split.head + index * PACKET, packet<T>{});
  }
  for (uint32_t i = threadIdx.x; i < split.loose_count(); i += blockDim.x) dlogits.store(split.loose_column(i), 0.0f);
}

template <fo_dtype T, bool PLAIN, bool CAPPED>
static __device__ __forceinline__ void write_gradient(const fo_logit_rows &rows, fo_logit_map map, int64_t row,
                                                      fo_row_label label, fo_softmax softmax, bool use_packets) {
  row_memory<T> logits(rows.logits, row), dlogits(rows.dlogits, row);
  row_split split = split_row(dlogits, rows.logits.shape[1], (uint32_t)label.label, use_packets);
  if (label.ignored) return write_zeros(dlogits, split);

  fo_row_gradient gradient = fo_row_gradient_of(&rows, label, softmax);
  auto on_packet = [&](uint32_t column, float *values) {
#pragma unroll
    for (int i = 0; i < PACKET; i++)
      values[i] = fo_class_gradient(&gradient, PLAIN, fo_map_logit(map, CAPPED, values[i]));
    store_packet(dlogits.start, column, pack<T>(values));
  };
  auto on_element = [&](uint32_t column, float logit) {
    fo_mapped_logit mapped = fo_map_logit(map, CAPPED, logit);
    bool is_label = column == (uint32_t)label.label;
    dlogits.store(column,
                  is_label ? fo_label_gradient(&gradient, mapped) : fo_class_gradient(&gradient, PLAIN, mapped));
  };
  auto walk_packets = [&] {
    if ((logits.start - dlogits.start) % 16 == 0) {
      walk_aligned<T, true>(logits, split, on_packet);  // backwards, since the first pass left the row's end in L2
    } else {
      walk_unaligned(logits, split, on_packet);
    }
  };
  walk_row(logits, split, walk_packets, on_element);
}

template <fo_dtype T, bool PLAIN, bool CAPPED>
static __global__ __launch_bounds__(MOST_THREADS) void logit_rows(const __grid_constant__ fo_logit_rows rows,
                                                                  fo_logit_map map, bool use_packets) {
  await_previous_kernel();
  __shared__ row_buffers buffers;
  int turn = 0;
  int64_t count = fo_counted_rows(&rows);
  for (int64_t first = (int64_t)blockIdx.x * blockDim.y; first < count; first += (int64_t)gridDim.x * blockDim.y) {
    // A row past the end is treated as ignored, since its threads must still take part in their warp's shuffles.
    int64_t row = first + threadIdx.y;
    bool inside = row < count;
    fo_row_label label = inside ? fo_label_of_row(&rows, row) : fo_row_label{0, -1, true};
    fo_softmax softmax =
        rows.normalised ? fo_load_softmax(&rows, label.token)
                        : normalise_row<T, PLAIN, CAPPED>(rows, map, row, label, inside, use_packets, &buffers, &turn);
    if (!inside) continue;
    if (rows.row_scales && threadIdx.x == 0) rows.row_scales[row] = 1.0f;
    if (fo_given(&rows.dlogits)) write_gradient<T, PLAIN, CAPPED>(rows, map, row, label, softmax, use_packets);
  }
}

static unsigned power_of_two_from(int64_t least, unsigned most) {
  unsigned power = 1;
  while (power < least && power < most) power *= 2;
  return power;
}

// Threads to a row. A short row gets enough to load it at once, up to a warp. A longer one gets a thread for every 256
// bytes, which amortises its barriers and leaves room on the SM for a second block to load during them. A row that is
// read twice gets more threads, so that fewer rows are in flight and they stay in L2.
static unsigned row_threads(const fo_tensor &logits, bool read_twice) {
  int64_t classes = logits.shape[1], bytes = classes * fo_item_size(logits.dtype);
  unsigned for_loose = power_of_two_from(classes / 4, PACKET), for_short = power_of_two_from(bytes / 64, WARP);
  unsigned for_long =
      read_twice ? power_of_two_from(bytes / 128, MOST_THREADS) : power_of_two_from(bytes / 256, MOST_THREADS / 2);
  return fo_max(for_loose, fo_max(for_short, for_long));
}

template <fo_dtype T>
static auto choose_kernel(const fo_logit_rows *rows) {
  bool plain = rows->settings.label_smoothing == 0.0f && !fo_given(&rows->results.entropy) &&
               !fo_given(&rows->results.predicted) && !fo_given(&rows->dentropy);
  if (rows->settings.softcap > 0.0f) return plain ? logit_rows<T, true, true> : logit_rows<T, false, true>;
  return plain ? logit_rows<T, true, false> : logit_rows<T, false, false>;
}

void fo_logit_rows_cuda(const fo_logit_rows *rows, const fo_gpu *gpu) {
  const fo_tensor &logits = rows->logits, &dlogits = rows->dlogits;
  if (logits.shape[0] == 0) return;
  bool read_twice = fo_given(&dlogits) && !rows->normalised;
  unsigned threads = row_threads(logits, read_twice), block_rows = threads > WARP ? 1 : SHARED_BLOCK_THREADS / threads;
  // Ignored rows take less time, so the hardware's block scheduler balances the load where it can. Two cases get one
  // wave of blocks that loop instead: a launch with a `count`, which must be cheap when that is 0, and rows that are
  // read twice, of which only a few fit in L2.
  unsigned blocks = looping_blocks(logits.shape[0], block_rows);
  if (rows->count || read_twice) blocks = fo_min(blocks, gpu->multiprocessors * MOST_THREADS / (threads * block_rows));

  bool use_packets = !gpu->portable && logits.strides[1] == 1 && (!fo_given(&dlogits) || dlogits.strides[1] == 1);
  auto kernel = FOR_DTYPE(choose_kernel, logits.dtype)(rows);
  launch_early(kernel, {blocks, dim3(threads, block_rows)}, gpu, *rows, fo_logit_map_of(&rows->settings), use_packets);
}

// A kernel of its own, since `logit_rows` has no registers to spare.
static __global__ __launch_bounds__(MOST_THREADS) void check_labels(const __grid_constant__ fo_tensor labels,
                                                                    int64_t classes, int64_t ignore_index) {
  await_previous_kernel();
  assert_labels("cross_entropy", labels, classes, ignore_index);
}

static void check_and_run(const fo_logit_rows &rows, const fo_gpu *gpu) {
  if (rows.labels.shape[0] == 0) return;
  unsigned blocks = (unsigned)fo_min(fo_ceil_div(rows.labels.shape[0], MOST_THREADS), gpu->multiprocessors);
  launch_early(check_labels, {blocks, MOST_THREADS}, gpu, rows.labels, rows.logits.shape[1],
               rows.settings.ignore_index);
  fo_logit_rows_cuda(&rows, gpu);
}

void cross_entropy_forward_cuda(const cross_entropy_forward_args *args, const fo_gpu *gpu) {
  check_and_run(fo_forward_logit_rows(args), gpu);
}

void cross_entropy_backward_cuda(const cross_entropy_backward_args *args, const fo_gpu *gpu) {
  check_and_run(fo_backward_logit_rows(args), gpu);
}

// One block of MOST_THREADS: 32 warps, so that one warp can add up their sums.
template <class Label>
static __global__ __launch_bounds__(MOST_THREADS) void reduce_losses(const __grid_constant__ reduce_losses_args args) {
  await_previous_kernel();
  __shared__ double sums[WARP];
  __shared__ int64_t counts[WARP];
  double sum = 0;
  int64_t counted = 0;
#pragma unroll 8
  for (int64_t token = threadIdx.x; token < args.losses.shape[0]; token += MOST_THREADS) {
    float loss = fo_token_value(&args.losses, token);
    bool ignored = ((const Label *)args.labels.data)[token * args.labels.strides[0]] == args.ignore_index;
    sum += ignored ? 0.0f : loss;
    counted += !ignored;
  }
  sum = sum_of_lanes<WARP>(sum), counted = sum_of_lanes<WARP>(counted);
  if (threadIdx.x % WARP == 0) sums[threadIdx.x / WARP] = sum, counts[threadIdx.x / WARP] = counted;
  __syncthreads();
  if (threadIdx.x >= WARP) return;
  sum = sum_of_lanes<WARP>(sums[threadIdx.x]), counted = sum_of_lanes<WARP>(counts[threadIdx.x]);
  if (threadIdx.x == 0) fo_store_reduced(&args, sum, counted);
}

void reduce_losses_cuda(const reduce_losses_args *args, const fo_gpu *gpu) {
  auto kernel = args->labels.dtype == FO_I32 ? reduce_losses<int32_t> : reduce_losses<int64_t>;
  launch_early(kernel, {1, MOST_THREADS}, gpu, *args);
}
