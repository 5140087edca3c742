// The gated activation and its derivative, as epilogues.
#pragma once

#include "gemm/hopper/finish.cuh"
#include "gemm/hopper/gate_math.cuh"

// Where in a row of `pre` the packets of a hidden column are. An ungated layout has no second.
typedef struct {
  int first, second;
  bool gated;
} pre_columns;

DEVICE pre_columns pre_columns_of(fo_gate_layout layout, int column, int half) {
  if (layout == FO_INTERLEAVED) return {2 * column, 2 * column + PACKET, true};
  return {column, layout == FO_HALVES ? half + column : column, layout == FO_HALVES};
}

// Rows past the tile's end repeat its last, stores and all, which spares the batch any branch.
template <fo_dtype T, int TILE, bool SWIGLU>
DEVICE void finish_gate_forward(const gemm_problem &problem, const gemm_tile &tile, const char *result, int warps) {
  constexpr int batch = 2;
  fo_gate_layout layout = SWIGLU ? FO_HALVES : problem.gate.layout;
  finisher_place at = place_among(layout == FO_UNGATED ? TILE : TILE / 2, warps);
  int column = (layout == FO_INTERLEAVED ? tile.first_column / 2 : tile.first_column) + at.column;
  pre_columns from = pre_columns_of(layout, at.column, TILE / 2),
              to = pre_columns_of(layout, column, problem.gate_columns);
  matrix_rows first = from_column(problem.out, to.first), second = from_column(problem.out, to.second);
  matrix_rows hidden = from_column(problem.hidden, column);
  if (column >= problem.gate_columns) return;
  for (; at.row < tile.rows; at.row += batch * at.step) {
    packet_pair<T> pre[batch];
    int rows[batch];
#pragma unroll
    for (int i = 0; i < batch; i++) {
      int row = min(at.row + i * at.step, tile.rows - 1);
      pre[i] = {result_packet<T>(result, TILE, row, from.first), result_packet<T>(result, TILE, row, from.second)};
      rows[i] = tile.first_row + row;
    }
#pragma unroll
    for (int i = 0; i < batch; i++) {
      store_packet(row_of(first, rows[i]), 0, pre[i].first);
      if (to.gated) store_packet(row_of(second, rows[i]), 0, pre[i].second);
      store_packet(row_of(hidden, rows[i]), 0, hidden_of<T, SWIGLU>(problem.gate, pre[i]));
    }
  }
}

// One thread's share of a tile in backward. Past the tile's last row or column it repeats that and stores nothing, so
// that whole warps reach the shuffles.
template <fo_dtype T, int TILE, bool SWIGLU>
struct gate_backward_rows {
  // Registers hold too few rows to cover the memory's latency, so they are asked into L2 this many turns sooner.
  static constexpr int batch = SWIGLU ? 3 : 1, turns_ahead = 12;
  typedef struct {
    packet_pair<T> pre[batch];
    float scale[batch];
  } inputs;

  const gemm_problem &problem;
  const gemm_tile &tile;
  const char *result;
  finisher_place at = place_among(TILE, SERVING_WARPS - gathering_warps(GATE_BACKWARD));
  bool inside = tile.first_column + at.column < problem.gate_columns;
  int column = min(tile.first_column + at.column, problem.gate_columns - PACKET);
  pre_columns place = pre_columns_of(SWIGLU ? FO_HALVES : problem.gate.layout, column, problem.gate_columns);
  matrix_rows pre[2] = {from_column(problem.pre, place.first), from_column(problem.pre, place.second)};
  matrix_rows dpre[2] = {from_column(problem.out, place.first), from_column(problem.out, place.second)};
  matrix_rows either_pre = from_column(problem.pre, threadIdx.x % 2 ? place.second : place.first);
  matrix_rows hidden = from_column(problem.hidden, column);

  __device__ uint32_t row_in_result(int turn) const {
    return tile.first_row + min(at.row + turn * at.step, tile.rows - 1);
  }

  // Two neighbouring lanes read two sectors between them.
  __device__ void prefetch(int turn) const {
    prefetch_sector(row_of(either_pre, row_in_result(turn)));
  }

  __device__ inputs request(int turn) const {
    inputs asked;
#pragma unroll
    for (int i = 0; i < batch; i++) {
      uint32_t row = row_in_result(turn + i);
      asked.pre[i] = {load_packet<T>(row_of(pre[0], row), 0), load_packet<T>(row_of(pre[1], row), 0)};
      if (!SWIGLU && tile.unsound) asked.pre[i] = {{~0u, ~0u, ~0u, ~0u}, {~0u, ~0u, ~0u, ~0u}};  // NaN
      asked.scale[i] = problem.scales ? problem.scales[row] : 1.0f;
    }
#pragma unroll
    for (int i = 0; i < batch; i++) prefetch(turn + i + turns_ahead);
    return asked;
  }

  __device__ void finish(int turn, const inputs &given) const {
    gate_gradient_packets<T> found[batch];
    packet<T> dh[batch];
#pragma unroll
    for (int i = 0; i < batch; i++) {
      dh[i] = result_packet<T>(result, TILE, row_in_result(turn + i) - tile.first_row, at.column);
    }
#pragma unroll
    for (int i = 0; i < batch; i++) {
      uint32_t row = row_in_result(turn + i);
      bool wanted = inside && at.row + (turn + i) * at.step < tile.rows;
      found[i] = gradients_of<T, SWIGLU>(problem.gate, given.pre[i], dh[i], given.scale[i]);
      store_if(wanted, row_of(dpre[0], row), found[i].dpre.first.word);
      store_if(wanted && place.gated, row_of(dpre[1], row), found[i].dpre.second.word);
      store_if(wanted && problem.hidden.data, row_of(hidden, row), found[i].scaled_hidden.word);
      if (!inside) found[i].dscale = 0.0f;
    }
    if (!problem.dscales.data) return;
    constexpr int lanes_a_part = (int)FO_DSCALE_COLUMNS / PACKET;
#pragma unroll
    for (int distance = lanes_a_part / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (gate_gradient_packets<T> &each : found) each.dscale += __shfl_xor_sync(ALL_LANES, each.dscale, distance);
    }
    // All of a part's lanes have the sums, and each of its first stores one row's.
    int own = threadIdx.x % lanes_a_part, part = (tile.first_column + at.column) / FO_DSCALE_COLUMNS;
    float sum = found[0].dscale;
#pragma unroll
    for (int i = 1; i < batch; i++) sum = own == i ? found[i].dscale : sum;
    if (own < batch && at.row + (turn + own) * at.step < tile.rows && part * FO_DSCALE_COLUMNS < problem.gate_columns) {
      ((float *)row_of(problem.dscales, row_in_result(turn + own)))[part] = sum;
    }
  }
};

template <fo_dtype T, int TILE, bool SWIGLU>
DEVICE void finish_gate_backward(const gemm_problem &problem, const gemm_tile &tile, const char *result) {
  const gate_backward_rows<T, TILE, SWIGLU> rows = {problem, tile, result};
  int turns = uniform((tile.rows - rows.at.row + rows.at.step - 1) / rows.at.step);
  auto even = rows.request(0);
#pragma unroll
  for (int turn = rows.batch; turn < rows.turns_ahead; turn++) rows.prefetch(turn);
#pragma unroll 1
  for (int turn = 0; turn < turns; turn += 2 * rows.batch) {
    auto odd = rows.request(turn + rows.batch);
    rows.finish(turn, even);
    if (turn + rows.batch >= turns) break;
    even = rows.request(turn + 2 * rows.batch);
    rows.finish(turn + rows.batch, odd);
  }
}
