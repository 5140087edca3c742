// Each GEMM runs on the Hopper kernel where that applies, and otherwise as a dense GEMM over all of a chunk's rows.
#include "common/launch.cuh"
#include "common/runs.cuh"
#include "gemm/hopper.h"
#include "loss/rows.h"
#include "ops/gemm.h"

static void run_dense_gemm(const fo_head_chunk &chunk, dense_gemm_args gemm, const fo_gpu *gpu) {
  gemm.workspace = chunk.workspace, gemm.tf32 = chunk.tf32;
  dense_gemm_cuda(&gemm, gpu);
}

static bool suits_exponentials(const head_loss_args &args) {
  return args.hidden.dtype == FO_BF16 && fo_given(&args.sums) && args.label_smoothing == 0 &&
         args.softcap <= (float)LARGEST_QUICK_CAP && !fo_given(&args.entropy) && !fo_given(&args.predicted) &&
         !fo_given(&args.dentropy);
}

// Makes the tokens' results and the factors. Returns whether a row's scale may be other than 1.
static bool run_softmax(const head_loss_args &args, const fo_head_chunk &chunk, const fo_gpu *gpu) {
  fo_logit_rows rows = fo_chunk_logit_rows(&args, &chunk);
  pack_rows(chunk, false, gpu);
  bool scaled = false;
  if (tries_hopper(gpu) && suits_exponentials(args)) {
    int32_t *redone = (int32_t *)args.counts.data + args.counts.shape[0] - 1;
    prepare_exponentials(args, chunk, redone, gpu);
    scaled = exponentials_on_hopper(chunk, args.bias, exponentials_of(args), fo_wants_factors(&args), gpu);
    if (scaled) normalise_exponentials(args, chunk, redone, gpu), rows.count = redone;
  }
  if (!tries_hopper(gpu) || !logits_on_hopper(chunk, args.bias, rows.count, gpu)) {
    rows.count = chunk.count;
    run_dense_gemm(chunk, {.x = chunk.packed, .weight = chunk.weight, .bias = args.bias, .y = chunk.factors}, gpu);
  }
  fo_logit_rows_cuda(&rows, gpu);
  return scaled;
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

// Unless `repacked`, `packed` already holds the rows of `hidden`, and their scales are 1.
static void form_gradients(const fo_head_chunk &chunk, bool repacked, const fo_gpu *gpu) {
  if (fo_given(&chunk.dhidden)) form_dhidden(chunk, gpu);
  if (fo_given(&chunk.dweight) && repacked) pack_rows(chunk, true, gpu);
  if (fo_given(&chunk.dweight)) form_dweight(chunk, gpu);
  if (fo_given(&chunk.dbias)) sum_factors_for_dbias(chunk, gpu);
}

void head_loss_cuda(const head_loss_args *args, const fo_gpu *gpu) {
  order_tokens(*args, gpu);
  for (int64_t index = 0; index < fo_chunk_count(args->hidden.shape[0], args->factors.shape[0]); index++) {
    fo_head_chunk chunk = HEAD_CHUNK_OF(args, index, fo_incoming{.gain = 1.0f});
    form_gradients(chunk, chunk.factors.shape[0] > 0 && run_softmax(*args, chunk, gpu), gpu);
  }
}

void head_gradients_of_kept_cuda(const head_gradients_of_kept_args *args, const fo_gpu *gpu) {
  fo_incoming late = {args->dlosses, args->divisor, 1.0f};
  form_gradients(HEAD_CHUNK_OF(args, 0, late), true, gpu);
}

enum { SCALING_THREADS = 256 };

template <fo_dtype T>
static __global__ void __launch_bounds__(SCALING_THREADS)
    scale_elements(const __grid_constant__ fo_tensor from, const __grid_constant__ fo_tensor to,
                   const __grid_constant__ fo_incoming incoming, bool aligned) {
  await_previous_kernel();
  int64_t step = (int64_t)gridDim.x * SCALING_THREADS * PACKET, elements = from.shape[1];
  for (int64_t i = ((int64_t)blockIdx.x * SCALING_THREADS + threadIdx.x) * PACKET; i < elements; i += step) {
    column_run run = {0, i, (int)fo_min(PACKET, elements - i), aligned && i + PACKET <= elements};
    float values[PACKET];
    load_run<FO_F32>(from, run, values);
    float scale = fo_incoming_at(&incoming, 0);
    for (float &value : values) value *= scale;
    store_run<T>(to, run, values);
  }
}

void scale_gradient_cuda(const scale_gradient_args *args, const fo_gpu *gpu) {
  int64_t elements = args->gradient.shape[0];
  if (elements == 0) return;
  fo_tensor from = fo_as_one_group(&args->gradient), to = fo_as_one_group(&args->scaled);
  bool aligned = from.strides[1] == 1 && to.strides[1] == 1 && ((uintptr_t)from.data | (uintptr_t)to.data) % 16 == 0;
  launch_early(FOR_DTYPE(scale_elements, to.dtype),
               {looping_blocks(elements, SCALING_THREADS * (int)PACKET), SCALING_THREADS}, gpu, from, to,
               fo_incoming{args->dloss, args->divisor, args->gain}, aligned);
}
