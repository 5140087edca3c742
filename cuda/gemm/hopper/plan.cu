#include "gemm/hopper/plan.h"

#include <pthread.h>

#include "common/launch.cuh"

// The dynamic schedule needs a counter that no concurrent kernel uses. Kernels on one stream run in order, so each
// stream gets one. Two kinds of launch get none, and use the static schedule: a captured one, which may be replayed on
// any stream, and one outside the primary context, where the counters' address and the NULL stream may differ.
enum { COUNTED_STREAMS = 256 };
static __device__ uint32_t work_counter[COUNTED_STREAMS];

static uint32_t *counter_for(const fo_gpu *gpu) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static struct {
    unsigned long long context, stream;  // their ids, which are never used again
    uint32_t *count;
  } known[COUNTED_STREAMS];
  static int used;
  cudaStreamCaptureStatus capture;
  unsigned long long id;
  cudaStream_t stream = stream_of(gpu);
  if (!gpu->primary || cudaStreamIsCapturing(stream, &capture) != cudaSuccess ||
      capture != cudaStreamCaptureStatusNone || cudaStreamGetId(stream, &id) != cudaSuccess) {
    return NULL;
  }
  pthread_mutex_lock(&lock);
  int slot = 0;
  while (slot < used && (known[slot].stream != id || known[slot].context != gpu->context)) slot++;
  void *counts;
  if (slot == used && used < COUNTED_STREAMS && cudaGetSymbolAddress(&counts, work_counter) == cudaSuccess) {
    known[used++] = {gpu->context, id, (uint32_t *)counts + slot};
  }
  uint32_t *count = slot < used ? known[slot].count : NULL;
  pthread_mutex_unlock(&lock);
  return count;
}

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
  if (most_tiles > gpu->multiprocessors) problem->work_counter = counter_for(gpu);
  int64_t blocks = fo_min(most_tiles, gpu->multiprocessors);
  return {(int)tile_columns, (unsigned)(blocks - blocks % problem->cluster)};
}
