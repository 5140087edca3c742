// How a kernel is declared. One table of arguments gives its C struct, its validation and its torch.library schema:
//
//   #define SCALE_FORWARD(ARG)          |
//     ARG(IN, x, "T", "... columns")    |
//     ARG(OUT, y, "T", "... columns")   |
//     ARG(REAL, factor, "", "")
//   FO_DECLARE(scale_forward, SCALE_FORWARD)
//
// Dtypes: arguments with the same capital letter share one of fp32, bf16 and fp16; "f" is fp32; "i" is int32 or int64;
// "b" is uint8; "m", for a mask, is bool, int32 or int64.
// Dimensions: equal names have equal sizes, and a number is a fixed size. A "?" after the first lets it be missing,
// which counts as size 1. "..." stands for any leading dimensions, equal in all its users, before one named one.
// "*name" alone takes a contiguous array of any shape, which arrives as the vector of its elements.
// A CHOICE lists its strings in place of dimensions, and arrives as an index into them.
// An IN_OUT array is updated in place: it is checked as an output, and its values are read too.
//
// A LIST role takes one array, or a list of arrays of one dtype, shape and strides, as if they were joined along the
// first dimension, which they may lack; see `listed` in tensor.h. For an OPTIONAL_LIST_IN, an empty list is as None.
// In place of a list, (list, batch, transposed) splits each array's rows into `batch` groups, and may swap the last two
// dimensions: making such views costs the caller more than a launch. For the same reason any array may be given
// as a window, (array, rows, columns, transposed), where `rows` and `columns` are slices of its last two dimensions.
//
// `_C.launch_each(kernel, calls)` takes a list of argument tuples, whose arrays may differ in all but their device. It
// checks them all before it runs any. No call may read or write what another writes.
#pragma once

#include <stddef.h>

#include "tensor.h"

#ifdef __cplusplus
#define FO_EXTERN extern "C"
#else
#define FO_EXTERN
#endif

typedef enum {
  FO_IN,
  FO_OPTIONAL_IN,
  FO_OUT,
  FO_OPTIONAL_OUT,
  FO_IN_OUT,
  FO_OPTIONAL_IN_OUT,
  FO_LIST_IN,
  FO_OPTIONAL_LIST_IN,
  FO_LIST_OUT,
  FO_REAL,  // the first that is no array
  FO_INTEGER,
  FO_INTEGERS,
  FO_FLAG,
  FO_CHOICE,
} fo_role;

typedef struct {
  const char *name;
  fo_role role;
  const char *dtype, *dims;
  size_t offset;  // of its field in the kernel's struct
} fo_argument;

// A list of at most FO_MAX_LISTED_GROUPS, in host memory that lasts for the call.
typedef struct {
  const int64_t *values;
  int64_t count;
} fo_integers;

// Where a CUDA kernel is to run. A context on its device is already current.
typedef struct {
  void *stream;
  unsigned long long context;  // its id, which is never used again
  bool primary;                // It is the device's primary context, not a green one or another of the caller's.
  int multiprocessors;
  int shared_bytes;  // the most that one block may ask for
  bool hopper;       // the sm_90a code is what runs
  bool portable;     // use only the kernels that take any shape on any GPU
} fo_gpu;

typedef enum { FO_VALUE_ERROR, FO_TYPE_ERROR, FO_INDEX_ERROR } fo_exception;

typedef struct {
  fo_exception exception;
  char message[400];
} fo_error;

typedef struct fo_kernel {
  const char *op;  // starts every error message
  const char *name;
  const fo_argument *arguments;
  int argument_count;
  size_t args_bytes;
  bool (*check)(void *args, fo_error *error);  // what the table cannot say; may also put `args` into a normal form
  bool (*check_values)(const void *args, fo_error *error);  // reads indices before `cpu` runs; may be NULL
  void (*cpu)(const void *args);
  void (*cuda)(const void *calls, int64_t count, const fo_gpu *gpu);  // NULL in a build without CUDA
  struct fo_kernel *next;
} fo_kernel;

enum { FO_MAX_ARGUMENTS = 32, FO_MAX_LISTS = 4, FO_MAX_ARGS_BYTES = 4096 };

typedef struct fo_constant {
  const char *name;
  long value;
  struct fo_constant *next;
} fo_constant;

FO_EXTERN void fo_register(fo_kernel *kernel);
FO_EXTERN void fo_export(fo_constant *constant);

