#include "ops/split_offsets.h"

#include "common/assertion.cuh"
#include "common/launch.cuh"
#include "common/warp.cuh"

// One warp, each of whose lanes has a run of the groups.
static __global__ void __launch_bounds__(WARP) add_up_splits(const __grid_constant__ split_offsets_args args) {
  await_previous_kernel();
  int64_t groups = args.offsets.shape[0], run = fo_ceil_div(groups, WARP), own = 0, bad = -1;
  int64_t first = threadIdx.x * run, last = fo_min(first + run, groups);
  for (int64_t group = first; group < last; group++) {
    int64_t count = fo_load_index(&args.m_splits, group);
    if (!fo_split_is_valid(count)) bad = group, count = 0;
    own += count;
  }
  int64_t through = sum_through_lane(own, threadIdx.x), total = __shfl_sync(ALL_LANES, through, WARP - 1);
  bool counts_are_valid = __all_sync(ALL_LANES, bad < 0);
  if (counts_are_valid && total == args.rows) {
    for (int64_t group = first, end = through - own; group < last; group++) {
      end += fo_load_index(&args.m_splits, group);
      fo_store_offset(&args.offsets, group, end);
    }
  } else if (counts_are_valid) {
    FAIL_ASSERTION("linear", "sum(m_splits) == rows", FO_BAD_TOTAL, (long long)total, (long long)args.rows);
  } else if (bad >= 0) {
    FAIL_ASSERTION("linear", "0 <= m_splits[i] < 2^31", FO_BAD_SPLIT, (long long)bad,
                   (long long)fo_load_index(&args.m_splits, bad));
  }
}

void split_offsets_cuda(const split_offsets_args *args, const fo_gpu *gpu) {
  if (args->offsets.shape[0] > 0) launch_early(add_up_splits, {1, WARP}, gpu, *args);
}

typedef struct {
  fo_tensor offsets;
  int32_t ends[FO_MAX_LISTED_GROUPS];
} known_offsets;

static __global__ void __launch_bounds__(FO_MAX_LISTED_GROUPS)
    write_offsets(const __grid_constant__ known_offsets known) {
  await_previous_kernel();
  fo_store_offset(&known.offsets, threadIdx.x, known.ends[threadIdx.x]);
}

void host_split_offsets_cuda(const host_split_offsets_args *args, const fo_gpu *gpu) {
  unsigned groups = (unsigned)args->m_splits.count;
  known_offsets known = {.offsets = args->offsets};
  int32_t end = 0;
  for (unsigned group = 0; group < groups; group++) known.ends[group] = end += (int32_t)args->m_splits.values[group];
  if (groups > 0) launch_early(write_offsets, {1, groups}, gpu, known);
}

enum { CHECKING_THREADS = 256 };

// One block. It names the first bad offset, since that may make valid ones after it look bad.
static __global__ void __launch_bounds__(CHECKING_THREADS)
    copy_valid_offsets(const __grid_constant__ check_offsets_args args) {
  __shared__ int first_bad;
  await_previous_kernel();
  int groups = (int)args.offsets.shape[0];
  if (threadIdx.x == 0) first_bad = groups;
  __syncthreads();
  for (int group = threadIdx.x; group < groups; group += CHECKING_THREADS) {
    if (!fo_group_is_valid(&args.offsets, group, args.rows)) atomicMin(&first_bad, group);
    fo_store_offset(&args.checked, group, fo_load_index(&args.offsets, group));
  }
  __syncthreads();
  if (threadIdx.x > 0 || first_bad == groups) return;
  long long start = fo_group_end(&args.offsets, first_bad - 1, args.rows),
            end = fo_load_index(&args.offsets, first_bad);
  FAIL_ASSERTION("grouped_linear", "0 <= offsets[i - 1] <= offsets[i] <= rows", FO_BAD_OFFSET, (long long)first_bad,
                 end, start, (long long)args.rows);
}

void check_offsets_cuda(const check_offsets_args *args, const fo_gpu *gpu) {
  if (args->offsets.shape[0] > 0) launch_early(copy_valid_offsets, {1, CHECKING_THREADS}, gpu, *args);
}
