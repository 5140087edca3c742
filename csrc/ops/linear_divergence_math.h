// linear_divergence.h's math for one row of both sides' logits, shared by both back ends.
//
// A first pass sums each side's softmax, which is enough for a KL. Jensen-Shannon needs a second, over the mixture.
// The last pass turns the student's logits into their gradient. As in cross_entropy_math.h, a class's `depth` is
// z - max(z), and its `share` is the exponential of that.
#pragma once

#include "ops/cross_entropy_math.h"
#include "ops/linear_divergence.h"

// Depths and logarithms are in the unit that the back end's exponential takes: bits on a GPU, and nats on the CPU.
#ifdef __CUDACC__
#define FO_UNITS_A_NAT 1.44269504f
#else
#define FO_UNITS_A_NAT 1.0f
#endif

FO_INLINE float fo_power(float exponent) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
#else
  return fo_exp(exponent);
#endif
}

// A `quick` one is a single instruction. Near 1 it errs by up to 2^-22, far less than rounding logits to 16 bits does.
FO_INLINE float fo_logarithm(float x, bool quick) {
#ifdef __CUDA_ARCH__
  if (!quick) return log2f(x);
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  (void)quick;
  return logf(x);
#endif
}

// A class with no probability adds nothing, though its value may be infinite or NaN.
FO_INLINE float fo_add_weighted(float sum, float share, float value) {
  return share > 0.0f ? sum + share * value : sum;
}

// z = gain * level, with a positive gain. A `level` is the logit itself where there is no cap and the scale is
// positive. The gain comes after the subtraction of the peak, which is then exact for the classes that matter.
typedef struct {
  fo_tensor logits;
  fo_logit_map to_level;
  float gain;
} fo_side;

static inline fo_side fo_side_of(const head_loss_args *head, const fo_head_chunk *chunk) {
  float cap = head->softcap, scale = head->logit_scale, size = scale == 0.0f ? 1.0f : fabsf(scale);
  if (cap > 0.0f) return (fo_side){chunk->factors, {scale / cap, 1.0f, scale}, cap * FO_UNITS_A_NAT};
  return (fo_side){chunk->factors, {scale / size, 0.0f, scale}, size * FO_UNITS_A_NAT};
}

typedef enum { FO_FORWARD_KL, FO_REVERSE_KL, FO_JENSEN_SHANNON } fo_divergence;

typedef struct {
  float student, teacher;
} fo_pair;

typedef struct {
  fo_side student, teacher;
  fo_divergence kind;
  fo_pair parts;  // of the mixture
  const int32_t *order, *count;
  fo_token_results results;
  fo_incoming incoming;
  bool wants_factors;
  float *row_scales;
} fo_divergence_rows;

static inline fo_divergence_rows fo_divergence_rows_of(const head_divergence_args *args, const fo_head_chunk *chunk,
                                                       const fo_head_chunk *teacher_chunk) {
  head_loss_args student = fo_student_head(args), teacher = fo_teacher_head(args);
  float beta = args->beta, complement = args->complement;
  return (fo_divergence_rows){
      .student = fo_side_of(&student, chunk),
      .teacher = fo_side_of(&teacher, teacher_chunk),
      .kind = beta == 0.0f         ? FO_FORWARD_KL
              : complement == 0.0f ? FO_REVERSE_KL
                                   : FO_JENSEN_SHANNON,
      // The larger comes from the smaller, so that they add up to exactly 1, and equal sides give exactly 0.
      .parts = beta < complement ? (fo_pair){1.0f - beta, beta} : (fo_pair){complement, 1.0f - complement},
      .order = chunk->order,
      .count = chunk->count,
      .results = {student.losses, student.entropy, student.predicted},
      .incoming = {student.dlosses, student.divisor, student.gain},
      .wants_factors = fo_wants_factors(&student),
      .row_scales = chunk->row_scales,
  };
}

FO_INLINE fo_pair fo_depths(const fo_divergence_rows *rows, fo_pair levels, fo_pair peaks) {
  return (fo_pair){fo_rounded_product(levels.student - peaks.student, rows->student.gain),
                   fo_rounded_product(levels.teacher - peaks.teacher, rows->teacher.gain)};
}

typedef struct {
  fo_pair shares;
  float weighted;  // the student's sum of share * depth, for the entropy
  float gaps;      // for KL(a, b), the sum of a's share * (a's depth - b's depth)
} fo_pair_sums;

// Adds `shares` at these depths. They are one class's, or those of many classes that have just sunk by so much.
FO_INLINE void fo_add_depths(fo_divergence kind, fo_pair shares, fo_pair depths, fo_pair_sums *sums) {
  sums->weighted = fo_add_weighted(sums->weighted, shares.student, depths.student);
  if (kind == FO_FORWARD_KL) sums->gaps = fo_add_weighted(sums->gaps, shares.teacher, depths.teacher - depths.student);
  if (kind == FO_REVERSE_KL) sums->gaps = fo_add_weighted(sums->gaps, shares.student, depths.student - depths.teacher);
}

FO_INLINE void fo_add_class(fo_divergence kind, fo_pair depths, fo_pair_sums *sums) {
  fo_pair shares = {fo_power(depths.student), fo_power(depths.teacher)};
  sums->shares.student += shares.student, sums->shares.teacher += shares.teacher;
  fo_add_depths(kind, shares, depths, sums);
}

// What the later passes know of their row.
typedef struct {
  fo_pair peaks, inverse_sums, log_sums;
  float loss, entropy;  // in nats
  float centre;         // the student's mean of what its probability multiplies in the gradient
  float fault;          // 0, or NaN if either side has no softmax: the guards against infinities would hide that
} fo_row_pair;

