// Dense products by cuBLASLt, opened at first use. Its matrices are column-major, so it makes y^T = weight x^T.
#include "gemm/cublas.h"

#include <cublasLt.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "common/launch.cuh"

// The Init functions fill descriptors on our stack, which costs less than a lock around shared ones would.
#define FOR_EACH_FUNCTION(DO)               \
  DO(cublasLtCreate)                        \
  DO(cublasLtMatmul)                        \
  DO(cublasLtMatmulAlgoGetHeuristic)        \
  DO(cublasLtMatmulDescInit_internal)       \
  DO(cublasLtMatmulDescSetAttribute)        \
  DO(cublasLtMatmulPreferenceInit_internal) \
  DO(cublasLtMatmulPreferenceSetAttribute)  \
  DO(cublasLtMatrixLayoutInit_internal)

static struct {
#define DECLARE(name) decltype(&::name) name;
  FOR_EACH_FUNCTION(DECLARE)
  bool complete;
} library;

static void *open_version(const char *stem, int major, int flags) {
  char name[32];
  (void)snprintf(name, sizeof name, "%s.so.%d", stem, major);
  return dlopen(name, RTLD_LAZY | RTLD_LOCAL | flags);
}

static void open_library() {
  void *opened = NULL;
  const int majors[] = {CUBLAS_VER_MAJOR, 13, 12};
  for (int major : majors) {
    if (!opened) opened = open_version("libcublasLt", major, RTLD_NOLOAD);
  }
  // libcublas works only with the cuBLASLt of its own release, and brings that along. With both loaded, a library
  // that asks for them later gets a matching pair.
  if (!opened && open_version("libcublas", CUBLAS_VER_MAJOR, 0)) {
    opened = open_version("libcublasLt", CUBLAS_VER_MAJOR, RTLD_NOLOAD);
  }
  if (!opened) return;
  library.complete = true;
#define FIND(name)                                        \
  library.name = (decltype(&::name))dlsym(opened, #name); \
  library.complete &= library.name != NULL;
  FOR_EACH_FUNCTION(FIND)
}

// As cuBLASLt sees it: `columns` dense runs of `rows` elements.
typedef struct {
  int64_t rows, columns, leading, transposed, alignment;
} stored_matrix;

// All that the choice of an algorithm depends on. It has no padding, so its bytes can be compared.
typedef struct {
  stored_matrix weight, x, y;
  int64_t device, operand_dtype, result_dtype, biased, accumulate, tf32, workspace_bytes;
} product_key;

typedef struct {
  product_key key;
  cublasLtHandle_t handle;  // NULL where cuBLASLt has no algorithm
  cublasLtMatmulAlgo_t algorithm;
} product_plan;

enum { MAX_DEVICES = 64, PLAN_BITS = 10, FULL_ALIGNMENT = 256 };

static pthread_once_t opening = PTHREAD_ONCE_INIT;
static pthread_mutex_t planning = PTHREAD_MUTEX_INITIALIZER;  // guards the two below
static cublasLtHandle_t handles[MAX_DEVICES];
static product_plan plans[1 << PLAN_BITS];  // by hash; a plan that is displaced comes out the same the next time

// In few classes, so that few plans are made.
static int64_t alignment_of(uintptr_t address) {
  return address % FULL_ALIGNMENT == 0 ? FULL_ALIGNMENT : fo_min((int64_t)(address & -address & 0xff), 16);
}

static bool describe(const fo_tensor &matrix, stored_matrix *stored) {
  for (int dense = 1; dense >= 0; dense--) {
    int64_t rows = matrix.shape[dense], columns = matrix.shape[1 - dense];
    int64_t leading = columns == 1 ? rows : matrix.strides[1 - dense];
    if ((rows == 1 || matrix.strides[dense] == 1) && leading >= rows) {
      *stored = {rows, columns, leading, dense == 0, alignment_of((uintptr_t)matrix.data)};
      return rows > 0 && columns > 0 && leading <= INT32_MAX && columns <= INT32_MAX;
    }
  }
  return false;
}

// The descriptors' sizes grow between releases, and the one in the process may be newer than our header.
template <class Opaque>
union roomy {
  Opaque opaque;
  char room[4 * sizeof(Opaque)];
};

typedef struct {
  roomy<cublasLtMatmulDescOpaque_t> product;
  roomy<cublasLtMatrixLayoutOpaque_t> weight, x, y;
} descriptors;

static bool fill_layout(roomy<cublasLtMatrixLayoutOpaque_t> *layout, const stored_matrix &matrix, int64_t dtype) {
  cudaDataType type = dtype == FO_BF16 ? CUDA_R_16BF : dtype == FO_F16 ? CUDA_R_16F : CUDA_R_32F;
  return !library.cublasLtMatrixLayoutInit_internal(&layout->opaque, sizeof *layout, type, matrix.rows, matrix.columns,
                                                    matrix.leading);
}

static bool fill_descriptors(const product_key &key, const void *bias, descriptors *all) {
  auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    return !library.cublasLtMatmulDescSetAttribute(&all->product.opaque, attribute, &value, sizeof value);
  };
  cublasComputeType_t compute = key.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  return !library.cublasLtMatmulDescInit_internal(&all->product.opaque, sizeof all->product, compute, CUDA_R_32F) &&
         set(CUBLASLT_MATMUL_DESC_TRANSA, key.weight.transposed ? CUBLAS_OP_N : CUBLAS_OP_T) &&
         set(CUBLASLT_MATMUL_DESC_TRANSB, key.x.transposed ? CUBLAS_OP_T : CUBLAS_OP_N) &&
         (!key.biased || (set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS) &&
                          set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias))) &&
         fill_layout(&all->weight, key.weight, key.operand_dtype) && fill_layout(&all->x, key.x, key.operand_dtype) &&
         fill_layout(&all->y, key.y, key.result_dtype);
}

