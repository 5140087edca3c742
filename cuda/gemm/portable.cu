// c = a b^T, a 128 x 128 tile for each block. The groups divide either the rows of a and c, or the depth.
#include "gemm/portable.h"

#include "common/groups.cuh"
#include "common/launch.cuh"
#include "common/listed.cuh"
#include "gemm/portable_store.cuh"
#include "products.h"

// Two blocks fit in an A100's multiprocessor, and one in that of any other card.
enum { STAGES = 4, STAGE_BYTES = 2 * OPERAND_BYTES, RING_BYTES = STAGES * STAGE_BYTES };
static_assert((int)SUMS_BYTES <= RING_BYTES);

// An fp32 result would show the rounding of one long running sum, so it is added up from sums of this many stages.
enum { SEGMENT_STEPS = 32 };
// Tiles down a column before the next column, so that the blocks in flight share operands in L2.
enum { BAND = 8 };

typedef struct {
  gemm_operand a, b;
  gemm_result c;
  fo_tensor offsets;
  int64_t rows, depth;
  unsigned row_tiles, column_tiles;  // where the groups divide the rows, row_tiles is an upper bound
  bool groups_divide_depth, zero_rest;
  group_starts weights, biases;  // the weights are b, or where the groups divide the depth, c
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
} gemm_work;

