// The fused loss's three GEMMs on the Hopper kernel, which reads on the device how many of a chunk's rows count.
#include "gemm/hopper.h"
#include "gemm/hopper/kernel.cuh"
#include "ops/gemm.h"

static bool set_counted_left(const fo_tensor &matrix, const int32_t *count, gemm_problem *problem) {
  problem->ragged = true;
  return set_left(matrix, {}, {(void *)count, FO_I32, 0, {1}}, problem);
}

static bool set_logits(const fo_head_chunk &chunk, const fo_tensor &bias, const int32_t *count, gemm_problem *problem) {
  problem->out_rows = (uint32_t)chunk.factors.shape[0];
  fo_tensor padded = chunk.factors;
  padded.shape[1] = fo_ceil_div(padded.shape[1], FO_FACTOR_COLUMNS) * FO_FACTOR_COLUMNS;
  fo_tensor biases = fo_given(&bias) ? fo_as_one_group(&bias) : bias;
  biases.shape[1] = padded.shape[1];  // The kernel reads no further than the last class.
  return set_counted_left(chunk.packed, count, problem) && set_weights(fo_as_one_group(&chunk.weight), NULL, problem) &&
         view_bias(biases, problem) && view_rows(padded, &problem->out);
}

bool logits_on_hopper(const fo_head_chunk &chunk, const fo_tensor &bias, const int32_t *count, const fo_gpu *gpu) {
  gemm_problem problem = {};
  return set_logits(chunk, bias, count, &problem) && launch_rows(problem, {}, chunk.weight.dtype, {}, gpu);
}

bool exponentials_on_hopper(const fo_head_chunk &chunk, const fo_tensor &bias, const row_exponentials &rows,
                            bool stored, const fo_gpu *gpu) {
  gemm_problem problem = {};
  if (!set_logits(chunk, bias, chunk.count, &problem)) return false;
  if (!stored) problem.out = {};
  return launch_tiles(hopper_gemm<FO_BF16, WIDE_TILE, exponentials_epilogue>,
                      hopper_gemm<FO_BF16, NARROW_TILE, exponentials_epilogue>, true, problem, {}, gpu,
                      exponentials_epilogue{rows});
}

bool dhidden_parts_on_hopper(const fo_head_chunk &chunk, const fo_gpu *gpu) {
  fo_tensor weight = fo_transposed(&chunk.weight, 0);
  gemm_problem problem = {.splits = (int)chunk.parts.shape[0], .out_dtype = FO_F32};
  if (!set_counted_left(chunk.factors, chunk.count, &problem) ||
      !set_weights(fo_as_one_group(&weight), NULL, &problem) ||
      !view_rows(fo_group_part(&chunk.parts, 0), &problem.out))
    return false;
  // A cluster's blocks share barriers and must take equally many stages, so all splits are equally deep. TMA fills what
  // lies past the last class with zeros.
  problem.depth = (int)fo_ceil_div(problem.depth, (int64_t)problem.splits * BOX) * BOX;
  splits_epilogue epilogue = {chunk.parts.strides[0] * (int64_t)sizeof(float)};
  return launch_gemm(problem, epilogue, weight.dtype, {}, gpu);
}

bool dweight_on_hopper(const fo_head_chunk &chunk, const fo_gpu *gpu) {
  gemm_problem problem = {.skip_empty_groups = chunk.accumulate};
  weight_gradient_epilogue epilogue = {.accumulate = chunk.accumulate, .rounded_later = true};
  return view_dweight(fo_as_one_group(&chunk.dweight), &problem, &epilogue) && !epilogue.transposed &&
         set_counted_left(chunk.factors, chunk.count, &problem) && set_right_rows(chunk.packed, &problem) &&
         launch_weight_gradient(problem, epilogue, chunk.weight.dtype, {}, gpu);
}
