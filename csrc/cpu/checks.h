// What several kernels' `_check` functions ask. Each describes a fault in `error` and returns false.
#pragma once

#include "kernel.h"

const char *fo_float_name(fo_dtype dtype);

// An absent tensor passes.
bool fo_check_int32(const char *name, const fo_tensor *indices, fo_error *error);

bool fo_check_gemm_settings(int64_t tile_columns, int64_t cluster, int64_t band, fo_error *error);
#define CHECK_GEMM_SETTINGS(args, error) \
  fo_check_gemm_settings((args)->tile_columns, (args)->cluster, (args)->band, error)

// `grouped` may hold FO_MAX_GROUPS, or without offsets just one.
bool fo_check_groups(const char *name, const fo_tensor *grouped, const fo_tensor *offsets, fo_error *error);
bool fo_check_same_rows(const char *name, const fo_tensor *tensor, const char *other_name, const fo_tensor *other,
                        fo_error *error);
// A low-rank update has both its factors or neither, and `low` has the rows of `other`.
bool fo_check_update(const fo_tensor *low, const fo_tensor *low_weight, const char *other_name, const fo_tensor *other,
                     fo_error *error);
// A sum has its operands' dtype or is fp32.
bool fo_check_sum_dtype(const char *name, const fo_tensor *sum, const fo_tensor *x, fo_error *error);
// Only an fp32 gradient can be added to.
bool fo_check_accumulation(bool accumulate, const fo_tensor *dweight, fo_error *error);

// The settings of an expert's gate.
bool fo_check_clamp(float limit, float up_offset, fo_error *error);

// An op of several kernels declares its own arguments too, so that it can refuse them before the first launch and by
// the caller's names. This makes `fusedops._C.<name>`, which only validates, and lists it in `CHECKS`.
// `RULES` is an expression of `args` and `error`, for what the table cannot say.
#define FO_REGISTER_CHECK(op, name, TABLE, RULES)                                                   \
  typedef struct {                                                                                  \
    TABLE(FO_FIELD)                                                                                 \
  } name##_checked;                                                                                 \
  static bool name##_rules(void *given, fo_error *error) {                                          \
    const name##_checked *args = given;                                                             \
    (void)args, (void)error;                                                                        \
    return RULES;                                                                                   \
  }                                                                                                 \
  __attribute__((constructor)) static void name##_register_check(void) {                            \
    typedef name##_checked args_type;                                                               \
    static const fo_argument table[] = {TABLE(FO_ROW)};                                             \
    enum { count = sizeof table / sizeof table[0] };                                                \
    _Static_assert(count - FO_MAX_ARGUMENTS <= 0 && sizeof(args_type) <= FO_MAX_ARGS_BYTES, #name); \
    static fo_kernel entry = {#op, #name, table, count, sizeof(args_type), .check = name##_rules};  \
    fo_register(&entry);                                                                            \
  }

// A name and a tensor, for fo_check_same_rows: the index if it is given, or else its matrix.
#define ROWS_OF(args, matrix, index) \
  fo_given(&(args)->index) ? #index : #matrix, fo_given(&(args)->index) ? &(args)->index : &(args)->matrix