static __device__ __noinline__ gemm_work find_work(const gemm_problem &problem) {
  unsigned tiles = problem.row_tiles * problem.column_tiles, number = blockIdx.x % tiles;
  unsigned band_top = number / problem.column_tiles / BAND * BAND, within = number - band_top * problem.column_tiles;
  unsigned band_height = (unsigned)fo_min(BAND, problem.row_tiles - band_top);
  int64_t row_tile = band_top + within % band_height, column = (int64_t)(within / band_height) * TILE;

  gemm_work work = {};
  work.tile.columns = {column, fo_min(column + TILE, problem.c.matrix.shape[1])};
  work.tile.accumulate = problem.c.accumulate;
  bool sound = grouped_rows(problem.offsets, problem.groups_divide_depth ? problem.depth : problem.rows) >= 0;
  if (problem.groups_divide_depth) {
    int64_t group = blockIdx.x / tiles;
    work.tile.start = problem.weights[group];
    work.tile.rows = {row_tile * TILE, fo_min((row_tile + 1) * TILE, problem.rows)};
    work.initial = sound ? 0.0f : NAN;
    if (sound) {
      work.depth.first = fo_group_end(&problem.offsets, group - 1, problem.depth);
      work.depth.end = fo_group_end(&problem.offsets, group, problem.depth);
    }
  } else if (sound) {
    group_rows found = find_row_tile<TILE>(problem.offsets, problem.rows, (int)row_tile);
    bool is_rest = fo_given(&problem.offsets) && found.group == problem.offsets.shape[0];
    if (!is_rest || problem.zero_rest) work.tile.rows = {found.first, found.end};
    if (!is_rest) {
      work.b_start = problem.weights[found.group];
      work.tile.bias_start = problem.biases[found.group];
      work.tile.biased = fo_given(&problem.c.bias);
      work.depth.end = problem.depth;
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
  do {
    int steps = problem.c.matrix.dtype == FO_F32 && steps_left > SEGMENT_STEPS ? SEGMENT_STEPS : steps_left;
    steps_left -= steps;
    quarter_sums sums;
#pragma unroll
    for (int i = 0; i < QUARTER * QUARTER / WARP; i++) sums.fragment[i / 32][i / 4 % 8][i % 4] = work.initial;

#pragma unroll 1
    for (int step = 1 - STAGES; step < steps; step++) {
      wait_for_older_copies<STAGES - 2>();
      __syncthreads();  // this step's stage is whole, and nobody still reads the last one, or the last segment's sums
      unsigned ahead = step + STAGES - 1;
      if (ahead < (unsigned)steps) {
        a.load_next(problem.a, ring + ahead % STAGES * STAGE_BYTES);
        b.load_next(problem.b, ring + ahead % STAGES * STAGE_BYTES + OPERAND_BYTES);
      }
      commit_copies();
      if (step < 0 || !warp_has_work) continue;
      const char *stage = ring + (unsigned)step % STAGES * STAGE_BYTES;
      if constexpr (TENSOR_CORES) {
        multiply_on_tensor_cores<T, A_DEPTH_MAJOR, B_DEPTH_MAJOR>(stage, stage + OPERAND_BYTES, sums);
      } else {
        multiply_in_fp32<A_DEPTH_MAJOR, B_DEPTH_MAJOR>(stage, stage + OPERAND_BYTES, sums);
      }
    }
    __syncthreads();  // the sums take the ring's place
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
  auto kernel = dtype == FO_BF16  ? kernel_for<FO_BF16, true>(problem)
                : dtype == FO_F16 ? kernel_for<FO_F16, true>(problem)
                : tf32            ? kernel_for<FO_F32, true>(problem)
                                  : kernel_for<FO_F32, false>(problem);
  unsigned blocks = problem.row_tiles * problem.column_tiles * (unsigned)copies;
  launch_early(kernel, {blocks, TILE_THREADS, RING_BYTES}, gpu, problem);
}

// `index` picks the matrix's rows, which are then its lines whatever the strides.
static gemm_operand operand_of(const fo_tensor &matrix, const fo_tensor &index, bool rows_are_depth,
                               bool groups_aligned = true) {
  bool by_columns = !fo_given(&index) && matrix.strides[0] == 1 && matrix.strides[1] != 1;
  fo_tensor lines = by_columns ? fo_transposed(&matrix, 0) : matrix;
  bool aligned = lines.strides[1] == 1 && (uintptr_t)lines.data % CHUNK_BYTES == 0 &&
                 lines.strides[0] * fo_item_size(lines.dtype) % CHUNK_BYTES == 0 && groups_aligned;
  return {lines, index, by_columns == rows_are_depth, aligned};
}

void launch_portable(const grouped_product_args &args, const fo_gpu *gpu) {
  int64_t rows = fo_indexed_rows(&args.x, &args.gather);
  gemm_problem problem = {
      .a = operand_of(args.x, args.gather, false),
      .b = operand_of(fo_group_part(&args.weight, 0), {}, false, groups_are_aligned(args.weight, CHUNK_BYTES)),
      .c = {.matrix = args.y, .index = args.scatter, .bias = args.bias, .in_packets = in_packets(args.y, 2)},
      .offsets = args.offsets,
      .rows = rows,
      .depth = args.x.shape[1],
      .zero_rest = args.zero_rest,
      .weights = starts_of(args.weight),
      .biases = starts_of(args.bias),
  };
  // Each group's end splits at most one tile in two.
  launch(problem, fo_min(fo_ceil_div(rows, TILE) + args.offsets.shape[0], rows), 1, args.tf32, gpu);
}

void launch_portable(const grouped_weight_gradient_args &args, const fo_gpu *gpu) {
  grouped_weight_gradient_args same = fo_with_dense_rows(&args);
  fo_tensor first = fo_group_part(&same.dweight, 0);
  gemm_problem problem = {
      .a = operand_of(same.dy, same.dy_gather, true),
      .b = operand_of(same.x, same.x_gather, true),
      .c = {.matrix = first,
            .accumulate = same.accumulate,
            .in_packets = in_packets(first, 2) && groups_are_aligned(same.dweight, CHUNK_BYTES)},
      .offsets = same.offsets,
      .rows = same.dweight.shape[1],
      .depth = fo_indexed_rows(&same.x, &same.x_gather),
      .groups_divide_depth = true,
      .weights = starts_of(same.dweight),
  };
  launch(problem, fo_ceil_div(problem.rows, TILE), same.dweight.shape[0], same.tf32, gpu);
}

void launch_portable(const dense_product_args &args, const fo_gpu *gpu) {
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
