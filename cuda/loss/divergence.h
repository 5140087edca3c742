// The divergence's kernel between its GEMMs.
#pragma once

#include "ops/linear_divergence_math.h"

// From a chunk's two sets of logits, makes the tokens' results, and the factors in place of the student's.
void compare_rows(const fo_divergence_rows &rows, const fo_gpu *gpu);
