// Checks arrays against a kernel's table. Knows nothing of Python.
#pragma once

#include "binding/dlpack.h"
#include "kernel.h"

enum { FO_MAX_RANK = 64, FO_MAX_NAMES = 16 };

// An array as its producer describes it. Borrowed, and not yet trusted.
typedef struct {
  DLTensor tensor;
  bool read_only;
} fo_view;

typedef struct {
  const char *text;  // points into the table, so it is not terminated
  int length;
} fo_word;

// An argument's dimensions, parsed.
typedef struct {
  bool leading, first_optional, flat;
  int count;
  int names[FO_MAX_DIMS];      // an index into the signature's names, or -1 for a fixed size
  int64_t sizes[FO_MAX_DIMS];  // the fixed sizes
} fo_pattern;

typedef struct {
  const fo_kernel *kernel;
  fo_pattern patterns[FO_MAX_ARGUMENTS];
  fo_word names[FO_MAX_NAMES];
  int name_count, lists;
} fo_signature;

// What the arguments so far have settled. Each `by` is the argument that did, or NULL. Starts zeroed.
typedef struct {
  struct {
    const char *by;
    int64_t size;
  } dims[FO_MAX_NAMES];
  struct {
    const char *by;
    fo_dtype dtype;
  } dtypes[26];
  const char *device_by, *leading_by;
  DLDevice device;
  bool writes;  // some output has elements
  int leading_rank;
  int64_t leading[FO_MAX_RANK];
} fo_agreed;

static inline bool fo_is_list(fo_role role) {
  return role == FO_LIST_IN || role == FO_OPTIONAL_LIST_IN || role == FO_LIST_OUT;
}

static inline bool fo_is_optional(fo_role role) {
  return role == FO_OPTIONAL_IN || role == FO_OPTIONAL_OUT || role == FO_OPTIONAL_IN_OUT || role == FO_OPTIONAL_LIST_IN;
}

static inline bool fo_is_written(fo_role role) {
  return role == FO_OUT || role == FO_OPTIONAL_OUT || role == FO_IN_OUT || role == FO_OPTIONAL_IN_OUT ||
         role == FO_LIST_OUT;
}

// Takes the next space-separated word off `text`. Its length is 0 at the end.
fo_word fo_next_word(const char **text);

bool fo_parse_signature(const fo_kernel *kernel, fo_signature *signature, fo_error *error);

// Checks the array given for argument `index`, and fills the zeroed `tensor`. It is the first of `parts` in a list, or
// the only one. The tensor describes that part alone.
bool fo_validate(const fo_signature *signature, int index, const fo_view *view, int64_t parts, fo_agreed *agreed,
                 fo_tensor *tensor, fo_error *error);

// Checks a later part of a list against the first, and finds where it starts, in elements from the first.
bool fo_validate_part(const fo_signature *signature, int index, const fo_view *view, int64_t part,
                      const fo_tensor *first, fo_agreed *agreed, int64_t *start, fo_error *error);
