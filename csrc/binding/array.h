// Reads one array's description from its library: by the DLPack exchange table, by NumPy's C API, or by `__dlpack__`.
#pragma once

#include "binding/unpack.h"

typedef struct {
  fo_view view;  // valid until Python code runs again
  const DLPackExchangeAPI *exchange;
  int64_t shape[FO_MAX_RANK], strides[FO_MAX_RANK];  // what the view points at, for NumPy, split rows and windows
} fo_array;

// Returns false with a Python exception set.
bool fo_array_init(void);

// `_C.use_producers(describe, export)`, which importing fusedops calls before any kernel can be.
PyObject *fo_use_producers(PyObject *module, PyObject *arguments);

// Returns false with either `error` filled in or a Python exception set.
bool fo_read_array(const char *name, PyObject *object, bool written, fo_call *call, fo_array *array, fo_error *error);

// Views a vector or matrix as `batch` of them, one below another, each transposed if asked.
bool fo_split_rows(const char *name, int64_t batch, bool transposed, fo_array *array, fo_error *error);

// Narrows the last two dimensions to two slices, and then swaps them if asked.
bool fo_cut_window(const char *name, PyObject *const *slices, bool transposed, fo_array *array, fo_error *error);

// Whether the pending exception may be blamed on an argument. An interrupt or a lack of memory may not.
bool fo_is_refusal(void);

// Refuses `object` as not being `expected`, by the name of its type.
bool fo_refuse_object(const char *name, PyObject *object, const char *expected, fo_error *error);
