// The fused loss's epilogue: a tile of logits becomes exponentials, and each row's sums of them.
#pragma once

#include "gemm/hopper/epilogue.cuh"

// Eight lanes share a row, so that a store fills whole lines and a sum takes few shuffles.
template <fo_dtype T, int TILE, bool CAPPED, bool RAGGED>
DEVICE void exponentiate_tile(const gemm_problem &problem, const row_exponentials &rows, const gemm_tile &tile,
                              const char *result, int warps) {
  constexpr int lanes = 8, span = lanes * PACKET, packets = TILE / span, parts = TILE / FO_SUM_COLUMNS;
  epilogue_place at = place_among(span, warps);
  matrix_rows out = from_column(problem.out, tile.first_column + at.column);
  int room = problem.width - tile.first_column, own_part = at.column / PACKET;
  float *sums = rows.sums + (tile.first_column / FO_SUM_COLUMNS + own_part) * rows.pitch + tile.first_row;
  const float *shifts = rows.shifts + tile.first_row;
  const int32_t *labels = rows.labels + tile.first_row;

  // Rows past the tile's end repeat its last and store nothing, so that whole warps reach the shuffles.
  int row = min(at.row, tile.rows - 1), next_label = labels[row];
  float next_shift = shifts[row];
#pragma unroll 1
  for (int first = uniform(at.row); first < tile.rows; first += at.step, at.row += at.step) {
    packet<T> logits[packets];
#pragma unroll
    for (int i = 0; i < packets; i++) logits[i] = result_packet<T>(result, TILE, row, at.column + i * span);
    bool inside = at.row < tile.rows;
    float shift = next_shift, totals[parts] = {};
    uint32_t label = next_label - tile.first_column;
    if (inside && label < TILE && at.column == 0) {
      rows.label_logits[tile.first_row + row] = low_half<T>(((const uint16_t *)result)[row * (TILE + 8) + label]);
    }
    char *to = row_of(out, tile.first_row + row);
    row = min(at.row + at.step, tile.rows - 1);
    next_label = labels[row], next_shift = shifts[row];
#pragma unroll
    for (int i = 0; i < packets; i++) {
      float values[PACKET], slope;
#pragma unroll
      for (int j = 0; j < PACKET; j++) {
        float power = approximate_exp2(exponent_of<CAPPED>(rows, element(logits[i], j), shift, &slope));
        if (RAGGED && at.column + i * span + j >= room) power = 0.0f;
        totals[i * span / FO_SUM_COLUMNS] += power;
        values[j] = power * slope;
      }
      store_if(inside && problem.out.data && (!RAGGED || i * span < room), to + 2 * i * span, pack<T>(values).word);
    }
#pragma unroll
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (float &total : totals) total += __shfl_xor_sync(ALL_LANES, total, distance);
    }
    if (inside && own_part < parts && own_part * FO_SUM_COLUMNS < room) {
      sums[at.row] = own_part ? totals[parts - 1] : totals[0];
    }
  }
}

template <fo_dtype T, int TILE>
DEVICE void store_exponentials(const gemm_problem &problem, const row_exponentials &rows, const gemm_tile &tile,
                               const char *result, int warps) {
  if (rows.cap) return exponentiate_tile<T, TILE, true, true>(problem, rows, tile, result, warps);
  if (tile.first_column + TILE > problem.width) {
    return exponentiate_tile<T, TILE, false, true>(problem, rows, tile, result, warps);
  }
  exponentiate_tile<T, TILE, false, false>(problem, rows, tile, result, warps);
}
