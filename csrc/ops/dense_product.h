// y = x weight^T + bias, or with `accumulate`, y += that. On the GPU it is cuBLASLt's, where that takes the strides.
#pragma once

#include "kernel.h"

// y has the operands' dtype or is fp32. `workspace` is scratch memory for cuBLASLt, and unused on the CPU.
#define DENSE_PRODUCT(ARG)                  \
  ARG(IN, x, "T", "rows inputs")            \
  ARG(IN, weight, "T", "outputs inputs")    \
  ARG(OPTIONAL_IN, bias, "T", "outputs")    \
  ARG(OUT, y, "Y", "rows outputs")          \
  ARG(OPTIONAL_OUT, workspace, "f", "room") \
  ARG(FLAG, accumulate, "", "")             \
  ARG(FLAG, tf32, "", "")
FO_DECLARE(dense_product, DENSE_PRODUCT)
