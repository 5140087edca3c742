// The divergence between the distributions of a student's head and a teacher's, a chunk of tokens at a time.
//
//   z = softcap tanh(logit_scale (hidden weight^T + bias) / softcap),  p = softmax(z),  and the teacher's q likewise
//   loss = KL(q, p) at beta 0,  KL(p, q) at beta 1,  and between them
//          beta KL(q, m) + (1 - beta) KL(p, m),  where m = beta q + (1 - beta) p
//   entropy = -sum(p log(p))
//
// Each side's logits are rounded to its dtype, and everything after them is fp32. A temperature is the caller's to
// divide into the caps and the scales. Chunks, factors and gradients are those of linear_cross_entropy.h.
#pragma once

#include "ops/linear_cross_entropy.h"

enum { FO_MASKED_LABEL = -1 };

// labels = 0 where `mask` is true or absent, and FO_MASKED_LABEL elsewhere: the form in which a head ignores tokens.
#define MASK_LABELS(ARG)                \
  ARG(OPTIONAL_IN, mask, "m", "tokens") \
  ARG(OUT, labels, "i", "tokens")
FO_DECLARE(mask_labels, MASK_LABELS)

FO_INLINE void fo_label_by_mask(const mask_labels_args *args, int64_t token) {
  const fo_tensor *mask = &args->mask;
  bool counts = mask->dtype == FO_BOOL ? ((const uint8_t *)mask->data)[token * mask->strides[0]] != 0
                                       : !fo_given(mask) || fo_load_index(mask, token) != 0;
  ((int32_t *)args->labels.data)[token * args->labels.strides[0]] = counts ? 0 : FO_MASKED_LABEL;
}

// The tokens' results, and the student's gradients of the sum over tokens of gain * dlosses * loss.
// `factors` and `teacher_logits` are contiguous and start at a multiple of 16 bytes.
#define HEAD_DIVERGENCE(ARG)                                                            \
  ARG(IN, hidden, "T", "tokens width")                                                  \
  ARG(IN, weight, "T", "classes width")                                                 \
  ARG(OPTIONAL_IN, bias, "T", "classes")                                                \
  ARG(IN, labels, "i", "tokens") /* from mask_labels */                                 \
  ARG(IN, teacher_hidden, "U", "tokens teacher_width")                                  \
  ARG(IN, teacher_weight, "U", "classes teacher_width")                                 \
  ARG(OPTIONAL_IN, teacher_bias, "U", "classes")                                        \
  ARG(OPTIONAL_IN, dlosses, "f", "incoming?")                                           \
  ARG(REAL, gain, "", "")                                                               \
  ARG(OPTIONAL_OUT, losses, "f", "tokens")                                              \
  ARG(OPTIONAL_OUT, entropy, "f", "tokens")                                             \
  CHUNK_STATE(ARG, OUT)                                                                 \
  ARG(FLAG, keep, "", "")                                                               \
  ARG(OUT, teacher_logits, "U", "chunk padded")                                         \
  ARG(OUT, teacher_packed, "U", "chunk teacher_width")                                  \
  HEAD_GRADIENTS(ARG)                                                                   \
  ARG(REAL, beta, "", "")                                                               \
  ARG(REAL, complement, "", "") /* 1 - beta, which fp32 would lose for a beta near 1 */ \
  ARG(REAL, softcap, "", "")    /* 0 for none */                                        \
  ARG(REAL, logit_scale, "", "")                                                        \
  ARG(REAL, teacher_softcap, "", "")                                                    \
  ARG(REAL, teacher_logit_scale, "", "")
FO_DECLARE(head_divergence, HEAD_DIVERGENCE)

#define SAME_FIELD(role, name, dtype, dims) head.name = args->name;

// Each side as `head_loss` would be given it, for the steps that the two kernels share.
static inline head_loss_args fo_student_head(const head_divergence_args *args) {
  head_loss_args head;
  memset(&head, 0, sizeof head);
  CHUNK_STATE(SAME_FIELD, OUT)
  HEAD_GRADIENTS(SAME_FIELD)
  head.hidden = args->hidden, head.weight = args->weight, head.bias = args->bias;
  head.labels = args->labels, head.ignore_index = FO_MASKED_LABEL;
  head.dlosses = args->dlosses, head.gain = args->gain, head.keep = args->keep;
  head.losses = args->losses, head.entropy = args->entropy;
  head.softcap = args->softcap, head.logit_scale = args->logit_scale;
  head.tf32 = args->tf32 && args->hidden.dtype == FO_F32;
  return head;
}

// Only for making its logits: the results and the gradients in it are the student's.
static inline head_loss_args fo_teacher_head(const head_divergence_args *args) {
  head_loss_args head = fo_student_head(args);
  head.hidden = args->teacher_hidden, head.weight = args->teacher_weight, head.bias = args->teacher_bias;
  head.factors = args->teacher_logits, head.packed = args->teacher_packed;
  head.softcap = args->teacher_softcap, head.logit_scale = args->teacher_logit_scale;
  head.tf32 = args->tf32 && args->teacher_hidden.dtype == FO_F32;
  return head;
}
