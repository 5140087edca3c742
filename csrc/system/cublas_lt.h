// cuBLASLt 12 or 13, opened at first use. We declare the little of it that we call, as its header comes only in a
// package of 400 MB. A test holds the constants and sizes against that header.
#pragma once

#include "kernel.h"

enum { LT_OP_N = 0, LT_OP_T = 1 };
enum { LT_COMPUTE_32F = 68, LT_COMPUTE_32F_FAST_TF32 = 77 };
enum { LT_EPILOGUE_BIAS = 4, LT_REDUCTION_SCHEME_COMPUTE_TYPE = 2 };
enum { LT_MATMUL_DESC_TRANSA = 3, LT_MATMUL_DESC_TRANSB = 4, LT_MATMUL_DESC_EPILOGUE = 7 };
enum { LT_MATMUL_DESC_BIAS_POINTER = 8, LT_MATMUL_DESC_A_SCALE_POINTER = 17, LT_MATMUL_DESC_B_SCALE_POINTER = 18 };
enum {
  LT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1,
  LT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3,
  LT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5,
  LT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6,
  LT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7,
  LT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8,
};

// Descriptors grow between releases, so each has four times the room that 13.0 needs.
typedef struct {
  uint64_t opaque[128];
} lt_matmul;

typedef struct {
  uint64_t opaque[32];
} lt_layout;

typedef struct {
  uint64_t opaque[32];
} lt_preference;

typedef struct {
  uint64_t opaque[8];
} lt_algorithm;

typedef struct {
  lt_algorithm algorithm;
  uint64_t unread[4];
} lt_heuristic;

// Each function but `version` returns 0 on success. Those that start descriptors fill them on our stack, which costs
// less than a lock around shared ones would.
typedef struct {
  size_t (*version)(void);  // 10000 * major + 100 * minor + patch
  int (*create)(void **handle);
  int (*start_layout)(lt_layout *layout, size_t room, int dtype, uint64_t rows, uint64_t columns, int64_t leading);
  int (*start_matmul)(lt_matmul *matmul, size_t room, int compute_type, int scale_dtype);
  int (*set_matmul)(lt_matmul *matmul, int attribute, const void *value, size_t bytes);
  int (*start_preference)(lt_preference *preference, size_t room);
  int (*set_preference)(lt_preference *preference, int attribute, const void *value, size_t bytes);
  int (*choose)(void *handle, lt_matmul *matmul, lt_layout *a, lt_layout *b, lt_layout *c, lt_layout *d,
                lt_preference *preference, int wanted, lt_heuristic *best, int *found);
  int (*multiply)(void *handle, lt_matmul *matmul, const void *alpha, const void *a, lt_layout *a_layout, const void *b,
                  lt_layout *b_layout, const void *beta, const void *c, lt_layout *c_layout, void *d,
                  lt_layout *d_layout, const lt_algorithm *algorithm, void *workspace, size_t workspace_bytes,
                  void *stream);
  const char *path;
} fo_cublas_lt;

// Where to look if the process has no copy yet: folders, each ending in a slash and separated by colons. An empty one
// stands for the loader's own search path. Returns false when out of memory.
FO_EXTERN bool fo_cublas_lt_search(const char *folders);

// NULL where there is none that the driver can run.
FO_EXTERN const fo_cublas_lt *fo_cublas_lt_open(void);
