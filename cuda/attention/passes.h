// The kernels that can run a pass of attention. The two for tensor cores take 16-bit rows that are made of packets.
#pragma once

#include "ops/attention.h"

// False if TMA cannot take the strides.
bool attend_on_hopper(const attention_pass &pass, const fo_gpu *gpu);

void attend_portably(const attention_pass &pass, const fo_gpu *gpu);

// For any dtype, width and strides, and far slower.
void attend_by_pairs(const attention_pass &pass, const fo_gpu *gpu);
