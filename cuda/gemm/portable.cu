// c = a b^T, a 128 x 128 tile for each block. The groups divide either the rows of a and c, or the depth.
#include "gemm/portable.h"

#include "common/groups.cuh"
#include "common/launch.cuh"
#include "common/listed.cuh"
#include "gemm/portable_store.cuh"
#include "ops/gemm.h"

// Two blocks fit in an A100's multiprocessor, and one in that of any other GPU.
enum { STAGES = 4, STAGE_BYTES = 2 * OPERAND_BYTES, RING_BYTES = STAGES * STAGE_BYTES };
static_assert((int)SUMS_BYTES <= RING_BYTES);

// An fp32 result would show the rounding of one long running sum, so it is added up from sums of this many stages.
// A row's short sum of plain fp32 products is divided too, or it would be less exact than cuBLAS's.
enum { SEGMENT_STEPS = 32, SHORT_SEGMENT_STEPS = 8 };
// Tiles down a column before the next column, so that the blocks in flight share operands in L2.
enum { BAND = 8 };

typedef struct {
  gemm_operand a, b;
  gemm_result c;
  fo_tensor offsets;
  int64_t rows, depth;
  unsigned row_tiles, column_tiles;  // where the groups divide the rows, row_tiles is an upper bound
  bool groups_divide_depth, zero_rest;
  group_starts weights, biases;                  // the weights are b, or where the groups divide the depth, c
  fo_tensor a_inverse_scales, b_inverse_scales;  // these three are for FP8 codes
  int a_format;
} gemm_problem;

static __device__ __noinline__ void fill_with_nan(const fo_tensor &matrix) {
  int64_t columns = matrix.shape[1], count = matrix.shape[0] * columns, step = (int64_t)gridDim.x * TILE_THREADS;
#pragma unroll 1
  for (int64_t i = (int64_t)blockIdx.x * TILE_THREADS + threadIdx.x; i < count; i += step) {
    fo_store(&matrix, i / columns * matrix.strides[0] + i % columns * matrix.strides[1], NAN);
  }
}

typedef struct {
  result_tile tile;  // has no rows where the block has nothing to do
  index_range depth;
  int64_t b_start;
  float initial;
  float2 inverse_scales;
} gemm_work;

static __device__ __forceinline__ float2 inverse_scales_of(const gemm_problem &problem, int64_t group) {
  const fo_tensor &a = problem.a_inverse_scales, &b = problem.b_inverse_scales;
  return make_float2(fo_load(&a, group * a.strides[0]), fo_load(&b, group * b.strides[0]));
}

static __device__ __noinline__ gemm_work find_work(const gemm_problem &problem) {
  unsigned tiles = problem.row_tiles * problem.column_tiles, number = blockIdx.x % tiles;
  unsigned band_top = number / problem.column_tiles / BAND * BAND, within = number - band_top * problem.column_tiles;
  unsigned band_height = (unsigned)fo_min(BAND, problem.row_tiles - band_top);
  int64_t row_tile = band_top + within % band_height, column = (int64_t)(within / band_height) * TILE;

  gemm_work work = {.inverse_scales = make_float2(1.0f, 1.0f)};
  bool codes = problem.a.lines.dtype == FO_BYTE;
  work.tile.columns = {column, fo_min(column + TILE, problem.c.matrix.shape[1])};
  work.tile.accumulate = problem.c.accumulate;
  bool valid = grouped_rows(problem.offsets, problem.groups_divide_depth ? problem.depth : problem.rows) >= 0;
  if (problem.groups_divide_depth) {
    int64_t group = blockIdx.x / tiles;
    work.tile.start = problem.weights[group];
    work.tile.rows = {row_tile * TILE, fo_min((row_tile + 1) * TILE, problem.rows)};
    work.initial = valid ? 0.0f : NAN;
    if (valid) {
      work.depth.first = fo_group_end(&problem.offsets, group - 1, problem.depth);
      work.depth.end = fo_group_end(&problem.offsets, group, problem.depth);
    }
    if (codes && work.depth.first < work.depth.end) {
      int64_t place = fo_fp8_first_place(group, work.depth.first);
      work.depth = {place, place + work.depth.end - work.depth.first};
      work.inverse_scales = inverse_scales_of(problem, group);
    }
  } else if (valid) {
    group_rows found = find_row_tile<TILE>(problem.offsets, problem.rows, (int)row_tile);
    bool is_rest = fo_given(&problem.offsets) && found.group == problem.offsets.shape[0];
    if (!is_rest || problem.zero_rest) work.tile.rows = {found.first, found.end};
    if (!is_rest) {
      work.b_start = problem.weights[found.group];
      work.tile.bias_start = problem.biases[found.group];
      work.tile.biased = fo_given(&problem.c.bias);
      work.depth.end = problem.depth;
      if (codes) work.inverse_scales = inverse_scales_of(problem, found.group);
    }
  } else {
    fill_with_nan(problem.c.matrix);
  }
  return work;
}

