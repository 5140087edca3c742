// What comes before and after the GEMM that makes exponentials. It is all bf16.
#include "common/launch.cuh"
#include "common/row_sum.cuh"
#include "common/runs.cuh"
#include "loss/rows.h"

enum { PREPARING_THREADS = 256, PREPARING_WARPS = PREPARING_THREADS / WARP, FINALIZING_THREADS = WARP * WARP };

typedef struct {
  fo_head_chunk chunk;
  row_exponentials rows;
  fo_tensor bias, labels, losses;
  fo_incoming incoming;
  float logit_scale, z_loss;
  bool wants_factors;
  int32_t *redone;
} exponentials_job;

static exponentials_job job_of(const head_loss_args &args, const fo_head_chunk &chunk, int32_t *redone) {
  return {
      .chunk = chunk,
      .rows = exponentials_of(args),
      .bias = args.bias,
      .labels = args.labels,
      .losses = args.losses,
      .incoming = {args.dlosses, args.divisor, args.gain},
      .logit_scale = args.logit_scale,
      .z_loss = args.z_loss,
      .wants_factors = fo_wants_factors(&args),
      .redone = redone,
  };
}

// A warp for each row. The labels have been checked, but another stream could have written to them since.
static __global__ void __launch_bounds__(PREPARING_THREADS)
    find_shifts(const __grid_constant__ exponentials_job job, bool whole) {
  await_previous_kernel();
  const fo_head_chunk &chunk = job.chunk;
  int64_t row = (int64_t)blockIdx.x * PREPARING_WARPS + threadIdx.y, width = chunk.packed.shape[1];
  if (row == 0 && threadIdx.x == 0) *job.redone = 0;
  if (row >= *chunk.count) return;
  int64_t label = fo_load_index(&job.labels, chunk.order[row]);
  bool known = label >= 0 && label < chunk.weight.shape[0];
  float logit = 0.0f, hidden[PACKET], weight[PACKET], slope;
#pragma unroll 4
  for (int64_t column = threadIdx.x * PACKET; known && column < width; column += WARP * PACKET) {
    int count = (int)fo_min(PACKET, width - column);
    load_run<FO_BF16>(chunk.packed, {row, column, count, whole}, hidden);
    load_run<FO_BF16>(chunk.weight, {label, column, count, whole}, weight);
    for (int i = 0; i < PACKET; i++) logit = fmaf(hidden[i], weight[i], logit);
  }
  sum_over_lanes<1>(&logit, WARP);
  if (threadIdx.x > 0) return;
  if (known && fo_given(&job.bias)) logit += fo_load(&job.bias, label * job.bias.strides[0]);
  job.rows.shifts[row] = known ? any_exponent_of(job.rows, fo_round(FO_BF16, logit), 0.0f, &slope) : NAN;
  job.rows.labels[row] = known ? (int32_t)label : -1;
}

void prepare_exponentials(const head_loss_args &args, const fo_head_chunk &chunk, int32_t *redone, const fo_gpu *gpu) {
  unsigned blocks = (unsigned)fo_ceil_div(chunk.factors.shape[0], PREPARING_WARPS);
  launch_early(find_shifts, {blocks, {WARP, PREPARING_WARPS}}, gpu, job_of(args, chunk, redone),
               in_packets(chunk.packed, 2) && in_packets(chunk.weight, 2));
}

// The gradient is growth * exponentials / total - 1 at the label. So all but the label's factor are already right.
static __device__ __forceinline__ bool finalize_row(const exponentials_job &job, int64_t row, float total) {
  const fo_head_chunk &chunk = job.chunk;
  int32_t label = job.rows.labels[row], token = chunk.order[row];
  if (label < 0) return false;
  float logit = job.rows.label_logits[row], slope;
  float own = approximate_exp2(any_exponent_of(job.rows, logit, job.rows.shifts[row], &slope));
  float loss = log1pf((total - own) / own), lse = any_exponent_of(job.rows, logit, 0.0f, &slope) / LOG2_E + loss;
  float growth = 1.0f + 2.0f * job.z_loss * lse;
  if (!(own > 0x1p-30f && total < 0x1p60f && fabsf(growth) > 0x1p-10f)) return false;
  if (fo_given(&job.losses)) fo_store(&job.losses, token * job.losses.strides[0], loss + job.z_loss * lse * lse);
  chunk.row_scales[row] = fo_incoming_at(&job.incoming, token) * job.logit_scale * growth / total;
  if (job.wants_factors)
    fo_store(&chunk.factors, fo_offset(&chunk.factors, row, label), slope * (own - total / growth));
  return true;
}

// A block is 32 rows across, and its 32 warps share each row's sums.
static __global__ void __launch_bounds__(FINALIZING_THREADS)
    finalize_rows(const __grid_constant__ exponentials_job job) {
  __shared__ float by_warp[WARP][WARP];
  await_previous_kernel();
  int64_t row = (int64_t)blockIdx.x * WARP + threadIdx.x,
          parts = fo_ceil_div(job.chunk.weight.shape[0], FO_SUM_COLUMNS);
  int count = *job.chunk.count;
  float total = 0.0f;
#pragma unroll 8
  for (int64_t part = threadIdx.y; row < count && part < parts; part += WARP) {
    total += job.rows.sums[part * job.rows.pitch + row];
  }
  by_warp[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y > 0 || row >= count) return;
  double whole = 0;
  for (const auto &sums : by_warp) whole += sums[threadIdx.x];
  if (!finalize_row(job, row, (float)whole)) *job.redone = count;
}

void normalise_exponentials(const head_loss_args &args, const fo_head_chunk &chunk, int32_t *redone,
                            const fo_gpu *gpu) {
  unsigned blocks = (unsigned)fo_ceil_div(chunk.factors.shape[0], WARP);
  launch_early(finalize_rows, {blocks, {WARP, WARP}}, gpu, job_of(args, chunk, redone));
}
