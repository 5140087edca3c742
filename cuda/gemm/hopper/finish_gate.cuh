// The gated activation and its derivative, as epilogues. Eight hidden values go with two packets of `pre`.
#pragma once

#include "gemm/hopper/finish.cuh"

template <fo_dtype T>
struct packet_pair {
  packet<T> first, second;
};

// Between (g0 u0 g1 u1 ...) and (g0 g1 ...), (u0 u1 ...).
template <fo_dtype T>
DEVICE packet_pair<T> separated(const packet_pair<T> &mixed) {
  packet_pair<T> apart;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const uint32_t *two = (i < 2 ? mixed.first : mixed.second).word + 2 * (i % 2);
    apart.first.word[i] = __byte_perm(two[0], two[1], 0x5410),
    apart.second.word[i] = __byte_perm(two[0], two[1], 0x7632);
  }
  return apart;
}

template <fo_dtype T>
DEVICE packet_pair<T> interleaved(const packet_pair<T> &apart) {
  packet_pair<T> mixed;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    (i < 4 ? mixed.first : mixed.second).word[i % 4] =
        __byte_perm(apart.first.word[i / 2], apart.second.word[i / 2], i % 2 ? 0x7632 : 0x5410);
  }
  return mixed;
}

// Three warps have few issue slots, so plain SwiGLU gets code of its own, with a sigmoid good to two ulps of fp32.
DEVICE bool is_swiglu(const fo_gate &gate) {
  return gate.activation == FO_SILU && gate.layout == FO_HALVES && gate.limit == INFINITY && gate.up_offset == 0.0f;
}

DEVICE float quick_sigmoid(float x) {
  float power, inverse;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1.0f + power));
  return inverse;
}

// Runs `compute(gate)` with the activation a constant, so that no switch stands between a packet's elements.
template <class Compute>
DEVICE void with_constant_activation(fo_gate gate, Compute compute) {
#define CHOOSE(ACTIVATION) \
  if (gate.activation == ACTIVATION) compute(fo_gate{ACTIVATION, gate.layout, gate.limit, gate.up_offset});
  FOR_EACH_ACTIVATION(CHOOSE)
#undef CHOOSE
}

template <fo_dtype T, bool SWIGLU>
DEVICE packet<T> hidden_of(fo_gate gate, packet_pair<T> pre) {
  float hidden[PACKET] = {};
  if constexpr (SWIGLU) {
#pragma unroll
    for (int i = 0; i < PACKET; i++) {
      float g = element(pre.first, i);
      hidden[i] = fo_round(T, g * quick_sigmoid(g)) * element(pre.second, i);
    }
  } else {
    if (gate.layout == FO_INTERLEAVED) pre = separated(pre);
    with_constant_activation(gate, [&](fo_gate constant) {
#pragma unroll
      for (int i = 0; i < PACKET; i++)
        hidden[i] = gate_value(constant, T, element(pre.first, i), element(pre.second, i));
    });
  }
  return pack<T>(hidden);
}

// Where in a row of `pre` the packets of a hidden column are. An ungated layout has no second.
typedef struct {
  int first, second;
  bool gated;
} pre_columns;

DEVICE pre_columns pre_columns_of(fo_gate_layout layout, int column, int half) {
  if (layout == FO_INTERLEAVED) return {2 * column, 2 * column + PACKET, true};
  return {column, layout == FO_HALVES ? half + column : column, layout == FO_HALVES};
}

template <fo_dtype T, int TILE, bool SWIGLU>
DEVICE void finish_gate_forward(const gemm_problem &problem, const gemm_tile &tile, const char *result) {
  constexpr int batch = SWIGLU ? 2 : 1;
  fo_gate_layout layout = SWIGLU ? FO_HALVES : problem.gate.layout;
  finisher_place at = place_among(layout == FO_UNGATED ? TILE : TILE / 2);
  int column = (layout == FO_INTERLEAVED ? tile.first_column / 2 : tile.first_column) + at.column;
  if (column >= problem.gate_columns) return;
  pre_columns from = pre_columns_of(layout, at.column, TILE / 2),
              to = pre_columns_of(layout, column, problem.gate_columns);
  for (; at.row < tile.rows; at.row += batch * at.step) {
    packet_pair<T> pre[batch];
    packet<T> hidden[batch];
#pragma unroll
    for (int i = 0; i < batch; i++) {
      int row = min(at.row + i * at.step, tile.rows - 1);
      pre[i] = {result_packet<T>(result, TILE, row, from.first), result_packet<T>(result, TILE, row, from.second)};
      hidden[i] = hidden_of<T, SWIGLU>(problem.gate, pre[i]);
    }
#pragma unroll
    for (int i = 0; i < batch; i++) {
      int row = tile.first_row + at.row + i * at.step;
      if (at.row + i * at.step >= tile.rows) break;
      store_out(problem, row_of(problem.out, row), to.first, pre[i].first);
      if (to.gated) store_out(problem, row_of(problem.out, row), to.second, pre[i].second);
      store_out(problem, row_of(problem.hidden, row), column, hidden[i]);
    }
  }
}

