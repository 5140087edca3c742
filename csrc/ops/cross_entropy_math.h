// cross_entropy.h's math for one row, shared by both back ends. The `peak` is max(z), a class's `depth` is z - max(z),
// and its `share` is exp(depth), the unnormalised probability.
#pragma once

#include <float.h>

#include "ops/cross_entropy.h"
#include "ops/gated_activation.h"

// For the checks of every kernel that takes LOSS_SETTINGS or `dlosses`.
FO_EXTERN bool fo_check_loss_settings(const fo_loss_settings *settings, fo_error *error);
FO_EXTERN bool fo_check_dlosses(const fo_tensor *dlosses, int64_t tokens, fo_error *error);
FO_EXTERN bool fo_check_labels(const fo_tensor *labels, int64_t classes, int64_t ignore_index, fo_error *error);

static inline fo_logit_rows fo_forward_logit_rows(const cross_entropy_forward_args *args) {
  return (fo_logit_rows){
      .logits = args->logits,
      .labels = args->labels,
      .settings = LOSS_SETTINGS_OF(args),
      .normalisers = args->normalisers,
      .results = {args->losses, args->entropy, args->predicted},
  };
}

static inline fo_logit_rows fo_backward_logit_rows(const cross_entropy_backward_args *args) {
  return (fo_logit_rows){
      .logits = args->logits,
      .labels = args->labels,
      .settings = LOSS_SETTINGS_OF(args),
      .normalised = true,
      .normalisers = args->normalisers,
      .incoming = {args->dlosses, args->divisor, 1.0f},
      .dlogits = args->dlogits,
  };
}

// libm's tanhf is a call, which stops a loop from vectorising. This is Lambert's fraction for tanh(x / 8), whose angle
// is then doubled three times.
FO_INLINE float fo_tanh(float x) {
#ifdef __CUDA_ARCH__
  return tanhf(x);
#else
  x = x < -10.0f ? -10.0f : x;
  x = x > 10.0f ? 10.0f : x;
  double h = x / 8.0, square = h * h;
  double above = h * (135135 + square * (17325 + square * (378 + square)));
  double below = 135135 + square * (62370 + square * (3150 + square * 28));
  for (int i = 0; i < 3; i++) {
    double doubled = 2 * above * below;
    below = above * above + below * below;
    above = doubled;
  }
  return (float)(above / below);
#endif
}

// Never fused into the subtraction of the peak, which would leave the peak's own depth other than 0.
FO_INLINE float fo_rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// z = cap tanh(inner logit), or inner logit where there is no cap.
typedef struct {
  float inner, cap, scale;
} fo_logit_map;

FO_INLINE fo_logit_map fo_logit_map_of(const fo_loss_settings *settings) {
  float cap = settings->softcap, scale = settings->logit_scale;
  return (fo_logit_map){cap > 0.0f ? scale / cap : scale, cap, scale};
}

typedef struct {
  float z, slope;  // dz/dlogit = scale * slope
} fo_mapped_logit;

FO_INLINE fo_mapped_logit fo_map_logit(fo_logit_map map, bool capped, float logit) {
  float inner = fo_rounded_product(logit, map.inner);
  if (!capped) return (fo_mapped_logit){inner, 1.0f};
  float t = fo_tanh(inner);
  return (fo_mapped_logit){fo_rounded_product(map.cap, t), (1.0f - t) * (1.0f + t)};
}

// The initial maximum. With -inf, a masked class would have a depth of -inf - -inf, which is NaN.
#define FO_NO_PEAK (-FLT_MAX)

// On the GPU, scaling the depth costs one rounding of it, as the subtraction that made it did.
FO_INLINE float fo_share(float depth) {
#ifdef __CUDA_ARCH__
  float share;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(share) : "f"(depth * 1.44269504f));
  return share;
#else
  return fo_exp(depth);
#endif
}

// For products with a share, which is 0 long before this: a masked class must give 0, not NaN.
FO_INLINE float fo_finite_depth(float depth) {
  return depth > -128.0f ? depth : -128.0f;
}

typedef struct {
  int64_t token;
  int64_t label;  // -1 where it is ignored or no class
  bool ignored;
} fo_row_label;

FO_INLINE fo_row_label fo_label_of_row(const fo_logit_rows *rows, int64_t row) {
  int64_t token = rows->order ? rows->order[row] : row, label = fo_load_index(&rows->labels, token);
  bool ignored = label == rows->settings.ignore_index;
  return (fo_row_label){token, ignored || label < 0 || label >= rows->logits.shape[1] ? -1 : label, ignored};
}

FO_INLINE int64_t fo_counted_rows(const fo_logit_rows *rows) {
  return rows->count ? fo_min(*rows->count, rows->logits.shape[0]) : rows->logits.shape[0];
}

// The label's share is kept out of the sums: for a confident token it is 1, and would round the others away.
typedef struct {
  float peak, label_z;
  float shares;    // the sum of share, without the label's
  float weighted;  // the sum of share * depth, without the label's; for the entropy and its gradient
  float depths;    // the sum of depth; for label smoothing
} fo_row_sums;

typedef struct {
  float peak, log_sum;
  float excess;      // the sum of shares, less the peak's 1; both the sum and its log come from it accurately
  float mean_depth;  // weighted by p, so that entropy = log_sum - mean_depth
} fo_softmax;

