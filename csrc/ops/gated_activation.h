// y = act(gate) * up, or act(gate) where there is no up.
//
// In bf16 and fp16 every intermediate that eager PyTorch would store is rounded in registers, and silu keeps PyTorch's
// order of operations, so SwiGLU and its gradients have eager's bits on the GPU.
#pragma once

#include "kernel.h"

#define ACTIVATION_NAMES "silu gelu gelu_tanh quick_gelu relu relu2"
typedef enum { FO_SILU, FO_GELU, FO_GELU_TANH, FO_QUICK_GELU, FO_RELU, FO_RELU2 } fo_activation;
#define FOR_EACH_ACTIVATION(DO) DO(FO_SILU) DO(FO_GELU) DO(FO_GELU_TANH) DO(FO_QUICK_GELU) DO(FO_RELU) DO(FO_RELU2)

#define GATED_ACTIVATION_FORWARD(ARG)       \
  ARG(IN, gate, "T", "... columns?")        \
  ARG(OPTIONAL_IN, up, "T", "... columns?") \
  ARG(OUT, y, "T", "... columns?")          \
  ARG(CHOICE, activation, "", ACTIVATION_NAMES)
FO_DECLARE(gated_activation_forward, GATED_ACTIVATION_FORWARD)

#define GATED_ACTIVATION_BACKWARD(ARG)          \
  ARG(IN, gate, "T", "... columns?")            \
  ARG(OPTIONAL_IN, up, "T", "... columns?")     \
  ARG(IN, dy, "T", "... columns?")              \
  ARG(OPTIONAL_OUT, dgate, "T", "... columns?") \
  ARG(OPTIONAL_OUT, dup, "T", "... columns?")   \
  ARG(CHOICE, activation, "", ACTIVATION_NAMES)
FO_DECLARE(gated_activation_backward, GATED_ACTIVATION_BACKWARD)

// The same, with gate and up as the halves of one tensor.
#define PACKED_ACTIVATION_FORWARD(ARG)        \
  ARG(IN, gate_up, "T", "... packed_columns") \
  ARG(OUT, y, "T", "... columns")             \
  ARG(CHOICE, activation, "", ACTIVATION_NAMES)
FO_DECLARE(packed_activation_forward, PACKED_ACTIVATION_FORWARD)

#define PACKED_ACTIVATION_BACKWARD(ARG)         \
  ARG(IN, gate_up, "T", "... packed_columns")   \
  ARG(IN, dy, "T", "... columns")               \
  ARG(OUT, dgate_up, "T", "... packed_columns") \
  ARG(CHOICE, activation, "", ACTIVATION_NAMES)
FO_DECLARE(packed_activation_backward, PACKED_ACTIVATION_BACKWARD)

static inline gated_activation_forward_args split_forward(const packed_activation_forward_args *args) {
  int64_t half = args->y.shape[1];
  return (gated_activation_forward_args){
      .gate = fo_columns(&args->gate_up, 0, half),
      .up = fo_columns(&args->gate_up, half, half),
      .y = args->y,
      .activation = args->activation,
  };
}

static inline gated_activation_backward_args split_backward(const packed_activation_backward_args *args) {
  int64_t half = args->dy.shape[1];
  return (gated_activation_backward_args){
      .gate = fo_columns(&args->gate_up, 0, half),
      .up = fo_columns(&args->gate_up, half, half),
      .dy = args->dy,
      .dgate = fo_columns(&args->dgate_up, 0, half),
      .dup = fo_columns(&args->dgate_up, half, half),
      .activation = args->activation,
  };
}

// libm's expf is a call, which stops a loop from vectorising. This one gives 0 for any x below -86.
FO_INLINE float fo_exp(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  const float to_integer = 0x1.8p23f, ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
  float twice = x < -86.0f ? 0.0f : 2.0f;
  x = x < -86.0f ? -86.0f : x;
  x = x > 89.0f ? 89.0f : x;
  float shifted = x * 1.44269504f + to_integer;
  float power = shifted - to_integer;
  float r = x - power * ln2_high - power * ln2_low;
  float tail = 1 / 2.0f + r * (1 / 6.0f + r * (1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f + r * (1 / 5040.0f)))));
  float half_scale = fo_from_bits((fo_to_bits(shifted) + 126u) << 23);  // 2^(power - 1), as power may be 128
  return (1.0f + (r + r * r * tail)) * half_scale * twice;