template <fo_dtype T>
struct gate_gradient_packets {
  packet_pair<T> dpre;
  packet<T> scaled_hidden;
  float dscale;
};

template <fo_dtype T, bool SWIGLU>
DEVICE gate_gradient_packets<T> gradients_of(fo_gate gate, packet_pair<T> pre, const packet<T> &dh, float scale) {
  float hidden[PACKET] = {}, dgate[PACKET] = {}, dup[PACKET] = {}, dscale = 0.0f;
  if constexpr (SWIGLU) {
#pragma unroll
    for (int i = 0; i < PACKET; i++) {
      float g = element(pre.first, i), u = element(pre.second, i), scaled_dh = scale * element(dh, i);
      float sigmoid = quick_sigmoid(g), activated = g * sigmoid;
      hidden[i] = activated * u, dup[i] = scaled_dh * activated;
      dgate[i] = scaled_dh * u * (sigmoid + activated * (1.0f - sigmoid));
    }
  } else {
    if (gate.layout == FO_INTERLEAVED) pre = separated(pre);
    with_constant_activation(gate, [&](fo_gate constant) {
#pragma unroll
      for (int i = 0; i < PACKET; i++) {
        fo_gate_gradients each =
            gate_gradients(constant, T, element(pre.first, i), element(pre.second, i), scale * element(dh, i));
        hidden[i] = each.hidden, dgate[i] = each.dgate, dup[i] = each.dup;
      }
    });
  }
#pragma unroll
  for (int i = 0; i < PACKET; i++) dscale += element(dh, i) * hidden[i], hidden[i] *= scale;
  packet_pair<T> dpre = {pack<T>(dgate), pack<T>(dup)};
  return {!SWIGLU && gate.layout == FO_INTERLEAVED ? interleaved(dpre) : dpre, pack<T>(hidden), dscale};
}

// Lanes past the tile's edge repeat its last row or column and store nothing, so that all can join the shuffles.
template <fo_dtype T, int TILE, bool SWIGLU>
DEVICE void finish_gate_backward(const gemm_problem &problem, const gemm_tile &tile, const char *result) {
  constexpr int batch = SWIGLU ? 3 : 1;
  finisher_place at = place_among(TILE);
  bool inside = tile.first_column + at.column < problem.gate_columns;
  int column = min(tile.first_column + at.column, problem.gate_columns - PACKET);
  pre_columns place = pre_columns_of(SWIGLU ? FO_HALVES : problem.gate.layout, column, problem.gate_columns);

  // A lane asks for the lines that it and its seven neighbours will read, in every eighth of their rows.
  if (!(problem.knobs & 4))
    for (int row = at.row + threadIdx.x % 8 * at.step; row < tile.rows; row += 8 * at.step) {
      const char *pre = row_of(problem.pre, tile.first_row + row);
      prefetch_line(pre + 2 * place.first), prefetch_line(pre + 2 * place.second);
    }
  packet_pair<T> next_pre[batch];
  float next_scale[batch];
  auto request = [&](int first) {
#pragma unroll
    for (int i = 0; i < batch; i++) {
      int row = tile.first_row + min(first + i * at.step, tile.rows - 1);
      const char *pre = row_of(problem.pre, row);
      next_pre[i] = {load_packet<T>(pre, place.first), load_packet<T>(pre, place.second)};
      next_scale[i] = problem.scales ? problem.scales[row] : 1.0f;
    }
  };
  request(at.row);

  for (int warp_row = uniform(at.row); warp_row < tile.rows; warp_row += batch * at.step, at.row += batch * at.step) {
    packet_pair<T> pre[batch];
    float scale[batch];
#pragma unroll
    for (int i = 0; i < batch; i++) pre[i] = next_pre[i], scale[i] = next_scale[i];
    if (warp_row + batch * at.step < tile.rows) request(at.row + batch * at.step);
    float dscale[batch];
#pragma unroll
    for (int i = 0; i < batch; i++) {
      int own = at.row + i * at.step, row = tile.first_row + own;
      packet<T> dh = result_packet<T>(result, TILE, min(own, tile.rows - 1), at.column);
      gate_gradient_packets<T> found = gradients_of<T, SWIGLU>(problem.gate, pre[i], dh, scale[i]);
      dscale[i] = inside ? found.dscale : 0.0f;
      if (!inside || own >= tile.rows) continue;
      store_out(problem, row_of(problem.out, row), place.first, found.dpre.first);
      if (place.gated) store_out(problem, row_of(problem.out, row), place.second, found.dpre.second);
      if (problem.hidden.data) store_out(problem, row_of(problem.hidden, row), column, found.scaled_hidden);
    }
    if (!problem.dscales.data) continue;
#pragma unroll
    for (int distance = FO_DSCALE_COLUMNS / PACKET / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (float &sum : dscale) sum += __shfl_xor_sync(~0u, sum, distance);
    }
#pragma unroll
    for (int i = 0; i < batch; i++) {
      int own = at.row + i * at.step;
      if (!inside || own >= tile.rows || at.column % FO_DSCALE_COLUMNS) continue;
      ((float *)row_of(problem.dscales, tile.first_row + own))[column / FO_DSCALE_COLUMNS] = dscale[i];
    }
  }
}
