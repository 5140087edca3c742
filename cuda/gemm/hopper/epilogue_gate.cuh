// The gated activation and its derivative, as epilogues.
#pragma once

#include "gemm/hopper/epilogue.cuh"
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

// Rows past the tile's end are clamped to its last row, which is then stored twice: that keeps branches out of the
// loop.
template <fo_dtype T, int TILE, bool SWIGLU>
DEVICE void store_gate_forward(const gemm_problem &problem, const gate_forward_epilogue &epilogue,
                               const gemm_tile &tile, const char *result, int warps) {
  constexpr int batch = 2;
  fo_gate_layout layout = SWIGLU ? FO_HALVES : epilogue.gate.layout;
  epilogue_place at = place_among(layout == FO_UNGATED ? TILE : TILE / 2, warps);
  int column = (layout == FO_INTERLEAVED ? tile.first_column / 2 : tile.first_column) + at.column;
  pre_columns from = pre_columns_of(layout, at.column, TILE / 2), to = pre_columns_of(layout, column, epilogue.columns);
  matrix_rows first = from_column(problem.out, to.first), second = from_column(problem.out, to.second);
  matrix_rows hidden = from_column(epilogue.hidden, column);
  if (column >= epilogue.columns) return;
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
      store_packet(row_of(hidden, rows[i]), 0, hidden_of<T, SWIGLU>(epilogue.gate, pre[i]));
    }
  }
}

// One thread's share of a tile in backward. Rows and columns past the tile's end are clamped and not stored, so that
// every lane of a warp reaches the shuffles.
template <fo_dtype T, int TILE, bool SWIGLU>
struct gate_backward_rows {
  // Registers hold too few rows to hide the latency of DRAM, so `pre` is prefetched into L2 this many rows ahead.
  static constexpr int batch = SWIGLU ? 3 : 1, prefetch_distance = 12;
  typedef struct {
    packet_pair<T> pre[batch];
    float scale[batch];
  } inputs;

  const gemm_problem &problem;
  const gate_backward_epilogue &epilogue;
  const gemm_tile &tile;
  const char *result;
  epilogue_place at = place_among(TILE, SUPPORT_WARPS - gathering_warps<gate_backward_epilogue>);
  bool inside = tile.first_column + at.column < epilogue.columns;
  int column = min(tile.first_column + at.column, epilogue.columns - PACKET);
  pre_columns place = pre_columns_of(SWIGLU ? FO_HALVES : epilogue.gate.layout, column, epilogue.columns);
  matrix_rows pre[2] = {from_column(epilogue.pre, place.first), from_column(epilogue.pre, place.second)};
  matrix_rows dpre[2] = {from_column(problem.out, place.first), from_column(problem.out, place.second)};
  matrix_rows either_pre = from_column(epilogue.pre, threadIdx.x % 2 ? place.second : place.first);
  matrix_rows hidden = from_column(epilogue.scaled_hidden, column);

  __device__ uint32_t row_in_result(int iteration) const {
    return tile.first_row + min(at.row + iteration * at.step, tile.rows - 1);
  }

  // Neighbouring lanes share a 32-byte sector, so the even one prefetches gate's and the odd one up's.
  __device__ void prefetch(int iteration) const {
    prefetch_sector(row_of(either_pre, row_in_result(iteration)));
  }

  __device__ inputs request(int iteration) const {
    inputs asked;
#pragma unroll
    for (int i = 0; i < batch; i++) {
      uint32_t row = row_in_result(iteration + i);
      asked.pre[i] = {load_packet<T>(row_of(pre[0], row), 0), load_packet<T>(row_of(pre[1], row), 0)};
      if (!SWIGLU && tile.bad_offsets) asked.pre[i] = {{~0u, ~0u, ~0u, ~0u}, {~0u, ~0u, ~0u, ~0u}};  // NaN
      asked.scale[i] = epilogue.scales ? epilogue.scales[row] : 1.0f;
    }
#pragma unroll
    for (int i = 0; i < batch; i++) prefetch(iteration + i + prefetch_distance);
    return asked;
  }

  __device__ void compute(int iteration, const inputs &given) const {
    gate_gradient_packets<T> found[batch];
    packet<T> dh[batch];
#pragma unroll
    for (int i = 0; i < batch; i++) {
      dh[i] = result_packet<T>(result, TILE, row_in_result(iteration + i) - tile.first_row, at.column);
    }
#pragma unroll
    for (int i = 0; i < batch; i++) {
      uint32_t row = row_in_result(iteration + i);
      bool wanted = inside && at.row + (iteration + i) * at.step < tile.rows;
      found[i] = gradients_of<T, SWIGLU>(epilogue.gate, given.pre[i], dh[i], given.scale[i]);
      store_if(wanted, row_of(dpre[0], row), found[i].dpre.first.word);
      store_if(wanted && place.gated, row_of(dpre[1], row), found[i].dpre.second.word);
      store_if(wanted && epilogue.scaled_hidden.data, row_of(hidden, row), found[i].scaled_hidden.word);
      if (!inside) found[i].dscale = 0.0f;
    }
    if (!epilogue.dscales.data) return;
    constexpr int lanes_a_part = (int)FO_DSCALE_COLUMNS / PACKET;
#pragma unroll
    for (int distance = lanes_a_part / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (gate_gradient_packets<T> &each : found) each.dscale += __shfl_xor_sync(ALL_LANES, each.dscale, distance);
    }
    // Every lane of a part now has all the batch's sums. Lane i stores that of row i.
    int own = threadIdx.x % lanes_a_part, part = (tile.first_column + at.column) / FO_DSCALE_COLUMNS;
    float sum = found[0].dscale;
#pragma unroll
    for (int i = 1; i < batch; i++) sum = own == i ? found[i].dscale : sum;
    if (own < batch && at.row + (iteration + own) * at.step < tile.rows &&
        part * FO_DSCALE_COLUMNS < epilogue.columns) {
      ((float *)row_of(epilogue.dscales, row_in_result(iteration + own)))[part] = sum;
    }
  }
};

template <fo_dtype T, int TILE, bool SWIGLU>
DEVICE void store_gate_backward(const gemm_problem &problem, const gate_backward_epilogue &epilogue,
                                const gemm_tile &tile, const char *result) {
  const gate_backward_rows<T, TILE, SWIGLU> rows = {problem, epilogue, tile, result};
  int iterations = uniform((tile.rows - rows.at.row + rows.at.step - 1) / rows.at.step);
  auto even = rows.request(0);
#pragma unroll
  for (int iteration = rows.batch; iteration < rows.prefetch_distance; iteration++) rows.prefetch(iteration);
#pragma unroll 1
  for (int iteration = 0; iteration < iterations; iteration += 2 * rows.batch) {
    auto odd = rows.request(iteration + rows.batch);
    rows.compute(iteration, even);
    if (iteration + rows.batch >= iterations) break;
    even = rows.request(iteration + 2 * rows.batch);
    rows.compute(iteration + rows.batch, odd);
  }
}
