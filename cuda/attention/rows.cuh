// What a warp does for its 16 own rows around the products: the mask, the softmax and the results.
//
// mma and wgmma lay a matrix out alike. Lane l has rows l / 4 and the one 8 below, and its element i is in the second
// of those if i / 2 is odd, in column 8 (i / 4) + 2 (l % 4) + i % 2.
#pragma once

#include "attention/tiles.cuh"
#include "common/approximate.cuh"
#include "common/packet.cuh"

constexpr float LOG2_E = 1.44269504089f, LN_2 = 0.69314718056f;
constexpr int ROW_LANES = 4;

DEVICE int row_of_element(int i) {
  return i / 2 % 2;
}

// Counted from the lane's first.
DEVICE int column_of_element(int i) {
  return i / 4 * 8 + i % 2;
}

DEVICE int first_column() {
  return lane_id() % ROW_LANES * 2;
}

template <class Tile>
struct own_rows {
  float by_gradients[Tile::qk_slice / 2], by_weights[Tile::v_slice / 2];  // out[0] and out[1]
  attention_span spans[2];
  // A weight is 2^(exponent - base). In forward, `base` is the largest exponent so far and `sum` has this lane's
  // weights. In backward it has this lane's part of the new delta.
  float base[2], sum[2], delta[2];
};

// A step's first products. `weigh` turns them into the weights and the scores' gradients.
template <class Tile>
struct step_products {
  float scores[Tile::step / 2], gradients[Tile::step / 2];
};

// The same as operands of the second products.
template <class Tile>
struct step_factors {
  uint32_t weights[Tile::step / 4], gradients[Tile::step / 4];
};

// `offset` is where the warp's rows start in the tile. Those past the item's end are zeros with its last row's mask.
template <class Tile>
DEVICE void start_rows(const attention_pass &pass, const attention_item &item, int offset, own_rows<Tile> *rows) {
#pragma unroll
  for (float &value : rows->by_gradients) value = 0;
#pragma unroll
  for (float &value : rows->by_weights) value = 0;
#pragma unroll
  for (int row = 0; row < 2; row++) {
    int position = item.first + min(offset + 8 * row + lane_id() / ROW_LANES, item.rows - 1);
    rows->spans[row] = attention_span_at(&pass.spans, item.sequence, position, Tile::by_keys);
    if constexpr (Tile::kind == FORWARD) {
      float sink = fo_given(&pass.sinks) ? fo_load(&pass.sinks, item.head * pass.sinks.strides[0]) : -INFINITY;
      rows->base[row] = sink * LOG2_E;
      rows->sum[row] = sink == -INFINITY ? 0 : 1.0f / ROW_LANES;
    } else if constexpr (Tile::kind == QUERY_GRADIENT) {
      rows->base[row] = *attention_statistic(&pass.log_sums, item.sequence, item.head, position) * LOG2_E;
      rows->delta[row] = *attention_statistic(&pass.deltas, item.sequence, item.head, position);
      rows->sum[row] = 0;
    }
  }
}

// A bit for each of this lane's elements in a row, set if it comes before the step's `column`.
DEVICE uint32_t elements_before(int column) {
  int distance = max(column - first_column(), 0);
  return __funnelshift_lc(~0u, 0, distance / 8 * 2 + min(distance % 8, 2));
}

// The same for those that the row sees.
DEVICE uint32_t elements_seen(attention_span span, attention_step step) {
  return elements_before(span.end - step.first) & ~elements_before(span.first - step.first);
}

DEVICE bool is_seen(const uint32_t *seen, int i) {
  return seen[row_of_element(i)] & 1u << (i / 4 * 2 + i % 2);
}

// Most steps hide nothing, and skip the comparisons.
template <class Tile>
DEVICE void mask_step(const attention_span *spans, attention_step step, float hidden, float *values) {
  bool whole = step.first >= spans[1].first && step.first + Tile::step <= spans[0].end;
  if (__all_sync(ALL_LANES, whole)) return;
  static_assert(Tile::step / ROW_LANES <= 32);
  uint32_t seen[] = {elements_seen(spans[0], step), elements_seen(spans[1], step)};
#pragma unroll
  for (int i = 0; i < Tile::step / 2; i++) values[i] = is_seen(seen, i) ? values[i] : hidden;
}

