#include "gemm/hopper/plan.h"

#include "common/work_counter.h"

static int64_t column_tiles_of(const gemm_problem &problem, int64_t tile_columns) {
  return fo_ceil_div(problem.width, problem.paired ? tile_columns / 2 : tile_columns) * fo_max(problem.splits, 1);
}

gemm_grid plan_tiles(gemm_settings wanted, bool over_rows, const fo_gpu *gpu, gemm_problem *problem) {
  // The host does not know the groups' sizes. It expects even ones, and half a tile wasted in each.
  int64_t groups = problem->groups, busy = fo_min(groups, problem->rows);
  int64_t group_tiles = fo_ceil_div(over_rows ? fo_ceil_div(problem->rows, busy) : problem->height, TILE_ROWS);
  int64_t row_tiles = over_rows ? fo_max(busy, fo_ceil_div(problem->rows, TILE_ROWS) + busy / 2) : groups * group_tiles;

  int64_t tile_columns = wanted.tile_columns;
  if (!tile_columns) {
    int64_t wide_waves = fo_ceil_div(row_tiles * column_tiles_of(*problem, WIDE_TILE), gpu->multiprocessors);
    int64_t narrow_waves = fo_ceil_div(row_tiles * column_tiles_of(*problem, NARROW_TILE), gpu->multiprocessors);
    // A narrow tile takes 0.6 of a wide one's time.
    tile_columns = 6 * narrow_waves < 10 * wide_waves ? NARROW_TILE : WIDE_TILE;
  }
  problem->column_tiles = (int)column_tiles_of(*problem, tile_columns);
  problem->cluster = wanted.cluster ? (int)wanted.cluster : group_tiles > 1 ? 2 : 1;
  problem->band = wanted.band ? (int)wanted.band : 16;

  int64_t most_row_tiles = over_rows ? problem->rows / TILE_ROWS + busy + 1 : row_tiles;
  int64_t most_tiles = most_row_tiles * problem->column_tiles + groups + 1;
  if (most_tiles > INT32_MAX) return {};
  if (most_tiles > gpu->multiprocessors) problem->work_counter = work_counter_for(gpu);
  int64_t blocks = fo_min(most_tiles, gpu->multiprocessors);
  return {(int)tile_columns, (unsigned)(blocks - blocks % problem->cluster)};
}
