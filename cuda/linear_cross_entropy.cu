#include "common/launch.cuh"
#include "common/runs.cuh"
#include "gemm/hopper.h"
#include "loss/gemms.h"
#include "loss/rows.h"
#include "ops/gemm.h"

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
  if (!form_logits(chunk, args.bias, rows.count, gpu)) rows.count = chunk.count;
  fo_logit_rows_cuda(&rows, gpu);
  return scaled;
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
