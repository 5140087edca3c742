// Each epilogue's own parameters. A kernel is compiled for one of these types, and takes it after its `gemm_problem`.
#pragma once

#include "gemm/hopper/problem.cuh"
#include "loss/exponentials.cuh"
#include "ops/grouped_gate.h"

typedef enum {
  STORE_ROWS,
  STORE_WEIGHT_GRADIENT,
  STORE_SPLITS,
  GATE_FORWARD,
  GATE_BACKWARD,
  EXPONENTIALS
} epilogue_kind;

struct rows_epilogue {
  static constexpr epilogue_kind kind = STORE_ROWS;
  const int32_t *scatter;  // the row of `out` for each row of the result; may be NULL
};

struct weight_gradient_epilogue {
  static constexpr epilogue_kind kind = STORE_WEIGHT_GRADIENT;
  bool transposed, accumulate;
  bool rounded_later;  // the fp32 result is on its way to 16 bits, so it does without `carry_high_bits`
};

// Split-K: each split stores an fp32 matrix of its own, and a later kernel adds them up.
struct splits_epilogue {
  static constexpr epilogue_kind kind = STORE_SPLITS;
  int64_t split_pitch;  // bytes
};

// `out` is pre. The names are those of ops/grouped_gate.h.
struct gate_forward_epilogue {
  static constexpr epilogue_kind kind = GATE_FORWARD;
  fo_gate gate;
  int columns;  // of `hidden`
  matrix_rows hidden;
};

// `out` is dpre.
struct gate_backward_epilogue {
  static constexpr epilogue_kind kind = GATE_BACKWARD;
  fo_gate gate;
  int columns;  // of `scaled_hidden`
  matrix_rows pre, scaled_hidden, dscales;
  const float *scales;
};

// `out` gets the exponentials, and may be absent.
struct exponentials_epilogue {
  static constexpr epilogue_kind kind = EXPONENTIALS;
  row_exponentials rows;
};

template <class Epilogue>
constexpr bool is_over_rows = Epilogue::kind != STORE_WEIGHT_GRADIENT;

// One producer warp can barely gather as fast as the tensor cores multiply. It gets a second, if the epilogue can spare
// a warp.
template <class Epilogue>
constexpr int gathering_warps = Epilogue::kind == GATE_BACKWARD ? 1 : 2;

// Call these at each use. Kept in local variables, they make the weight gradient's kernel spill registers.
template <class Epilogue>
static __device__ __forceinline__ bool stores_transposed(const Epilogue &epilogue) {
  if constexpr (Epilogue::kind == STORE_WEIGHT_GRADIENT) {
    return epilogue.transposed;
  } else {
    return false;
  }
}

template <class Epilogue>
static __device__ __forceinline__ bool accumulates(const Epilogue &epilogue) {
  if constexpr (Epilogue::kind == STORE_WEIGHT_GRADIENT) {
    return epilogue.accumulate;
  } else {
    return false;
  }
}