static product_plan make_plan(const product_key &key, descriptors *all) {
  cublasLtHandle_t *handle = &handles[key.device];
  if (!*handle && library.cublasLtCreate(handle)) *handle = NULL;
  roomy<cublasLtMatmulPreferenceOpaque_t> preference;
  auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    return !library.cublasLtMatmulPreferenceSetAttribute(&preference.opaque, attribute, &value, sizeof value);
  };
  cublasLtMatmulHeuristicResult_t best = {};
  int count = 0;
  bool asked =
      *handle && !library.cublasLtMatmulPreferenceInit_internal(&preference.opaque, sizeof preference) &&
      set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, (uint64_t)key.workspace_bytes) &&
      // The other ways to join the parts of a split sum round each of them to y's dtype.
      set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, (uint32_t)CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) &&
      set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, (uint32_t)key.weight.alignment) &&
      set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, (uint32_t)key.x.alignment) &&
      set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, (uint32_t)key.y.alignment) &&
      set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, (uint32_t)key.y.alignment) &&
      !library.cublasLtMatmulAlgoGetHeuristic(*handle, &all->product.opaque, &all->weight.opaque, &all->x.opaque,
                                              &all->y.opaque, &all->y.opaque, &preference.opaque, 1, &best, &count);
  return {key, asked && count > 0 ? *handle : NULL, best.algo};
}

static product_plan find_plan(const product_key &key, descriptors *all) {
  uint64_t words[sizeof key / sizeof(uint64_t)], hash = 0;
  memcpy(words, &key, sizeof key);
  for (uint64_t word : words) hash = (hash ^ (hash >> 32) ^ word) * UINT64_C(0x9e3779b97f4a7c15);
  product_plan *kept = &plans[hash >> (64 - PLAN_BITS)];
  pthread_mutex_lock(&planning);
  if (memcmp(&kept->key, &key, sizeof key) != 0) *kept = make_plan(key, all);
  product_plan plan = *kept;
  pthread_mutex_unlock(&planning);
  return plan;
}

static bool multiply(const dense_product_args &args, const product_key &key, void *workspace, const fo_gpu *gpu) {
  pthread_once(&opening, open_library);
  descriptors all;
  if (!library.complete || !fill_descriptors(key, args.bias.data, &all)) return false;
  product_plan plan = find_plan(key, &all);
  float alpha = 1.0f, beta = args.accumulate ? 1.0f : 0.0f;
  return plan.handle &&
         !library.cublasLtMatmul(plan.handle, &all.product.opaque, &alpha, args.weight.data, &all.weight.opaque,
                                 args.x.data, &all.x.opaque, &beta, args.y.data, &all.y.opaque, args.y.data,
                                 &all.y.opaque, &plan.algorithm, workspace, key.workspace_bytes, stream_of(gpu));
}

bool launch_with_cublas(const dense_product_args &args, const fo_gpu *gpu) {
  int device = 0;
  if (cudaGetDevice(&device) != cudaSuccess || device >= MAX_DEVICES) return false;
  product_key key = {
      .device = device,
      .operand_dtype = args.x.dtype,
      .result_dtype = args.y.dtype,
      .biased = fo_given(&args.bias),
      .accumulate = args.accumulate,
      .tf32 = args.tf32 && args.x.dtype == FO_F32,
  };
  if (!describe(args.weight, &key.weight) || !describe(args.x, &key.x) || !describe(args.y, &key.y)) return false;
  if (key.y.transposed) return false;
  if (key.biased) {
    // It reads the bias as a dense vector of y's dtype, and as aligned as y.
    if (args.bias.dtype != args.y.dtype || (args.bias.shape[0] > 1 && args.bias.strides[0] != 1)) return false;
    key.y.alignment = fo_min(key.y.alignment, alignment_of((uintptr_t)args.bias.data));
  }
  int64_t skipped = (int64_t)(-(uintptr_t)args.workspace.data % FULL_ALIGNMENT);
  if (args.workspace.strides[0] == 1) key.workspace_bytes = fo_max(0, args.workspace.shape[0] * 4 - skipped);
  void *workspace = key.workspace_bytes > 0 ? (char *)args.workspace.data + skipped : NULL;

  // On its first calls it may allocate for itself, which a graph capture forbids unless the thread asks.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  bool launched = multiply(args, key, workspace, gpu);
  cudaThreadExchangeStreamCaptureMode(&mode);
  return launched;
}
