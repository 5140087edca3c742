// The gate of csrc/ops/grouped_gate.h on packets. Eight hidden values go with two packets of `pre`.
// The epilogue has too few warps to hide a branch's latency, so all branches are outside the loops over a packet.
// SWIGLU specialises for the usual gate, which has no limits to test.
#pragma once

#include "common/approximate.cuh"
#include "common/packet.cuh"
#include "ops/grouped_gate.h"
#include "sm90/warp.cuh"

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

DEVICE bool is_swiglu(const fo_gate &gate) {
  return gate.activation == FO_SILU && gate.layout == FO_HALVES && gate.limit == INFINITY && gate.up_offset == 0.0f;
}

// Good to a few ulps of fp32.
DEVICE float quick_sigmoid(float x) {
  float power = approximate_exp2(x * -1.44269504f), inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1.0f + power));
  return inverse;
}

typedef struct {
  float value[PACKET], slope[PACKET];
} activated_packet;

template <fo_activation ACTIVATION>
DEVICE void activate_exactly(const float *x, activated_packet *result) {
#pragma unroll
  for (int i = 0; i < PACKET; i++) {
    result->value[i] = activate(ACTIVATION, FO_F32, x[i], false);
    result->slope[i] = activation_gradient(ACTIVATION, x[i], 1.0f, false);
  }
}

// silu, quick_gelu and gelu_tanh are all x sigmoid(linear x + cubic x^3).
template <bool SWIGLU>
DEVICE activated_packet activate_packet(fo_activation activation, const float *x) {
  activated_packet result;
  if (!SWIGLU && activation == FO_GELU) {
    activate_exactly<FO_GELU>(x, &result);
  } else if (!SWIGLU && activation == FO_RELU) {
    activate_exactly<FO_RELU>(x, &result);
  } else if (!SWIGLU && activation == FO_RELU2) {
    activate_exactly<FO_RELU2>(x, &result);
  } else {
    float linear = activation == FO_SILU ? 1.0f : activation == FO_QUICK_GELU ? QUICK_GELU_SLOPE : 2.0f * GELU_SLOPE;
    float cubic = activation == FO_GELU_TANH ? linear * GELU_CUBIC : 0.0f;
#pragma unroll
    for (int i = 0; i < PACKET; i++) {
      float bend = cubic * x[i] * x[i], sigmoid = quick_sigmoid(SWIGLU ? x[i] : x[i] * (linear + bend));
      float value = x[i] * sigmoid, rest = SWIGLU ? 1.0f - sigmoid : (1.0f - sigmoid) * (linear + 3.0f * bend);
      result.value[i] = value, result.slope[i] = sigmoid + value * rest;
    }
  }
  return result;
}

// Gate and up after their limits, and where each was cut off.
typedef struct {
  float gate[PACKET], up[PACKET];
  bool gate_cut[PACKET], up_cut[PACKET];
} limited_packets;

template <fo_dtype T, bool SWIGLU>
DEVICE limited_packets limit_packets(const fo_gate &given, packet_pair<T> pre) {
  bool gated = given.layout != FO_UNGATED;
  fo_gate gate = {given.activation, FO_HALVES, gated ? given.limit : INFINITY, gated ? given.up_offset : 1.0f};
  if (!SWIGLU && given.layout == FO_INTERLEAVED) pre = separated(pre);
  if (!SWIGLU && !gated) pre.second = {};
  limited_packets kept;
#pragma unroll
  for (int i = 0; i < PACKET; i++) {
    float g = element(pre.first, i), u = element(pre.second, i);
    kept.gate[i] = SWIGLU ? g : limited_gate(gate, T, g), kept.up[i] = SWIGLU ? u : limited_up(gate, T, u);
    kept.gate_cut[i] = !SWIGLU && g > gate.limit, kept.up_cut[i] = !SWIGLU && fabsf(u) > gate.limit;
  }
  return kept;
}

template <fo_dtype T, bool SWIGLU>
DEVICE packet<T> hidden_of(const fo_gate &gate, const packet_pair<T> &pre) {
  limited_packets kept = limit_packets<T, SWIGLU>(gate, pre);
  activated_packet activated = activate_packet<SWIGLU>(gate.activation, kept.gate);
  float hidden[PACKET];
#pragma unroll
  for (int i = 0; i < PACKET; i++) hidden[i] = fo_round(T, activated.value[i]) * kept.up[i];
  return pack<T>(hidden);
}

template <fo_dtype T>
struct gate_gradient_packets {
  packet_pair<T> dpre;
  packet<T> scaled_hidden;
  float dscale;
};

template <fo_dtype T, bool SWIGLU>
DEVICE gate_gradient_packets<T> gradients_of(const fo_gate &gate, const packet_pair<T> &pre, const packet<T> &dh,
                                             float scale) {
  limited_packets kept = limit_packets<T, SWIGLU>(gate, pre);
  activated_packet activated = activate_packet<SWIGLU>(gate.activation, kept.gate);
  float scaled_hidden[PACKET], dgate[PACKET], dup[PACKET], dscale = 0.0f;
#pragma unroll
  for (int i = 0; i < PACKET; i++) {
    float scaled_up = scale * kept.up[i], by_value = element(dh, i) * activated.value[i];
    scaled_hidden[i] = activated.value[i] * scaled_up;
    dgate[i] = kept.gate_cut[i] ? 0.0f : element(dh, i) * scaled_up * activated.slope[i];
    dup[i] = kept.up_cut[i] ? 0.0f : by_value * scale;
    dscale += by_value * kept.up[i];
  }
  packet_pair<T> dpre = {pack<T>(dgate), pack<T>(dup)};
  return {!SWIGLU && gate.layout == FO_INTERLEAVED ? interleaved(dpre) : dpre, pack<T>(scaled_hidden), dscale};
}