// Applies the soft cap's tanh, if any. Returns the factor from the scores to their exponents.
template <class Tile>
DEVICE float cap_scores(const attention_pass &pass, float *scores) {
  if (pass.softcap == INFINITY) return pass.scale * LOG2_E;
  float inner = __fdividef(pass.scale, pass.softcap);
#pragma unroll
  for (int i = 0; i < Tile::step / 2; i++) scores[i] = approximate_tanh(scores[i] * inner);
  return pass.softcap * LOG2_E;
}

// The online softmax: turns the scores into weights, and moves what was summed before to their base.
template <class Tile>
DEVICE void weigh_forward(const attention_pass &pass, attention_step step, own_rows<Tile> *rows, float *scores) {
  float factor = cap_scores<Tile>(pass, scores), largest[] = {-INFINITY, -INFINITY}, base[2], kept[2];
  mask_step<Tile>(rows->spans, step, -INFINITY, scores);
#pragma unroll
  for (int i = 0; i < Tile::step / 2; i++) largest[row_of_element(i)] = fmaxf(largest[row_of_element(i)], scores[i]);
#pragma unroll
  for (int row = 0; row < 2; row++) {
#pragma unroll
    for (int distance = 1; distance < ROW_LANES; distance *= 2) {
      largest[row] = fmaxf(largest[row], __shfl_xor_sync(ALL_LANES, largest[row], distance));
    }
    float raised = fmaxf(rows->base[row], largest[row] * factor);
    base[row] = raised == -INFINITY ? 0 : raised;
    kept[row] = approximate_exp2(rows->base[row] - base[row]);
    rows->base[row] = raised;
    rows->sum[row] *= kept[row];
  }
#pragma unroll
  for (int i = 0; i < Tile::step / 2; i++) {
    scores[i] = approximate_exp2(fmaf(scores[i], factor, -base[row_of_element(i)]));
    rows->sum[row_of_element(i)] += scores[i];
  }
#pragma unroll
  for (int i = 0; i < Tile::v_slice / 2; i++) rows->by_weights[i] *= kept[row_of_element(i)];
}

// Apart from the rest and with exponentials of its own, so that it costs nothing where there are no sinks.
template <class Tile>
DEVICE void add_to_deltas(attention_step step, float factor, const float *scores, const float *gradients,
                          own_rows<Tile> *rows) {
  uint32_t seen[] = {elements_seen(rows->spans[0], step), elements_seen(rows->spans[1], step)};
#pragma unroll
  for (int i = 0; i < Tile::step / 2; i++) {
    int row = row_of_element(i);
    float weight = approximate_exp2(fmaf(scores[i], factor, -rows->base[row]));
    if (is_seen(seen, i)) rows->sum[row] = fmaf(weight, gradients[i], rows->sum[row]);
  }
}

// Turns the scores into weights, and the weights' gradients into the scores', less the scale. The queries' statistics
// belong to the rows, or by keys to the columns.
template <class Tile>
DEVICE void weigh_backward(const attention_pass &pass, attention_step step, own_rows<Tile> *rows, const float *log_sums,
                           const float *deltas, float *scores, float *gradients) {
  constexpr int count = Tile::step / 2;
  float factor = cap_scores<Tile>(pass, scores);
  if (Tile::kind == QUERY_GRADIENT && pass.renews_deltas) add_to_deltas(step, factor, scores, gradients, rows);
  if constexpr (Tile::sums_gradients) {
#pragma unroll
    for (int i = 0; i < count; i++) {
      gradients[i] -= Tile::by_keys ? deltas[first_column() + column_of_element(i)] : rows->delta[row_of_element(i)];
    }
    if (pass.softcap != INFINITY) {
#pragma unroll
      for (int i = 0; i < count; i++) gradients[i] *= fmaf(-scores[i], scores[i], 1);
    }
  }
#pragma unroll
  for (int i = 0; i < count; i++) {
    float base =
        Tile::by_keys ? log_sums[first_column() + column_of_element(i)] * LOG2_E : rows->base[row_of_element(i)];
    scores[i] = approximate_exp2(fmaf(scores[i], factor, -base));
  }
  mask_step<Tile>(rows->spans, step, 0, scores);
  if constexpr (Tile::sums_gradients) {
#pragma unroll
    for (int i = 0; i < count; i++) gradients[i] *= scores[i];
  }
}

