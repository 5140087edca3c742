// A block takes a row through all of its passes. Each pass runs against the last one's direction, and so starts with
// what is still in L2. A thread has the same packets in every pass, so it may overwrite them without a barrier.
//
// In a PLAIN kernel both sides have one 16-bit dtype, and their levels are their logits.
#include "loss/divergence.h"

#include "common/launch.cuh"
#include "cross_entropy/sums.cuh"

// At 64 registers a thread, a multiprocessor holds MOST_THREADS.
enum { MOST_THREADS = 1024, LEAST_PACKETS_A_THREAD = 4 };

typedef struct {
  row_sum_buffers sums;
  float peaks[2][WARP];  // The barrier of a sum always comes between a read of these and the next write.
} pair_buffers;

typedef struct {
  int64_t offset;  // in either side's logits
  float student[PACKET], teacher[PACKET], slopes[PACKET];
} pair_packet;

DEVICE void map_to_levels(fo_logit_map map, float *values, float *slopes) {
#pragma unroll
  for (int i = 0; i < PACKET; i++) {
    fo_mapped_logit mapped = fo_map_logit(map, map.cap > 0.0f, values[i]);
    values[i] = mapped.z, slopes[i] = mapped.slope;
  }
}

// Both sides' logits, as they were loaded. The teacher's dtype is known only in a PLAIN kernel.
template <fo_dtype T>
struct fetched_pair {
  packet<T> student, teacher;
};

template <fo_dtype T, bool PLAIN>
DEVICE fetched_pair<T> fetch_pair(const fo_divergence_rows &rows, int64_t offset) {
  packet<T> student = load_packet<T>(rows.student.logits.data, offset);
  return {student, PLAIN ? load_packet<T>(rows.teacher.logits.data, offset) : packet<T>{}};
}

template <fo_dtype T, bool PLAIN>
DEVICE pair_packet levels_of(const fo_divergence_rows &rows, const fetched_pair<T> &fetched, int64_t offset) {
  pair_packet pair = {offset};
  unpack(fetched.student, pair.student);
  if (PLAIN) {
    unpack(fetched.teacher, pair.teacher);
  } else {
    load_reused(rows.teacher.logits, offset, pair.teacher);
    map_to_levels(rows.teacher.to_level, pair.teacher, pair.slopes);
    map_to_levels(rows.student.to_level, pair.student, pair.slopes);  // The student's slopes are the ones that stay.
  }
  return pair;
}

// Calls `work` on the levels of each of this thread's packets.
template <fo_dtype T, bool PLAIN, class Work>
DEVICE void walk_pairs(const fo_divergence_rows &rows, int64_t row, bool backwards, Work work) {
  int classes = (int)rows.student.logits.shape[1], packets = classes / PACKET, rest = classes % PACKET;
  int threads = blockDim.x, index = threadIdx.x, step = backwards ? -threads : threads;
  int64_t start = row * rows.student.logits.strides[0];  // The teacher's rows are as long.
  if (index < packets) {
    if (backwards) index += (packets - 1 - index) & -threads;
    fetched_pair<T> next = fetch_pair<T, PLAIN>(rows, start + index * PACKET);
#pragma unroll 1
    for (bool more = true; more; index += step) {
      pair_packet pair = levels_of<T, PLAIN>(rows, next, start + index * PACKET);
      more = index + step >= 0 && index + step < packets;
      if (more) next = fetch_pair<T, PLAIN>(rows, start + (index + step) * PACKET);  // on its way during the work
      work(pair);
    }
  }
  if (rest == 0 || threadIdx.x > 0) return;
  // The last classes make a whole packet with the row's padding, which is given no probability.
  int64_t offset = start + packets * PACKET;
  pair_packet pair = levels_of<T, PLAIN>(rows, fetch_pair<T, PLAIN>(rows, offset), offset);
#pragma unroll
  for (int i = 1; i < PACKET; i++) {
    if (i >= rest) pair.student[i] = pair.teacher[i] = -INFINITY;
  }
  work(pair);
}

// Online softmax: a thread's sums are relative to its own peaks, and are rescaled when those rise.
DEVICE void raise_peaks(const fo_divergence_rows &rows, fo_divergence kind, fo_pair higher, fo_pair *peaks,
                        fo_pair_sums *sums) {
  fo_pair drops = fo_depths(&rows, *peaks, higher), factors = {fo_power(drops.student), fo_power(drops.teacher)};
  fo_add_depths(kind, sums->shares, drops, sums);
  sums->weighted = fo_add_weighted(0.0f, factors.student, sums->weighted);
  sums->gaps = fo_add_weighted(0.0f, kind == FO_FORWARD_KL ? factors.teacher : factors.student, sums->gaps);
  sums->shares = {sums->shares.student * factors.student, sums->shares.teacher * factors.teacher};
  *peaks = higher;
}

