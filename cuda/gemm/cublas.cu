// Dense GEMMs by cuBLASLt. Its matrices are column-major, so it makes y^T = weight x^T.
#include "gemm/cublas.h"

#include <library_types.h>
#include <pthread.h>
#include <stdlib.h>

#include "common/launch.cuh"
#include "system/cublas_lt.h"

// As cuBLASLt sees it: `columns` dense runs of `rows` elements.
typedef struct {
  int64_t rows, columns, leading, transposed, alignment, type;
} stored_matrix;

// All that the choice of an algorithm depends on. It has no padding, so its bytes can be compared.
typedef struct {
  stored_matrix weight, x, y;
  unsigned long long context;
  int64_t biased, accumulate, tf32, workspace_bytes;
} gemm_key;

typedef struct {
  gemm_key key;
  void *handle;  // NULL where cuBLASLt has no algorithm
  lt_algorithm algorithm;
} gemm_plan;

enum { PLAN_BITS = 10, FULL_ALIGNMENT = 256, FP8_ALIGNMENT = 16 };

// A handle serves only the context that it was made in.
typedef struct context_handle {
  unsigned long long context;
  void *handle;
  struct context_handle *next;
} context_handle;

static pthread_mutex_t planning = PTHREAD_MUTEX_INITIALIZER;  // guards the two below
static context_handle *handles;
static gemm_plan plans[1 << PLAN_BITS];  // by hash; a plan that is displaced comes out the same the next time

// Rounded to a few values, so that few plans are made.
static int64_t alignment_of(uintptr_t address) {
  return address % FULL_ALIGNMENT == 0 ? FULL_ALIGNMENT : fo_min((int64_t)(address & -address & 0xff), 16);
}

static cudaDataType type_of(fo_dtype dtype, int format) {
  if (dtype == FO_BYTE) return format == FO_E4M3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
  return dtype == FO_BF16 ? CUDA_R_16BF : dtype == FO_F16 ? CUDA_R_16F : CUDA_R_32F;
}

static bool describe(const fo_tensor &matrix, int format, stored_matrix *stored) {
  for (int dense = 1; dense >= 0; dense--) {
    int64_t rows = matrix.shape[dense], columns = matrix.shape[1 - dense];
    int64_t leading = columns == 1 ? rows : matrix.strides[1 - dense];
    if ((rows == 1 || matrix.strides[dense] == 1) && leading >= rows) {
      *stored = {
          rows, columns, leading, dense == 0, alignment_of((uintptr_t)matrix.data), type_of(matrix.dtype, format)};
      return rows > 0 && columns > 0 && leading <= INT32_MAX && columns <= INT32_MAX;
    }
  }
  return false;
}

typedef struct {
  lt_matmul matmul;
  lt_layout weight, x, y;
} descriptors;

static bool fill_layout(const fo_cublas_lt *library, lt_layout *layout, const stored_matrix &matrix) {
  return !library->start_layout(layout, sizeof *layout, (int)matrix.type, matrix.rows, matrix.columns, matrix.leading);
}

// The addresses that go into the descriptor. Each may be NULL, but the scales only together.
typedef struct {
  const void *bias, *x_scale, *weight_scale;
} attached_arrays;

// FP8's fast accumulation is left off, so that partial sums are promoted to fp32 as in our own kernel.
static bool fill_descriptors(const fo_cublas_lt *library, const gemm_key &key, attached_arrays attached,
                             descriptors *all) {
  auto set = [&](int attribute, auto value) {
    return !library->set_matmul(&all->matmul, attribute, &value, sizeof value);
  };
  int compute = key.tf32 ? LT_COMPUTE_32F_FAST_TF32 : LT_COMPUTE_32F;
  return !library->start_matmul(&all->matmul, sizeof all->matmul, compute, CUDA_R_32F) &&
         set(LT_MATMUL_DESC_TRANSA, int32_t{key.weight.transposed ? LT_OP_N : LT_OP_T}) &&
         set(LT_MATMUL_DESC_TRANSB, int32_t{key.x.transposed ? LT_OP_T : LT_OP_N}) &&
         (!key.biased || (set(LT_MATMUL_DESC_EPILOGUE, (uint32_t)LT_EPILOGUE_BIAS) &&
                          set(LT_MATMUL_DESC_BIAS_POINTER, attached.bias))) &&
         (!attached.x_scale || (set(LT_MATMUL_DESC_A_SCALE_POINTER, attached.weight_scale) &&
                                set(LT_MATMUL_DESC_B_SCALE_POINTER, attached.x_scale))) &&
         fill_layout(library, &all->weight, key.weight) && fill_layout(library, &all->x, key.x) &&
         fill_layout(library, &all->y, key.y);
}

static void *handle_for(const fo_cublas_lt *library, unsigned long long context) {
  for (const context_handle *known = handles; known; known = known->next) {
    if (known->context == context) return known->handle;
  }
  context_handle *made = (context_handle *)malloc(sizeof *made);
  if (!made || library->create(&made->handle)) {
    free(made);
    return NULL;
  }
  made->context = context, made->next = handles;
  handles = made;
  return made->handle;
}

