// Scratch memory and NumPy's BLAS, for the CPU's GEMMs.
//
// Both are called without the GIL. When one fails, the kernel must return, and the binding raises the reason.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// A dense fp32 matrix.
typedef struct {
  float *data;
  int64_t rows, columns;
  bool column_major;
} fo_block;

// For the module's start. Returns false with a Python exception set.
bool fo_blas_init(void);

// NULL on failure.
float *fo_borrow_scratch(int64_t floats);
void fo_return_scratch(float *scratch);

// c = a b. No size is zero.
bool fo_sgemm(fo_block a, fo_block b, fo_block c, bool in_fp64);
