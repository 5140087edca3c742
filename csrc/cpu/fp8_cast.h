// fp8_cast on the CPU, for kernels that compute the values which they cast.
#pragma once

#include "ops/fp8_cast.h"

// `read` gives columns `start` to `start + count` of a row, in place of x's.
typedef struct {
  void (*read)(const void *args, int64_t row, int64_t start, int count, float *values);
  const void *args;
} fo_cast_source;

bool fo_check_cast(const fp8_cast_args *args, fo_error *error);
void fo_cast_from(const fp8_cast_args *args, fo_cast_source source);