FO_INLINE fo_row_pair fo_row_pair_of(fo_divergence kind, fo_pair peaks, fo_pair_sums sums) {
  fo_pair shares = sums.shares, logs = {fo_logarithm(shares.student, false), fo_logarithm(shares.teacher, false)};
  float own = kind == FO_FORWARD_KL ? shares.teacher : shares.student;
  float other = kind == FO_FORWARD_KL ? shares.student : shares.teacher;
  return (fo_row_pair){
      .peaks = peaks,
      .inverse_sums = {1.0f / shares.student, 1.0f / shares.teacher},
      .log_sums = logs,
      .loss = (sums.gaps / own + fo_logarithm(other / own, false)) / FO_UNITS_A_NAT,
      .entropy = (logs.student - sums.weighted / shares.student) / FO_UNITS_A_NAT,
      .centre = sums.gaps / own,
      .fault = 0.0f * (logs.student + logs.teacher),
  };
}

FO_INLINE fo_pair fo_log_probabilities(const fo_divergence_rows *rows, const fo_row_pair *row, fo_pair levels) {
  return (fo_pair){(levels.student - row->peaks.student) * rows->student.gain - row->log_sums.student,
                   (levels.teacher - row->peaks.teacher) * rows->teacher.gain - row->log_sums.teacher};
}

// A difference of logarithms at which the lesser probability is nothing, and whose power is still finite. It also
// stands for the NaN of a class that both sides mask with -inf.
#define FO_FAR_APART 80.0f

// Adds a class to each side's KL from the mixture. That is taken relative to the larger probability, so its logarithm
// is finite even where both underflow.
FO_INLINE void fo_add_mixed(const fo_divergence_rows *rows, fo_pair logs, bool quick, fo_pair *divergences) {
  bool leads = logs.student > logs.teacher;
  float distance = fminf(fabsf(logs.student - logs.teacher), FO_FAR_APART), ratio = fo_power(-distance);
  float larger = fo_power(fmaxf(logs.student, logs.teacher)), smaller = larger * ratio;
  fo_pair parts = rows->parts;
  float mixture = leads ? parts.student + parts.teacher * ratio : parts.teacher + parts.student * ratio, above;
  if (!quick && distance < 0.5f) {  // Rounding a mixture so near 1 would swamp the loss of sides that nearly agree.
    above = -log1pf((leads ? parts.teacher : parts.student) * expm1f(-distance / FO_UNITS_A_NAT)) * FO_UNITS_A_NAT;
  } else {
    above = -fo_logarithm(mixture, quick);
  }
  float of_larger = larger * above, of_smaller = smaller * (above - distance);
  divergences->student += leads ? of_larger : of_smaller;
  divergences->teacher += leads ? of_smaller : of_larger;
}

FO_INLINE void fo_set_jensen_shannon(const fo_divergence_rows *rows, fo_pair divergences, fo_row_pair *row) {
  row->loss = (rows->parts.student * divergences.student + rows->parts.teacher * divergences.teacher) / FO_UNITS_A_NAT;
  row->centre = divergences.student;
}

typedef struct {
  float factors, row;  // what `fo_unscaled_gradient` is multiplied by, and the row's entry in `row_scales`
} fo_row_scaling;

// Unscaled, a logit's gradient is at most 1, or 1 + loss for the reverse KL. Where that could overflow fp16, a power of
// two moves to the row's scale.
FO_INLINE fo_row_scaling fo_row_scaling_of(const fo_divergence_rows *rows, const fo_row_pair *row, int64_t token) {
  float scale = rows->student.to_level.scale * fo_incoming_at(&rows->incoming, token) + row->fault, moved = 1.0f;
  float largest = fabsf(scale) * (rows->kind == FO_REVERSE_KL ? 1.0f + row->loss : 1.0f);
  while (rows->student.logits.dtype == FO_F16 && largest > 0x1p15f * moved && moved < 0x1p15f) moved *= 2.0f;
  if (rows->kind == FO_REVERSE_KL) scale *= row->inverse_sums.student / FO_UNITS_A_NAT;
  if (rows->kind == FO_JENSEN_SHANNON) scale *= rows->parts.student / FO_UNITS_A_NAT;
  return (fo_row_scaling){scale / moved, moved};
}

FO_INLINE void fo_store_divergence(const fo_divergence_rows *rows, const fo_row_pair *row, int64_t token) {
  fo_store_token(&rows->results, token, row->loss + row->fault, row->entropy, 0);
}

// dloss/dz is p - q for the forward KL, p (log(p / q) - loss) for the reverse, and otherwise
// (1 - beta) p (log(p / m) - KL(p, m)). What is the same for the whole row is left to `fo_row_scaling_of`.
FO_INLINE float fo_unscaled_gradient(const fo_divergence_rows *rows, fo_divergence kind, const fo_row_pair *row,
                                     fo_pair levels, bool quick) {
  if (kind == FO_JENSEN_SHANNON) {
    fo_pair logs = fo_log_probabilities(rows, row, levels);
    float ratio = fo_power(fminf(logs.teacher - logs.student, FO_FAR_APART));
    return fo_power(logs.student) *
           (-fo_logarithm(rows->parts.student + rows->parts.teacher * ratio, quick) - row->centre);
  }
  fo_pair depths = fo_depths(rows, levels, row->peaks);
  float share = fo_power(depths.student);
  if (kind == FO_REVERSE_KL) return fo_add_weighted(0.0f, share, depths.student - depths.teacher - row->centre);
  return fo_rounded_product(share, row->inverse_sums.student) -
         fo_rounded_product(fo_power(depths.teacher), row->inverse_sums.teacher);
}
