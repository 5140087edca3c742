// Each GEMM runs on the Hopper kernel where that applies, and otherwise as a dense GEMM over all of a chunk's rows.
#include "loss/gemms.h"

#include "common/launch.cuh"
#include "common/packet.cuh"
#include "gemm/hopper.h"
#include "loss/rows.h"
#include "ops/gemm.h"

static void run_dense_gemm(const fo_head_chunk &chunk, dense_gemm_args gemm, const fo_gpu *gpu) {
  gemm.workspace = chunk.workspace, gemm.tf32 = chunk.tf32;
  dense_gemm_cuda(&gemm, gpu);
}

bool form_logits(const fo_head_chunk &chunk, const fo_tensor &bias, const int32_t *count, const fo_gpu *gpu) {
  if (tries_hopper(gpu) && logits_on_hopper(chunk, bias, count, gpu)) return true;
  run_dense_gemm(chunk, {.x = chunk.packed, .weight = chunk.weight, .bias = bias, .y = chunk.factors}, gpu);
  return false;
}

// The label's term dwarfs the others, and each one that is added after it is rounded to its size. That shows in fp32,
// where the sum is therefore made from shorter ones.
static int64_t classes_a_sum(const fo_head_chunk &chunk) {
  constexpr int64_t most_sums = 32;
  int64_t classes = chunk.weight.shape[0];
  return chunk.weight.dtype != FO_F32 || chunk.tf32 ? classes : fo_ceil_div(classes, most_sums * PACKET) * PACKET;
}

// With no `parts`, the GEMM is rounded straight into dhidden, and scaled there.
static void form_dhidden_in_place(const fo_head_chunk &chunk, const fo_gpu *gpu) {
  fo_tensor weight = fo_transposed(&chunk.weight, 0);
  grouped_gemm_args gemm = {
      .x = chunk.factors,
      .weight = fo_as_one_group(&weight),
      .offsets = {(void *)chunk.count, FO_I32, 0, {1}},
      .scatter = {(void *)chunk.order, FO_I32, 0, {chunk.factors.shape[0]}, {1}},
      .y = chunk.dhidden,
      .tf32 = chunk.tf32,
  };
  if (chunk.factors.shape[0] > 0) grouped_gemm_cuda(&gemm, gpu);
  combine_parts(chunk, 0, gpu);
}

static void form_dhidden(const fo_head_chunk &chunk, const fo_gpu *gpu) {
  if (!fo_given(&chunk.parts)) return form_dhidden_in_place(chunk, gpu);
  if (tries_hopper(gpu) && dhidden_parts_on_hopper(chunk, gpu)) {
    return combine_parts(chunk, (int)chunk.parts.shape[0], gpu);
  }
  fo_tensor part = fo_group_part(&chunk.parts, 0);
  part.shape[0] = chunk.factors.shape[0];
  fo_tensor weight = fo_transposed(&chunk.weight, 0);
  int64_t classes = weight.shape[1], step = classes_a_sum(chunk);
  for (int64_t first = 0; first < classes; first += step) {
    int64_t count = fo_min(step, classes - first);
    dense_gemm_args gemm = {
        .x = fo_columns(&chunk.factors, first, count),
        .weight = fo_columns(&weight, first, count),
        .y = part,
        .accumulate = first > 0,
    };
    run_dense_gemm(chunk, gemm, gpu);
  }
  combine_parts(chunk, 1, gpu);
}

static void form_dweight(const fo_head_chunk &chunk, const fo_gpu *gpu) {
  if (tries_hopper(gpu) && dweight_on_hopper(chunk, gpu)) return;
  clear_uncounted_factors(chunk, gpu);
  dense_gemm_args gemm = {
      .x = fo_transposed(&chunk.factors, 0),
      .weight = fo_transposed(&chunk.packed, 0),
      .y = chunk.dweight,
      .accumulate = chunk.accumulate,
  };
  run_dense_gemm(chunk, gemm, gpu);
}

void form_gradients(const fo_head_chunk &chunk, bool repacked, const fo_gpu *gpu) {
  if (fo_given(&chunk.dhidden)) form_dhidden(chunk, gpu);
  if (fo_given(&chunk.dweight) && repacked) pack_rows(chunk, true, gpu);
  if (fo_given(&chunk.dweight)) form_dweight(chunk, gpu);
  if (fo_given(&chunk.dbias)) sum_factors_for_dbias(chunk, gpu);
}
