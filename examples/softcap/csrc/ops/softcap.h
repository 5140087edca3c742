// y = cap * tanh(x / cap).
//
// An op's header holds its formula, a table of arguments for each kernel, and the math that both back ends share. One
// table gives a kernel its C struct, its validation and its torch.library schema. Its columns are:
//   Role        IN, OUT, OPTIONAL_IN and OPTIONAL_OUT for arrays; LIST_IN, OPTIONAL_LIST_IN and LIST_OUT for one array
//               or a list of up to 256, taken without a copy; INTEGERS for a list of numbers; REAL, INTEGER, FLAG and
//               CHOICE for scalars.
//   Name        The struct's field, and the word that error messages use.
//   Dtype       Arrays with the same capital letter share one of fp32, bf16 and fp16. f is fp32, i is int32 or int64,
//               and b is uint8.
//   Dimensions  Equal names have equal sizes, and a number is a fixed size. A ? after the first lets it be missing. An
//               array declared "... columns" arrives as a matrix whose rows are its leading dimensions. A CHOICE lists
//               its strings here.
// csrc/kernel.h and csrc/tensor.h have the full contract. A new norm needs only its math: csrc/ops/norm.h lists the
// functions, and FO_CPU_NORM and FO_CUDA_NORM make its kernels.
#pragma once

#include "kernel.h"

#define SOFTCAP_FORWARD(ARG)      \
  ARG(IN, x, "T", "... columns")  \
  ARG(OUT, y, "T", "... columns") \
  ARG(REAL, cap, "", "")
FO_DECLARE(softcap_forward, SOFTCAP_FORWARD)

#define SOFTCAP_BACKWARD(ARG)      \
  ARG(IN, x, "T", "... columns")   \
  ARG(IN, dy, "T", "... columns")  \
  ARG(OUT, dx, "T", "... columns") \
  ARG(REAL, cap, "", "")
FO_DECLARE(softcap_backward, SOFTCAP_BACKWARD)

// Each handles one element, and counts them row by row.
FO_INLINE void fo_softcap_forward(const softcap_forward_args *args, int64_t index) {
  int64_t row = index / args->x.shape[1], column = index % args->x.shape[1];
  float t = tanhf(fo_load(&args->x, fo_offset(&args->x, row, column)) / args->cap);
  fo_store(&args->y, fo_offset(&args->y, row, column), args->cap * t);
}

FO_INLINE void fo_softcap_backward(const softcap_backward_args *args, int64_t index) {
  int64_t row = index / args->x.shape[1], column = index % args->x.shape[1];
  float t = tanhf(fo_load(&args->x, fo_offset(&args->x, row, column)) / args->cap);
  float dy = fo_load(&args->dy, fo_offset(&args->dy, row, column));
  fo_store(&args->dx, fo_offset(&args->dx, row, column), dy * (1 - t * t));
}