template <fo_dtype T, bool PLAIN>
DEVICE fo_row_pair sum_softmaxes(const fo_divergence_rows &rows, fo_divergence kind, int64_t row, pair_buffers *buffers,
                                 int *turn) {
  fo_pair peaks = {FO_NO_PEAK, FO_NO_PEAK};
  fo_pair_sums sums = {};
  walk_pairs<T, PLAIN>(rows, row, false, [&](const pair_packet &pair) {
    fo_pair higher = peaks;  // fmaxf passes over NaN, which reaches the results through the shares.
#pragma unroll
    for (int i = 0; i < PACKET; i++) {
      higher = {fmaxf(higher.student, pair.student[i]), fmaxf(higher.teacher, pair.teacher[i])};
    }
    raise_peaks(rows, kind, higher, &peaks, &sums);
    fo_pair_sums own = {};  // apart, so that a long row's totals are rounded once a packet
#pragma unroll
    for (int i = 0; i < PACKET; i++)
      fo_add_class(kind, fo_depths(&rows, {pair.student[i], pair.teacher[i]}, peaks), &own);
    sums.shares.student += own.shares.student, sums.shares.teacher += own.shares.teacher;
    sums.weighted += own.weighted, sums.gaps += own.gaps;
  });
  auto larger = [](float a, float b) { return fmaxf(a, b); };
  float students_peak = choose_over_row(peaks.student, buffers->peaks[0], larger);
  float teachers_peak = choose_over_row(peaks.teacher, buffers->peaks[1], larger);
  raise_peaks(rows, kind, {students_peak, teachers_peak}, &peaks, &sums);
  float totals[] = {sums.shares.student, sums.shares.teacher, sums.weighted, sums.gaps};
  sum_over_row<4>(totals, &buffers->sums, turn);
  return fo_row_pair_of(kind, peaks, {{totals[0], totals[1]}, totals[2], totals[3]});
}

template <fo_dtype T, bool PLAIN>
DEVICE fo_pair sum_mixture(const fo_divergence_rows &rows, int64_t row, const fo_row_pair &known, pair_buffers *buffers,
                           int *turn) {
  float totals[2] = {};
  walk_pairs<T, PLAIN>(rows, row, true, [&](const pair_packet &pair) {
    fo_pair own = {};
#pragma unroll
    for (int i = 0; i < PACKET; i++) {
      fo_add_mixed(&rows, fo_log_probabilities(&rows, &known, {pair.student[i], pair.teacher[i]}), T != FO_F32, &own);
    }
    totals[0] += own.student, totals[1] += own.teacher;
  });
  sum_over_row<2>(totals, &buffers->sums, turn);
  return {totals[0], totals[1]};
}

template <fo_dtype T, bool PLAIN>
DEVICE void compare_row(const fo_divergence_rows &rows, fo_divergence kind, int64_t row, pair_buffers *buffers,
                        int *turn) {
  fo_row_pair known = sum_softmaxes<T, PLAIN>(rows, kind, row, buffers, turn);
  if (kind == FO_JENSEN_SHANNON) {
    fo_set_jensen_shannon(&rows, sum_mixture<T, PLAIN>(rows, row, known, buffers, turn), &known);
  }
  int64_t token = rows.order[row];
  fo_row_scaling scaling = fo_row_scaling_of(&rows, &known, token);
  if (threadIdx.x == 0) fo_store_divergence(&rows, &known, token), rows.row_scales[row] = scaling.row;
  if (!rows.wants_factors) return;
  walk_pairs<T, PLAIN>(rows, row, kind != FO_JENSEN_SHANNON, [&](const pair_packet &pair) {
    float factors[PACKET];
#pragma unroll
    for (int i = 0; i < PACKET; i++) {
      fo_pair levels = {pair.student[i], pair.teacher[i]};
      factors[i] = fo_unscaled_gradient(&rows, kind, &known, levels, T != FO_F32) * scaling.factors;
      if (!PLAIN) factors[i] *= pair.slopes[i];
    }
    store_packet(rows.student.logits.data, pair.offset, pack<T>(factors));
  });
}

// blockDim.x is a power of two, and at least a warp.
template <fo_dtype T, bool PLAIN>
static __global__ void __launch_bounds__(MOST_THREADS)
    divergence_rows(const __grid_constant__ fo_divergence_rows rows) {
  __shared__ pair_buffers buffers;
  await_previous_kernel();
  int turn = 0, count = *rows.count;
  for (int64_t row = blockIdx.x; row < count; row += gridDim.x) {
    // Each call has a constant kind, so that its loops hold no test of it.
    if (rows.kind == FO_FORWARD_KL) compare_row<T, PLAIN>(rows, FO_FORWARD_KL, row, &buffers, &turn);
    if (rows.kind == FO_REVERSE_KL) compare_row<T, PLAIN>(rows, FO_REVERSE_KL, row, &buffers, &turn);
    if (rows.kind == FO_JENSEN_SHANNON) compare_row<T, PLAIN>(rows, FO_JENSEN_SHANNON, row, &buffers, &turn);
  }
}

static bool is_plain(const fo_side &side, fo_dtype dtype) {
  return side.logits.dtype == dtype && side.to_level.cap == 0.0f && side.to_level.inner == 1.0f;
}

void compare_rows(const fo_divergence_rows &rows, const fo_gpu *gpu) {
  const fo_tensor &logits = rows.student.logits;
  unsigned threads = WARP;
  while (threads < MOST_THREADS && threads * LEAST_PACKETS_A_THREAD * PACKET < logits.shape[1]) threads *= 2;
  // One wave of blocks, which loop: the launch must be cheap when no row counts.
  unsigned blocks = (unsigned)fo_min(logits.shape[0], gpu->multiprocessors * (MOST_THREADS / threads));
  auto kernel = FOR_DTYPE(divergence_rows, logits.dtype, false);
  if (is_plain(rows.student, FO_BF16) && is_plain(rows.teacher, FO_BF16)) kernel = divergence_rows<FO_BF16, true>;
  if (is_plain(rows.student, FO_F16) && is_plain(rows.teacher, FO_F16)) kernel = divergence_rows<FO_F16, true>;
  launch_early(kernel, {blocks, threads}, gpu, rows);
}
