// AdamW's arithmetic and the formats of its state, for both back ends. Checkpoints hold these formats, so a change
// needs a new version in fusedops/optim/state.py.
#pragma once

#include "tensor.h"

// Every rounding is spelt out, or the compiler could contract the kernels for fp32 and for bf16 differently.
#ifdef __CUDA_ARCH__
#define FO_PRODUCT(a, b) __fmul_rn(a, b)
#define FO_PRODUCT_PLUS(a, b, c) __fmaf_rn(a, b, c)
#else
#define FO_PRODUCT(a, b) ((a) * (b))
#define FO_PRODUCT_PLUS(a, b, c) ((a) * (b) + (c))
#endif

// Unlike fmaxf and fminf, these vectorise on the host. Both give the bound in place of a NaN.
FO_INLINE float fo_at_least(float value, float bound) {
#ifdef __CUDA_ARCH__
  return fmaxf(value, bound);
#else
  return value > bound ? value : bound;
#endif
}

FO_INLINE float fo_at_most(float value, float bound) {
#ifdef __CUDA_ARCH__
  return fminf(value, bound);
#else
  return value < bound ? value : bound;
#endif
}

typedef struct {
  float lr, first_rate, second_rate, eps, weight_decay;
} fo_adamw_settings;

// What one step of one parameter multiplies by.
typedef struct {
  float factor, first_rate, second_rate, beta2, root_correction, eps, step_size, kept;
  uint32_t step;
} fo_adamw_terms;

FO_INLINE bool fo_skips_step(const float *factor) {
  return factor && isnan(*factor);
}

// 1 - beta^step, by squaring.
FO_INLINE double fo_bias_of(float rate, uint32_t step) {
  double power = 1.0, base = 1.0 - rate;
  for (; step > 0; step /= 2) {
    if (step % 2) power *= base;
    base *= base;
  }
  return 1.0 - power;
}

FO_INLINE fo_adamw_terms fo_adamw_terms_of(fo_adamw_settings settings, float steps_taken, const float *factor) {
  uint32_t step = (uint32_t)fo_at_most(fo_at_least(steps_taken, 0.0f), 0x1p31f) + 1;
  double first_bias = fo_bias_of(settings.first_rate, step), second_bias = fo_bias_of(settings.second_rate, step);
  fo_adamw_terms terms;
  terms.factor = factor ? *factor : 1.0f;
  terms.first_rate = settings.first_rate, terms.second_rate = settings.second_rate;
  terms.beta2 = 1.0f - settings.second_rate, terms.eps = settings.eps;
  terms.root_correction = (float)(1.0 / sqrt(second_bias));
  terms.step_size = (float)(settings.lr / first_bias);
  terms.kept = (float)(1.0 - (double)settings.lr * settings.weight_decay);
  terms.step = step;
  return terms;
}

// With codes a GPU has few instructions to spare, and an error of two units in the last place is far below theirs.
FO_INLINE float fo_adamw_root(float value, bool coarse) {
#ifdef __CUDA_ARCH__
  if (coarse) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
  }
#endif
  (void)coarse;
  return sqrtf(value);
}

FO_INLINE float fo_adamw_inverse(float value, bool coarse) {
#ifdef __CUDA_ARCH__
  if (coarse) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
  }
#endif
  (void)coarse;
  return 1.0f / value;
}

// Updates a weight and its moments. Returns the root of the second.
FO_INLINE float fo_adamw_update(const fo_adamw_terms *terms, float gradient, bool coarse, float *weight, float *first,
                                float *second) {
  gradient = FO_PRODUCT(gradient, terms->factor);
  *first = FO_PRODUCT_PLUS(terms->first_rate, gradient, FO_PRODUCT_PLUS(-terms->first_rate, *first, *first));
  *second = FO_PRODUCT_PLUS(FO_PRODUCT(terms->second_rate, gradient), gradient, FO_PRODUCT(terms->beta2, *second));
  float root = fo_adamw_root(*second, coarse);
  float inverse = fo_adamw_inverse(FO_PRODUCT_PLUS(root, terms->root_correction, terms->eps), coarse);
  *weight = FO_PRODUCT_PLUS(-terms->step_size, FO_PRODUCT(*first, inverse), FO_PRODUCT(*weight, terms->kept));
  return root;
}

// The remainder. A bf16 parameter is its fp32 master rounded to nearest, with ties away from zero, and the remainder
// is the master's low 16 bits. Read as signed, they are what to add to the parameter's bits. So the remainder is
// within half a bf16 step of any value that the parameter is given from outside.
FO_INLINE float fo_join_master(uint16_t parameter, uint16_t remainder) {
  uint32_t bits = (uint32_t)parameter << 16;
  float master = fo_from_bits(bits + (uint32_t)(int16_t)remainder);
  return isnan(master) ? fo_from_bits(bits) : master;  // An old remainder can run below zero or past infinity.
}

FO_INLINE void fo_split_master(float master, uint16_t *parameter, uint16_t *remainder) {
  uint32_t bits = isnan(master) ? 0x7fc00000u : fo_to_bits(master);  // Rounding could carry a NaN into a zero.
  *parameter = (uint16_t)((bits + 0x8000u) >> 16), *remainder = (uint16_t)bits;
}

