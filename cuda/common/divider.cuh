// Division by a number known at launch, as a multiplication: the GPU has no integer divide. For values below 2^31.
#pragma once

#include <stdint.h>

typedef struct {
  uint32_t divisor, multiplier, shift;
} divider;

static inline divider divider_of(int64_t divisor) {
  uint32_t shift = 0;
  while ((INT64_C(1) << shift) < divisor) shift++;
  uint64_t excess = (UINT64_C(1) << shift) - (uint64_t)divisor;
  return {(uint32_t)divisor, (uint32_t)((excess << 32) / (uint64_t)divisor + 1), shift};
}

static __device__ __forceinline__ uint32_t divide(uint32_t value, const divider &by) {
  return (__umulhi(value, by.multiplier) + value) >> by.shift;
}

// Returns the remainder and leaves the quotient in `index`.
static __device__ __forceinline__ uint32_t take_digit(uint32_t *index, const divider &base) {
  uint32_t rest = divide(*index, base), digit = *index - rest * base.divisor;
  *index = rest;
  return digit;
}
