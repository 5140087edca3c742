#include "ops/lora.h"

#include "common/launch.cuh"
#include "gemm/hopper.h"

enum { SLOT_THREADS = 256, JOBS_A_LAUNCH = 8 };  // which fit in the 4 KiB of a kernel's parameters

// With fewer rows the Hopper kernel leaves SMs idle, and a second pass over y costs little.
enum { LEAST_HOPPER_ROWS = 512 };

typedef struct {
  lora_slots_args args;
  int dims[3];  // those of the first slot, from the outermost in memory to the innermost
  int64_t sizes[3];
} slot_job;

typedef struct {
  slot_job jobs[JOBS_A_LAUNCH];
} slot_jobs;

// A row of the grid for each job. Its matrices are only a rank wide, so it is enough that the writes are coalesced.
static __global__ void __launch_bounds__(SLOT_THREADS) fill_slots(const __grid_constant__ slot_jobs all) {
  await_previous_kernel();
  const slot_job &job = all.jobs[blockIdx.y];
  int64_t values = job.sizes[0] * job.sizes[1] * job.sizes[2], step = (int64_t)gridDim.x * SLOT_THREADS;
  for (int64_t i = (int64_t)blockIdx.x * SLOT_THREADS + threadIdx.x; i < values; i += step) {
    int64_t line = i / job.sizes[2], inner = i - line * job.sizes[2];
    int64_t outer = line / job.sizes[1], middle = line - outer * job.sizes[1], place[3];
#pragma unroll
    for (int dim = 0; dim < 3; dim++) place[dim] = dim == job.dims[0] ? outer : dim == job.dims[1] ? middle : inner;
    fo_fill_lora_slots(&job.args, place);
  }
}

static slot_job job_of(const lora_slots_args &args) {
  const fo_tensor &slots = args.slots;
  int64_t sizes[] = {slots.shape[0], slots.shape[1], fo_min(slots.shape[2], args.rank)};
  slot_job job = {args};
  for (int dim = 0; dim < 3; dim++) {
    int place = 0;
    for (int other = 0; other < 3; other++) {
      place += slots.strides[other] > slots.strides[dim] || (slots.strides[other] == slots.strides[dim] && other < dim);
    }
    job.dims[place] = dim, job.sizes[place] = sizes[dim];
  }
  return job;
}

void lora_slots_cuda_each(const lora_slots_args *calls, int64_t count, const fo_gpu *gpu) {
  for (int64_t first = 0; first < count; first += JOBS_A_LAUNCH) {
    slot_jobs all = {};
    unsigned jobs = (unsigned)fo_min(JOBS_A_LAUNCH, count - first);
    int64_t most = 1;
    for (unsigned i = 0; i < jobs; i++) {
      const slot_job &job = all.jobs[i] = job_of(calls[first + i]);
      most = fo_max(most, job.sizes[0] * job.sizes[1] * job.sizes[2]);
    }
    launch_early(fill_slots, {{looping_blocks(most, SLOT_THREADS), jobs}, SLOT_THREADS}, gpu, all);
  }
}

void lora_gemm_cuda(const lora_gemm_args *args, const fo_gpu *gpu) {
  if (tries_hopper(gpu) && args->y.shape[0] >= LEAST_HOPPER_ROWS && args->y.shape[1] > 0) {
    grouped_gemm_args whole = {
        .x = args->x,
        .weight = fo_as_one_group(&args->weight),
        .bias = fo_given(&args->bias) ? fo_as_one_group(&args->bias) : args->bias,
        .low = args->low,
        .low_weight = fo_as_one_group(&args->low_weight),
        .y = args->y,
    };
    if (launch_on_hopper(whole, gpu)) return;
  }
  dense_gemm_args gemms[] = {fo_lora_part(args, false), fo_lora_part(args, true)};
  for (const dense_gemm_args &gemm : gemms) dense_gemm_cuda(&gemm, gpu);
}
