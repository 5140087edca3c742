// The gate's math on spans. Results are not yet rounded to `dtype`.
#pragma once

#include "tensor.h"

void fo_gated_span(int activation, fo_dtype dtype, int count, const float *gate, const float *up, float *y);
void fo_gate_gradient_span(int activation, fo_dtype dtype, int count, const float *gate, const float *up,
                           const float *dy, float *dgate);
