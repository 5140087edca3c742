#include "common/launch.cuh"
#include "loss/divergence.h"
#include "loss/gemms.h"
#include "loss/rows.h"

static void project(const fo_head_chunk &chunk, const fo_tensor &bias, const fo_gpu *gpu) {
  pack_rows(chunk, false, gpu);
  form_logits(chunk, bias, chunk.count, gpu);
}

void head_divergence_cuda(const head_divergence_args *args, const fo_gpu *gpu) {
  head_loss_args student = fo_student_head(args), teacher = fo_teacher_head(args);
  order_tokens(student, gpu);
  for (int64_t index = 0; index < fo_chunk_count(args->hidden.shape[0], args->factors.shape[0]); index++) {
    fo_head_chunk chunk = HEAD_CHUNK_OF(&student, index, fo_incoming{.gain = 1.0f});
    fo_head_chunk teacher_chunk = HEAD_CHUNK_OF(&teacher, index, fo_incoming{.gain = 1.0f});
    if (chunk.factors.shape[0] > 0) {
      project(teacher_chunk, teacher.bias, gpu);
      project(chunk, student.bias, gpu);
      compare_rows(fo_divergence_rows_of(args, &chunk, &teacher_chunk), gpu);
    }
    form_gradients(chunk, args->hidden.dtype == FO_F16, gpu);  // Only in fp16 can a row's scale be other than 1.
  }
}

enum { LABELLING_THREADS = 256 };

static __global__ void __launch_bounds__(LABELLING_THREADS)
    label_tokens(const __grid_constant__ mask_labels_args args) {
  await_previous_kernel();
  int64_t first = (int64_t)blockIdx.x * LABELLING_THREADS + threadIdx.x, step = (int64_t)gridDim.x * LABELLING_THREADS;
  for (int64_t token = first; token < args.labels.shape[0]; token += step) fo_label_by_mask(&args, token);
}

void mask_labels_cuda(const mask_labels_args *args, const fo_gpu *gpu) {
  if (args->labels.shape[0] == 0) return;
  launch_early(label_tokens, {looping_blocks(args->labels.shape[0], LABELLING_THREADS), LABELLING_THREADS}, gpu, *args);
}
