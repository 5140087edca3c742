#include "ops/attention_mask.h"

#include "common/assertion.cuh"
#include "common/launch.cuh"
#include "ops/split_offsets.h"

enum { MASK_THREADS = 128 };

// Thread i takes token i and boundary i.
static __global__ void __launch_bounds__(MASK_THREADS) write_spans(const __grid_constant__ attention_mask_args args) {
  await_previous_kernel();
  int index = (int)(blockIdx.x * MASK_THREADS + threadIdx.x), positions = (int)args.spans.shape[1];
  if (index < args.bounds.shape[0]) fo_store_offset(&args.bounds, index, attention_bound(&args, index));
  bool is_token = index < args.spans.shape[0] * positions;
  long long sequence = is_token ? index / positions : 0, position = index - sequence * positions;
  if (is_token) attention_write_spans(&args, sequence, (int)position);
  if (index < args.cu_seqlens.shape[0] && !fo_boundary_is_valid(&args.cu_seqlens, index, args.spans.shape[1])) {
    FAIL_ASSERTION("attention", "0 == cu_seqlens[0] <= cu_seqlens[i - 1] <= cu_seqlens[i] <= tokens", FO_BAD_BOUNDARY,
                   (long long)index, (long long)fo_load_index(&args.cu_seqlens, index), (long long)positions);
  } else if (is_token && fo_given(&args.key_ranges) &&
             !attention_range_is_valid(&args.key_ranges, sequence, position)) {
    FAIL_ASSERTION("attention", "0 <= first <= end <= positions, and neither falls", FO_BAD_KEY_RANGE, sequence,
                   position, (long long)positions);
  }
}

void attention_mask_cuda(const attention_mask_args *args, const fo_gpu *gpu) {
  int64_t threads = fo_max(args->spans.shape[0] * args->spans.shape[1], args->bounds.shape[0]);
  if (threads > 0) launch_early(write_spans, {(unsigned)fo_ceil_div(threads, MASK_THREADS), MASK_THREADS}, gpu, *args);
}