template <fo_dtype T, bool TENSOR_CORES, bool A_DEPTH_MAJOR, bool B_DEPTH_MAJOR>
static __global__ void __launch_bounds__(TILE_THREADS, 2) portable_gemm(const __grid_constant__ gemm_problem problem) {
  extern __shared__ uint4 gemm_shared[];
  char *ring = (char *)gemm_shared;
  await_previous_kernel();
  gemm_work work = find_work(problem);
  result_tile &tile = work.tile;
  if (tile.rows.first >= tile.rows.end) return;

  stage_loader<T, A_DEPTH_MAJOR> a(problem.a, 0, tile.rows, work.depth);
  stage_loader<T, B_DEPTH_MAJOR> b(problem.b, work.b_start, tile.columns, work.depth);
  bool warp_has_work = quarter_row() < tile.rows.end - tile.rows.first;
  int steps_left = (int)fo_ceil_div(work.depth.end - work.depth.first, stage_layout<T, true>::depth);
  bool is_short = T == FO_F32 && !TENSOR_CORES && !problem.groups_divide_depth && steps_left <= SEGMENT_STEPS;
  int segment = is_short ? SHORT_SEGMENT_STEPS : SEGMENT_STEPS;
  do {
    int steps = problem.c.matrix.dtype == FO_F32 && steps_left > segment ? segment : steps_left;
    steps_left -= steps;
    quarter_sums sums;
#pragma unroll
    for (int i = 0; i < QUARTER * QUARTER / WARP; i++) sums.fragment[i / 32][i / 4 % 8][i % 4] = work.initial;

#pragma unroll 1
    for (int step = 1 - STAGES; step < steps; step++) {
      wait_for_older_copies<STAGES - 2>();
      __syncthreads();  // this stage has landed, and all reads of the previous stage or sums are done
      unsigned ahead = step + STAGES - 1;
      if (ahead < (unsigned)steps) {
        a.load_next(problem.a, ring + ahead % STAGES * STAGE_BYTES);
        b.load_next(problem.b, ring + ahead % STAGES * STAGE_BYTES + OPERAND_BYTES);
      }
      commit_copies();
      if (step < 0 || !warp_has_work) continue;
      const char *stage = ring + (unsigned)step % STAGES * STAGE_BYTES;
      if constexpr (T == FO_BYTE) {
        multiply_codes(problem.a_format, stage, stage + OPERAND_BYTES, sums);
      } else if constexpr (TENSOR_CORES) {
        multiply_on_tensor_cores<T, A_DEPTH_MAJOR, B_DEPTH_MAJOR>(stage, stage + OPERAND_BYTES, sums);
      } else {
        multiply_in_fp32<A_DEPTH_MAJOR, B_DEPTH_MAJOR>(stage, stage + OPERAND_BYTES, sums);
      }
    }
    if constexpr (T == FO_BYTE) descale(problem.a_format, work.inverse_scales, sums);
    __syncthreads();  // the accumulators are about to overwrite the stages
    share_sums(sums, (float *)ring);
    __syncthreads();
    store_tile(problem.c, tile, (const float *)ring);
    tile.biased = false, tile.accumulate = true;
  } while (steps_left > 0);
}

template <fo_dtype T, bool TENSOR_CORES>
static auto kernel_for(const gemm_problem &problem) {
  if (problem.a.depth_major) {
    return problem.b.depth_major ? portable_gemm<T, TENSOR_CORES, true, true>
                                 : portable_gemm<T, TENSOR_CORES, true, false>;
  }
  return problem.b.depth_major ? portable_gemm<T, TENSOR_CORES, false, true>
                               : portable_gemm<T, TENSOR_CORES, false, false>;
}

// `row_tiles` are those of each of `copies` results.
static void launch(gemm_problem &problem, int64_t row_tiles, int64_t copies, bool tf32, const fo_gpu *gpu) {
  const fo_tensor &c = problem.c.matrix;
  if (c.shape[0] == 0 || c.shape[1] == 0 || copies == 0) return;
  problem.row_tiles = (unsigned)fo_max(row_tiles, 1);
  problem.column_tiles = (unsigned)fo_ceil_div(c.shape[1], TILE);
  fo_dtype dtype = problem.a.lines.dtype;
  auto kernel = dtype == FO_BYTE   ? portable_gemm<FO_BYTE, true, true, true>
                : dtype == FO_BF16 ? kernel_for<FO_BF16, true>(problem)
                : dtype == FO_F16  ? kernel_for<FO_F16, true>(problem)
                : tf32             ? kernel_for<FO_F32, true>(problem)
                                   : kernel_for<FO_F32, false>(problem);
  unsigned blocks = problem.row_tiles * problem.column_tiles * (unsigned)copies;
  launch_early(kernel, {blocks, TILE_THREADS, RING_BYTES}, gpu, problem);
}

