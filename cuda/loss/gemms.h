// The GEMMs of a fused head's chunk.
#pragma once

#include "ops/linear_cross_entropy.h"

// From `packed` into `factors`. Returns whether it kept to the first `count` rows; otherwise it overwrote them all.
bool form_logits(const fo_head_chunk &chunk, const fo_tensor &bias, const int32_t *count, const fo_gpu *gpu);

// Unless `repacked`, `packed` already holds the rows of `hidden`, and their scales are 1.
void form_gradients(const fo_head_chunk &chunk, bool repacked, const fo_gpu *gpu);