FO_INLINE fo_softmax fo_softmax_of(fo_row_sums sums, fo_row_label label) {
  float depth = label.label < 0 ? -INFINITY : sums.label_z - sums.peak;
  float share = fo_share(depth), sum = sums.shares + share;
  float excess = depth == 0.0f ? sums.shares : sum - 1.0f;
  return (fo_softmax){sums.peak, log1pf(excess), excess, (sums.weighted + share * fo_finite_depth(depth)) / sum};
}

FO_INLINE float fo_row_loss(const fo_logit_rows *rows, fo_row_sums sums, fo_softmax softmax) {
  float smoothing = rows->settings.label_smoothing, z_loss = rows->settings.z_loss;
  float loss = softmax.log_sum + (1.0f - smoothing) * (sums.peak - sums.label_z), lse = sums.peak + softmax.log_sum;
  if (smoothing > 0.0f) loss -= smoothing * (sums.depths / (float)rows->logits.shape[1]);
  return z_loss > 0.0f ? loss + z_loss * lse * lse : loss;
}

FO_INLINE float *fo_normaliser(const fo_logit_rows *rows, int64_t token, int which) {
  return (float *)rows->normalisers.data + token * rows->normalisers.strides[0] + which * rows->normalisers.strides[1];
}

FO_INLINE fo_softmax fo_load_softmax(const fo_logit_rows *rows, int64_t token) {
  float excess = *fo_normaliser(rows, token, 1);
  return (fo_softmax){*fo_normaliser(rows, token, 0), log1pf(excess), excess, 0.0f};
}

FO_INLINE void fo_store_row_results(const fo_logit_rows *rows, fo_row_label label, fo_row_sums sums, fo_softmax softmax,
                                    int64_t predicted) {
  if (label.ignored) {
    fo_store_token(&rows->results, label.token, 0.0f, 0.0f, -1);
  } else {
    float loss = fo_row_loss(rows, sums, softmax);
    fo_store_token(&rows->results, label.token, loss, softmax.log_sum - softmax.mean_depth, predicted);
  }
  if (!fo_given(&rows->normalisers)) return;
  *fo_normaliser(rows, label.token, 0) = label.ignored ? 0.0f : softmax.peak;
  *fo_normaliser(rows, label.token, 1) = label.ignored ? 0.0f : softmax.excess;
}

// dlogit = slope * (share * (per_share + per_depth * depth) - uniform), less slope * on_label at the label.
typedef struct {
  float peak, log_sum;
  float on_label;   // what label smoothing leaves of dloss; times the map's scale, as are the rest
  float per_share;  // everything that is proportional to p
  float extra;      // the part of `per_share` that is not `on_label`'s
  float per_depth;  // from the entropy
  float uniform;    // from label smoothing, for every class
} fo_row_gradient;

FO_INLINE fo_row_gradient fo_row_gradient_of(const fo_logit_rows *rows, fo_row_label label, fo_softmax softmax) {
  const fo_loss_settings *settings = &rows->settings;
  float dloss = settings->logit_scale * fo_incoming_at(&rows->incoming, label.token);
  float inverse_sum = 1.0f / (1.0f + softmax.excess), extra = 0.0f, per_depth = 0.0f;
  if (settings->z_loss > 0.0f) extra = dloss * (2.0f * settings->z_loss * (softmax.peak + softmax.log_sum));
  if (fo_given(&rows->dentropy)) {
    // log(p) + entropy = depth - mean_depth
    float dentropy = settings->logit_scale * fo_token_value(&rows->dentropy, label.token);
    extra += dentropy * softmax.mean_depth;
    per_depth = -dentropy * inverse_sum;
  }
  float smoothed = dloss * settings->label_smoothing;
  return (fo_row_gradient){
      .peak = softmax.peak,
      .log_sum = softmax.log_sum,
      .on_label = dloss * (1.0f - settings->label_smoothing),
      .per_share = (dloss + extra) * inverse_sum,
      .extra = (smoothed + extra) * inverse_sum,
      .per_depth = per_depth,
      .uniform = smoothed / (float)rows->logits.shape[1],
  };
}

// For any class but the label. A `plain` row has no label smoothing and no gradient of its entropy.
FO_INLINE float fo_class_gradient(const fo_row_gradient *row, bool plain, fo_mapped_logit logit) {
  float depth = logit.z - row->peak, share = fo_share(depth);
  if (plain) return logit.slope * (share * row->per_share);
  return logit.slope * (share * (row->per_share + row->per_depth * fo_finite_depth(depth)) - row->uniform);
}

// p - 1 comes from log(p), since p itself may have rounded to 1.
FO_INLINE float fo_label_gradient(const fo_row_gradient *row, fo_mapped_logit logit) {
  float depth = logit.z - row->peak;
  float rest = fo_share(depth) * (row->extra + row->per_depth * fo_finite_depth(depth)) - row->uniform;
  return logit.slope * (row->on_label * expm1f(depth - row->log_sum) + rest);
}

// The end of `reduce_losses`. With no token counted, the mean is 0 / 0.
FO_INLINE void fo_store_reduced(const reduce_losses_args *args, double sum, int64_t counted) {
  bool mean = fo_given(&args->divisor);
  *(float *)args->total.data = (float)(mean ? sum / (double)counted : sum);
  if (mean) *(float *)args->divisor.data = (float)fo_max(counted, 1);
}