// Compressed moments. A value has two bytes: the first moment's code under its sign, then the code of the second's
// root. Each block of values has a scale for either, which gives its largest magnitude the top code.
//
// A code is the leading bits of the float 2 + magnitude / scale, which is below 512: three of exponent, and four or
// five of fraction. So steps are 2 to 6% of the value, and level off at 2^-12 or 2^-13 of the largest.
//
// Rounding is stochastic, since a moment may move by far less than a step at a time and would otherwise stick. The
// draws depend only on the value's index and the step, so replicas agree and a resumed run repeats.
enum { FO_ADAMW_BLOCK = 32, FO_DITHER_RUN = 8 };
enum { FO_FIRST_SHIFT = 19, FO_FIRST_TOP = 127, FO_ROOT_SHIFT = 18, FO_ROOT_TOP = 255, FO_BITS_OF_TWO = 0x40000000 };

typedef struct {
  float first, root;
} fo_moment_scales;

FO_INLINE float fo_level(uint32_t code, int shift) {
  return fo_from_bits(FO_BITS_OF_TWO | code << shift);
}

// From a block's largest magnitudes. The floor keeps their inverses finite.
FO_INLINE fo_moment_scales fo_scales_for(float first, float root) {
  fo_moment_scales scales = {fo_at_least(first, 1e-30f) * (1.0f / (fo_level(FO_FIRST_TOP, FO_FIRST_SHIFT) - 2.0f)),
                             fo_at_least(root, 1e-30f) * (1.0f / (fo_level(FO_ROOT_TOP, FO_ROOT_SHIFT) - 2.0f))};
  return scales;
}

FO_INLINE fo_moment_scales fo_inverse_scales(fo_moment_scales scales) {
  fo_moment_scales inverses = {fo_adamw_inverse(scales.first, true), fo_adamw_inverse(scales.root, true)};
  return inverses;
}

// The generator for the run of values from `start` on.
FO_INLINE uint32_t fo_dither_seed(int64_t start, uint32_t step) {
  uint32_t state = (uint32_t)((uint64_t)start / FO_DITHER_RUN);
  for (int round = 0; round < 3; round++) {
    state = (state + step * 0x85ebca6bu) * 0x9e3779b1u;
    state ^= state >> 15;
  }
  return state;
}

FO_INLINE uint32_t fo_round_to_code(float level, int shift, uint32_t top, uint32_t *dither) {
  *dither = *dither * 1664525u + 1013904223u;
  return (fo_to_bits(level) + (*dither >> (32 - shift))) >> shift & top;
}

FO_INLINE uint16_t fo_encode_moments(float first, float root, fo_moment_scales inverses, uint32_t *dither) {
  float first_level = FO_PRODUCT_PLUS(fabsf(first), inverses.first, 2.0f);
  first_level = fo_at_most(first_level, fo_level(FO_FIRST_TOP, FO_FIRST_SHIFT));
  // A root of zero under a first moment that was rounded up would make a step of any size.
  float root_level = fo_at_least(FO_PRODUCT_PLUS(root, inverses.root, 2.0f), fo_level(1, FO_ROOT_SHIFT));
  root_level = fo_at_most(root_level, fo_level(FO_ROOT_TOP, FO_ROOT_SHIFT));
  uint32_t low =
      fo_round_to_code(first_level, FO_FIRST_SHIFT, FO_FIRST_TOP, dither) | (fo_to_bits(first) >> 24 & 0x80u);
  return (uint16_t)(low | fo_round_to_code(root_level, FO_ROOT_SHIFT, FO_ROOT_TOP, dither) << 8);
}

FO_INLINE void fo_decode_moments(uint32_t codes, fo_moment_scales scales, float *first, float *second) {
  float magnitude = FO_PRODUCT_PLUS(fo_level(codes & 0x7fu, FO_FIRST_SHIFT), scales.first, -2.0f * scales.first);
  float root = FO_PRODUCT_PLUS(fo_level(codes >> 8, FO_ROOT_SHIFT), scales.root, -2.0f * scales.root);
  *first = fo_from_bits(fo_to_bits(magnitude) | (codes & 0x80u) << 24);
  *second = FO_PRODUCT(root, root);
}

// One thread's way through a block. `codes` and `scales` are the whole parameter's.
FO_INLINE void fo_encode_block(const float *firsts, const float *roots, int count, int64_t block, uint32_t step,
                               uint16_t *codes, float *scales) {
  float most_first = 0.0f, most_root = 0.0f;
  for (int i = 0; i < count; i++) {
    most_first = fo_at_least(fabsf(firsts[i]), most_first), most_root = fo_at_least(roots[i], most_root);
  }
  fo_moment_scales own = fo_scales_for(most_first, most_root), inverses = fo_inverse_scales(own);
  scales[2 * block] = own.first, scales[2 * block + 1] = own.root;
  int64_t start = block * FO_ADAMW_BLOCK;
  uint32_t dither = 0;
  for (int i = 0; i < count; i++) {
    if (i % FO_DITHER_RUN == 0) dither = fo_dither_seed(start + i, step);
    codes[start + i] = fo_encode_moments(firsts[i], roots[i], inverses, &dither);
  }
}

FO_INLINE void fo_decode_block(const uint16_t *codes, const float *scales, int64_t block, int count, float *firsts,
                               float *seconds) {
  fo_moment_scales own = {scales[2 * block], scales[2 * block + 1]};
  for (int i = 0; i < count; i++) fo_decode_moments(codes[block * FO_ADAMW_BLOCK + i], own, firsts + i, seconds + i);
}
