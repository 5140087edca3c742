// A dense linear layer's GEMMs. On the GPU they are cuBLASLt's, where that takes the strides.
// Leading dimensions must merge into one stride. `workspace` is scratch memory for cuBLASLt, and unused on the CPU.
#pragma once

#include "kernel.h"

// y = x weight^T + bias, or with `accumulate`, y += that. y has the operands' dtype or is fp32.
#define DENSE_GEMM(ARG)                     \
  ARG(IN, x, "T", "... inputs")             \
  ARG(IN, weight, "T", "outputs inputs")    \
  ARG(OPTIONAL_IN, bias, "T", "outputs")    \
  ARG(OUT, y, "Y", "... outputs")           \
  ARG(OPTIONAL_OUT, workspace, "f", "room") \
  ARG(FLAG, accumulate, "", "")             \
  ARG(FLAG, tf32, "", "")
FO_DECLARE(dense_gemm, DENSE_GEMM)

// dx = dy weight, or with `accumulate`, dx += that; and dweight = dy^T x. One call spares the caller three transposed
// views, each of which costs about as much as a launch. dweight has the operands' dtype or is fp32.
#define DENSE_GRADIENTS(ARG)                        \
  ARG(IN, dy, "T", "... outputs")                   \
  ARG(OPTIONAL_IN, x, "T", "... inputs")            \
  ARG(IN, weight, "T", "outputs inputs")            \
  ARG(OPTIONAL_OUT, dx, "T", "... inputs")          \
  ARG(OPTIONAL_OUT, dweight, "G", "outputs inputs") \
  ARG(OPTIONAL_OUT, workspace, "f", "room")         \
  ARG(FLAG, accumulate, "", "")                     \
  ARG(FLAG, tf32, "", "")
FO_DECLARE(dense_gradients, DENSE_GRADIENTS)
