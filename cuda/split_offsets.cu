#include "ops/split_offsets.h"

#include "common/launch.cuh"
#include "common/warp.cuh"

// One warp, each of whose lanes has a run of the groups.
static __global__ void __launch_bounds__(WARP) add_up_splits(const __grid_constant__ split_offsets_args args) {
  await_previous_kernel();
  int64_t groups = args.offsets.shape[0], run = fo_ceil_div(groups, WARP), own = 0;
  int64_t first = threadIdx.x * run, last = fo_min(first + run, groups);
  for (int64_t group = first; group < last; group++) own += fo_load_split(&args, group);
  int64_t through = sum_through_lane(own, threadIdx.x);
  bool sound = __shfl_sync(ALL_LANES, through, WARP - 1) == args.rows;
  int64_t end = through - own;
  for (int64_t group = first; group < last; group++) {
    end += fo_load_split(&args, group);
    fo_store_offset(&args.offsets, group, sound ? end : -1);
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