// These describe a fault and return false.
FO_EXTERN bool fo_refuse(fo_error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));
FO_EXTERN bool fo_refuse_type(fo_error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));
FO_EXTERN bool fo_refuse_index(fo_error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define FO_TYPE_IN fo_tensor
#define FO_TYPE_OPTIONAL_IN fo_tensor
#define FO_TYPE_OUT fo_tensor
#define FO_TYPE_OPTIONAL_OUT fo_tensor
#define FO_TYPE_IN_OUT fo_tensor
#define FO_TYPE_OPTIONAL_IN_OUT fo_tensor
#define FO_TYPE_LIST_IN fo_tensor
#define FO_TYPE_OPTIONAL_LIST_IN fo_tensor
#define FO_TYPE_LIST_OUT fo_tensor
#define FO_TYPE_REAL float
#define FO_TYPE_INTEGER int64_t
#define FO_TYPE_INTEGERS fo_integers
#define FO_TYPE_FLAG bool
#define FO_TYPE_CHOICE int
#define FO_FIELD(role, name, dtype, dims) FO_TYPE_##role name;
#define FO_ROW(role, name, dtype, dims) {#name, FO_##role, dtype, dims, offsetof(args_type, name)},

// In csrc/ops/<op>.h: declares `<kernel>_args` and the CUDA launcher.
#define FO_DECLARE(kernel, TABLE)                                                                       \
  typedef struct {                                                                                      \
    TABLE(FO_FIELD)                                                                                     \
  } kernel##_args;                                                                                      \
  FO_EXTERN void kernel##_cuda(const kernel##_args *args, const fo_gpu *gpu);                           \
  static inline void kernel##_cuda_each(const kernel##_args *calls, int64_t count, const fo_gpu *gpu) { \
    for (int64_t i = 0; i < count; i++) kernel##_cuda(calls + i, gpu);                                  \
  }

// The same for a launcher that takes all the calls of `launch_each` at once, so that it can share launches among them.
#define FO_DECLARE_BATCHED(kernel, TABLE) \
  typedef struct {                        \
    TABLE(FO_FIELD)                       \
  } kernel##_args;                        \
  FO_EXTERN void kernel##_cuda_each(const kernel##_args *calls, int64_t count, const fo_gpu *gpu);

#ifdef FO_WITH_CUDA
#define FO_CUDA_ENTRY(kernel)                                                          \
  static void kernel##_cuda_any(const void *calls, int64_t count, const fo_gpu *gpu) { \
    kernel##_cuda_each(calls, count, gpu);                                             \
  }
#else
#define FO_CUDA_ENTRY(kernel) static void (*const kernel##_cuda_any)(const void *, int64_t, const fo_gpu *) = NULL;
#endif

// In csrc/cpu/<op>.c, for a size that Python needs too: makes the integer `FO_<name>` `fusedops._C.<name>`.
#define FO_EXPORT(name)                                          \
  __attribute__((constructor)) static void export_##name(void) { \
    static fo_constant entry = {#name, FO_##name, NULL};         \
    fo_export(&entry);                                           \
  }

// In csrc/cpu/<op>.c, after `<kernel>_check` and `<kernel>_cpu`: makes the kernel `fusedops._C.<kernel>`.
#define FO_REGISTER(op, kernel, TABLE) FO_REGISTER_ENTRY(op, kernel, TABLE, NULL)

// The same for a kernel that takes a user's labels, ids or offsets. `<kernel>_check_values` refuses bad ones on the
// CPU, and the CUDA kernel must assert the same, by cuda/common/assertion.cuh.
#define FO_REGISTER_CHECKING_VALUES(op, kernel, TABLE)                       \
  static bool kernel##_check_values_any(const void *args, fo_error *error) { \
    return kernel##_check_values(args, error);                               \
  }                                                                          \
  FO_REGISTER_ENTRY(op, kernel, TABLE, kernel##_check_values_any)

#define FO_REGISTER_ENTRY(op, kernel, TABLE, values)                                                       \
  static bool kernel##_check_any(void *args, fo_error *error) {                                            \
    return kernel##_check(args, error);                                                                    \
  }                                                                                                        \
  static void kernel##_cpu_any(const void *args) {                                                         \
    kernel##_cpu(args);                                                                                    \
  }                                                                                                        \
  FO_CUDA_ENTRY(kernel)                                                                                    \
  __attribute__((constructor)) static void kernel##_register(void) {                                       \
    typedef kernel##_args args_type;                                                                       \
    static const fo_argument table[] = {TABLE(FO_ROW)};                                                    \
    enum { count = sizeof table / sizeof table[0] };                                                       \
    _Static_assert(count - FO_MAX_ARGUMENTS <= 0 && sizeof(args_type) <= FO_MAX_ARGS_BYTES, #kernel);      \
    static fo_kernel entry = {#op, #kernel, table, count, sizeof(args_type), .check = kernel##_check_any}; \
    entry.check_values = (values), entry.cpu = kernel##_cpu_any, entry.cuda = kernel##_cuda_any;           \
    fo_register(&entry);                                                                                   \
  }