// From the first products of a step to the operands of the second.
template <fo_dtype T, class Tile, class Statistics>
DEVICE void weigh(const attention_pass &pass, attention_step step, const Statistics &statistics, own_rows<Tile> *rows,
                  step_products<Tile> *made, step_factors<Tile> *factors) {
  if constexpr (Tile::kind == FORWARD) {
    weigh_forward(pass, step, rows, made->scores);
  } else {
    weigh_backward(pass, step, rows, statistics[0], statistics[1], made->scores, made->gradients);
  }
#pragma unroll
  for (int i = 0; i < Tile::step / 4; i++) {
    if (Tile::sums_weights) factors->weights[i] = pack_pair<T>(made->scores[2 * i], made->scores[2 * i + 1]);
    if (Tile::sums_gradients) factors->gradients[i] = pack_pair<T>(made->gradients[2 * i], made->gradients[2 * i + 1]);
  }
}

// Neighbouring lanes swap a pair, so that a row's lanes write a whole 32-byte sector at once.
template <fo_dtype T, int COLUMNS>
DEVICE void store_rows(const fo_tensor &out, const attention_item &item, int offset, int slice, const float *factors,
                       const float *sums) {
  bool odd = lane_id() % 2;
  int column = slice * COLUMNS + first_column() + (odd ? 6 : 0);
#pragma unroll
  for (int row = 0; row < 2; row++) {
    int in_tile = offset + 8 * row + lane_id() / ROW_LANES, room = in_tile < item.rows ? (int)out.shape[3] - column : 0;
    int64_t start = attention_offset(&out, item.sequence, item.first + in_tile, item.head) + column;
#pragma unroll
    for (int skipped = 0; skipped < COLUMNS; skipped += 16) {
      const float *values = sums + skipped / 2 + 2 * row;
      uint32_t left = pack_pair<T>(values[0] * factors[row], values[1] * factors[row]);
      uint32_t right = pack_pair<T>(values[4] * factors[row], values[5] * factors[row]);
      uint32_t swapped = __shfl_xor_sync(ALL_LANES, odd ? left : right, 1);
      if (skipped >= room) continue;
      *(uint2 *)((uint16_t *)out.data + start + skipped) = make_uint2(odd ? swapped : left, odd ? right : swapped);
    }
  }
}

template <fo_dtype T, class Tile>
DEVICE void finish_rows(const attention_pass &pass, const attention_item &item, int offset, int slice,
                        const own_rows<Tile> &rows) {
  float scales[] = {pass.scale, pass.scale}, inverses[] = {1, 1};
  constexpr bool forward = Tile::kind == FORWARD;
  if (forward || (Tile::kind == QUERY_GRADIENT && pass.renews_deltas)) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      float sum = sum_of_lanes<ROW_LANES>(rows.sum[row]);
      if (forward && sum != 0) inverses[row] = __fdividef(1, sum);
      int in_tile = offset + 8 * row + lane_id() / ROW_LANES;
      if (in_tile >= item.rows || slice > 0 || first_column() > 0) continue;
      *attention_statistic(forward ? &pass.log_sums : &pass.deltas, item.sequence, item.head, item.first + in_tile) =
          forward ? (rows.base[row] + __log2f(sum)) * LN_2 : sum;
    }
  }
  if (Tile::sums_gradients) store_rows<T, Tile::qk_slice>(pass.out[0], item, offset, slice, scales, rows.by_gradients);
  if (Tile::sums_weights) store_rows<T, Tile::v_slice>(pass.out[1], item, offset, slice, inverses, rows.by_weights);
}