static gemm_plan make_plan(const fo_cublas_lt *library, const gemm_key &key, descriptors *all) {
  void *handle = handle_for(library, key.context);
  if (!handle) return {};  // matches no key, so it is tried again: memory may have been short
  lt_preference preference;
  auto set = [&](int attribute, auto value) {
    return !library->set_preference(&preference, attribute, &value, sizeof value);
  };
  lt_heuristic best = {};
  int count = 0;
  bool asked =
      !library->start_preference(&preference, sizeof preference) &&
      set(LT_MATMUL_PREF_MAX_WORKSPACE_BYTES, (uint64_t)key.workspace_bytes) &&
      // The other split-K reduction schemes round each partial sum to y's dtype.
      set(LT_MATMUL_PREF_REDUCTION_SCHEME_MASK, (uint32_t)LT_REDUCTION_SCHEME_COMPUTE_TYPE) &&
      set(LT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, (uint32_t)key.weight.alignment) &&
      set(LT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, (uint32_t)key.x.alignment) &&
      set(LT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, (uint32_t)key.y.alignment) &&
      set(LT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, (uint32_t)key.y.alignment) &&
      !library->choose(handle, &all->matmul, &all->weight, &all->x, &all->y, &all->y, &preference, 1, &best, &count);
  return {key, asked && count > 0 ? handle : NULL, best.algorithm};
}

static gemm_plan find_plan(const fo_cublas_lt *library, const gemm_key &key, descriptors *all) {
  uint64_t words[sizeof key / sizeof(uint64_t)], hash = 0;
  memcpy(words, &key, sizeof key);
  for (uint64_t word : words) hash = (hash ^ (hash >> 32) ^ word) * UINT64_C(0x9e3779b97f4a7c15);
  gemm_plan *kept = &plans[hash >> (64 - PLAN_BITS)];
  pthread_mutex_lock(&planning);
  if (memcmp(&kept->key, &key, sizeof key) != 0) *kept = make_plan(library, key, all);
  gemm_plan plan = *kept;
  pthread_mutex_unlock(&planning);
  return plan;
}

static bool multiply(const dense_gemm_args &args, const gemm_key &key, attached_arrays attached, void *workspace,
                     const fo_gpu *gpu) {
  const fo_cublas_lt *library = fo_cublas_lt_open();
  descriptors all;
  if (!library || !fill_descriptors(library, key, attached, &all)) return false;
  gemm_plan plan = find_plan(library, key, &all);
  float alpha = 1.0f, beta = args.accumulate ? 1.0f : 0.0f;
  return plan.handle && !library->multiply(plan.handle, &all.matmul, &alpha, args.weight.data, &all.weight, args.x.data,
                                           &all.x, &beta, args.y.data, &all.y, args.y.data, &all.y, &plan.algorithm,
                                           workspace, key.workspace_bytes, stream_of(gpu));
}

// FP8 needs K dense in both operands and everything aligned. With an fp32 result it would read the bias as bf16.
static bool suits_fp8(const gemm_key &key, attached_arrays attached) {
  int64_t addresses = key.weight.alignment | key.x.alignment | key.y.alignment |
                      alignment_of((uintptr_t)attached.x_scale | (uintptr_t)attached.weight_scale);
  int64_t y_item = key.y.type == CUDA_R_32F ? 4 : 2;
  int64_t bytes = key.x.rows | key.x.leading | key.weight.leading | (key.y.rows | key.y.leading) * y_item;
  return !key.weight.transposed && !key.x.transposed && (addresses | bytes) % FP8_ALIGNMENT == 0 &&
         !(key.biased && key.y.type == CUDA_R_32F);
}

bool launch_with_cublas(const dense_gemm_args &args, const fo_gpu *gpu, fp8_coding x, fp8_coding weight) {
  gemm_key key = {
      .context = gpu->context,
      .biased = fo_given(&args.bias),
      .accumulate = args.accumulate,
      .tf32 = args.tf32 && args.x.dtype == FO_F32,
  };
  if (!describe(args.weight, weight.format, &key.weight) || !describe(args.x, x.format, &key.x)) return false;
  if (!describe(args.y, 0, &key.y) || key.y.transposed) return false;
  if (key.biased) {
    // It reads the bias as a dense vector of y's dtype, and as aligned as y.
    if (args.bias.dtype != args.y.dtype || (args.bias.shape[0] > 1 && args.bias.strides[0] != 1)) return false;
    key.y.alignment = fo_min(key.y.alignment, alignment_of((uintptr_t)args.bias.data));
  }
  attached_arrays attached = {args.bias.data, x.inverse_scale, weight.inverse_scale};
  if (args.x.dtype == FO_BYTE && !suits_fp8(key, attached)) return false;
  int64_t skipped = (int64_t)(-(uintptr_t)args.workspace.data % FULL_ALIGNMENT);
  if (args.workspace.strides[0] == 1) key.workspace_bytes = fo_max(0, args.workspace.shape[0] * 4 - skipped);
  void *workspace = key.workspace_bytes > 0 ? (char *)args.workspace.data + skipped : NULL;

  // On its first calls it may allocate for itself, which a graph capture forbids unless the thread asks.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  bool launched = multiply(args, key, attached, workspace, gpu);
  cudaThreadExchangeStreamCaptureMode(&mode);
  return launched;
}