// `index` picks the matrix's rows, which are then its lines whatever the strides. So are those of codes.
static gemm_operand operand_of(const fo_tensor &matrix, const fo_tensor &index, bool rows_are_depth,
                               bool groups_aligned = true) {
  bool by_columns = !fo_given(&index) && matrix.dtype != FO_BYTE && matrix.strides[0] == 1 && matrix.strides[1] != 1;
  fo_tensor lines = by_columns ? fo_transposed(&matrix, 0) : matrix;
  bool aligned = lines.strides[1] == 1 && (uintptr_t)lines.data % CHUNK_BYTES == 0 &&
                 lines.strides[0] * fo_item_size(lines.dtype) % CHUNK_BYTES == 0 && groups_aligned;
  return {lines, index, by_columns == rows_are_depth, aligned};
}

static gemm_result result_of(const fo_tensor &dweight, bool accumulate) {
  fo_tensor first = fo_group_part(&dweight, 0);
  return {.matrix = first,
          .accumulate = accumulate,
          .in_packets = in_packets(first, 2) && groups_are_aligned(dweight, CHUNK_BYTES)};
}

static gemm_problem problem_of(const grouped_gemm_args &args) {
  return {
      .a = operand_of(args.x, args.gather, false),
      .b = operand_of(fo_group_part(&args.weight, 0), {}, false, groups_are_aligned(args.weight, CHUNK_BYTES)),
      .c = {.matrix = args.y, .index = args.scatter, .bias = args.bias, .in_packets = in_packets(args.y, 2)},
      .offsets = args.offsets,
      .rows = fo_indexed_rows(&args.x, &args.gather),
      .depth = args.x.shape[1],
      .zero_rest = args.zero_rest,
      .weights = starts_of(args.weight),
      .biases = starts_of(args.bias),
  };
}

// Each group's end splits at most one tile in two.
static int64_t most_row_tiles(const gemm_problem &problem) {
  return fo_min(fo_ceil_div(problem.rows, TILE) + problem.offsets.shape[0], problem.rows);
}

void launch_portable(const grouped_gemm_args &args, const fo_gpu *gpu) {
  gemm_problem problem = problem_of(args);
  launch(problem, most_row_tiles(problem), 1, args.tf32, gpu);
  if (!fo_given(&args.low)) return;
  problem = problem_of(fo_update_gemm(&args));
  problem.c.accumulate = true;
  launch(problem, most_row_tiles(problem), 1, args.tf32, gpu);
}

void launch_portable(const fp8_gemm_args &args, const fo_gpu *gpu) {
  gemm_problem problem = problem_of({.x = args.x,
                                     .weight = args.weight,
                                     .offsets = args.offsets,
                                     .bias = args.bias,
                                     .y = args.y,
                                     .zero_rest = args.zero_rest});
  problem.a_inverse_scales = args.x_inverse_scales, problem.b_inverse_scales = args.weight_inverse_scales;
  problem.a_format = args.x_format, problem.c.accumulate = args.accumulate;
  launch(problem, most_row_tiles(problem), 1, false, gpu);
}

void launch_portable(const fp8_weight_gradient_args &args, const fo_gpu *gpu) {
  gemm_problem problem = {
      .a = operand_of(args.dy, {}, false),
      .b = operand_of(args.x, {}, false),
      .c = result_of(args.dweight, args.accumulate),
      .offsets = args.offsets,
      .rows = args.dweight.shape[1],
      .depth = args.rows,
      .groups_divide_depth = true,
      .weights = starts_of(args.dweight),
      .a_inverse_scales = args.dy_inverse_scales,
      .b_inverse_scales = args.x_inverse_scales,
      .a_format = args.dy_format,
  };
  launch(problem, fo_ceil_div(problem.rows, TILE), args.dweight.shape[0], false, gpu);
}

void launch_portable(const grouped_weight_gradient_args &args, const fo_gpu *gpu) {
  grouped_weight_gradient_args same = fo_with_dense_rows(&args);
  gemm_problem problem = {
      .a = operand_of(same.dy, same.dy_gather, true),
      .b = operand_of(same.x, same.x_gather, true),
      .c = result_of(same.dweight, same.accumulate),
      .offsets = same.offsets,
      .rows = same.dweight.shape[1],
      .depth = fo_indexed_rows(&same.x, &same.x_gather),
      .groups_divide_depth = true,
      .weights = starts_of(same.dweight),
  };
  launch(problem, fo_ceil_div(problem.rows, TILE), same.dweight.shape[0], same.tf32, gpu);
}

void launch_portable(const dense_gemm_args &args, const fo_gpu *gpu) {
  gemm_problem problem = {
      .a = operand_of(args.x, {}, false),
      .b = operand_of(args.weight, {}, false),
      .c = {.matrix = args.y,
            .bias = fo_as_one_group(&args.bias),
            .accumulate = args.accumulate,
            .in_packets = in_packets(args.y, 2)},
      .rows = args.x.shape[0],
      .depth = args.x.shape[1],
  };
  launch(problem, fo_ceil_div(problem.rows, TILE), 1, args.tf32, gpu);
}