#endif
}

// For an x within this of zero, nothing in a sigmoid overflows or becomes subnormal.
#define MODERATE_GATE 64.0f

// numerator / (1 + exp(-x)), correctly rounded. A `moderate` x needs none of the branches in the GPU's own division.
FO_INLINE float times_sigmoid(float numerator, float x, bool moderate) {
  float denominator = 1.0f + fo_exp(-x);
#ifdef __CUDA_ARCH__
  if (moderate) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(denominator));
    inverse = fmaf(inverse, fmaf(-denominator, inverse, 1.0f), inverse);
    float quotient = __fmul_rn(numerator, inverse);
    return fmaf(-inverse, fmaf(denominator, quotient, -numerator), quotient);
  }
#endif
  (void)moderate;
  return numerator / denominator;
}

FO_INLINE float fo_sigmoid(float x) {
  return times_sigmoid(1.0f, x, false);
}

#define GELU_SLOPE 0.79788456f  // sqrt(2 / pi)
#define GELU_CUBIC 0.044715f
#define QUICK_GELU_SLOPE 1.702f
#define SQRT_HALF 0.70710678f

FO_INLINE float gelu_tanh_term(float x) {
  return tanhf(GELU_SLOPE * (x + GELU_CUBIC * (x * x * x)));
}

FO_INLINE float quick_gelu_gate(fo_dtype dtype, float x) {
  return fo_round(dtype, fo_sigmoid(fo_round(dtype, QUICK_GELU_SLOPE * x)));
}

// act(x), before it is rounded to `dtype`. The comparisons let NaN through.
FO_INLINE float activate(fo_activation activation, fo_dtype dtype, float x, bool moderate) {
  switch (activation) {
    case FO_SILU: return times_sigmoid(x, x, moderate);
    case FO_GELU: return x * 0.5f * (1.0f + erff(x * SQRT_HALF));
    case FO_GELU_TANH: return 0.5f * x * (1.0f + gelu_tanh_term(x));
    case FO_QUICK_GELU: return x * quick_gelu_gate(dtype, x);
    case FO_RELU: return x < 0.0f ? 0.0f : x;
    default: return x < 0.0f ? 0.0f : x * x;
  }
}

// dy * act'(x).
FO_INLINE float activation_gradient(fo_activation activation, float x, float dy, bool moderate) {
  switch (activation) {
    case FO_SILU: {
      float s = times_sigmoid(1.0f, x, moderate);
      return dy * s * (1.0f + x * (1.0f - s));
    }
    case FO_GELU: return dy * (0.5f * (1.0f + erff(x * SQRT_HALF)) + x * (fo_exp(-0.5f * x * x) * (0.5f * GELU_SLOPE)));
    case FO_GELU_TANH: {
      float t = gelu_tanh_term(x);
      return dy * (0.5f * (1.0f + t) + 0.5f * x * (1.0f - t * t) * (GELU_SLOPE * (1.0f + 3.0f * GELU_CUBIC * (x * x))));
    }
    case FO_QUICK_GELU: {
      float s = fo_sigmoid(QUICK_GELU_SLOPE * x);
      return dy * (s + x * (s * (1.0f - s)) * QUICK_GELU_SLOPE);
    }
    case FO_RELU: return x <= 0.0f ? 0.0f : dy;
    default: return x <= 0.0f ? 0.0f : dy * (2.0f * x);
  }
}

// Where there is no up, these two take 1 for it.
FO_INLINE float gated_value(fo_activation activation, fo_dtype dtype, float gate, float up, bool moderate) {
  return fo_round(dtype, activate(activation, dtype, gate, moderate)) * up;
}

FO_INLINE float gate_gradient(fo_activation activation, fo_dtype dtype, float gate, float up, float dy, bool moderate) {
  return activation_gradient(activation, gate, fo_round(dtype, dy * up), moderate);
}

FO_INLINE float up_gradient(fo_activation activation, fo_dtype dtype, float gate, float dy, bool moderate) {
  return gated_value(activation, dtype, gate, dy, moderate);
}
