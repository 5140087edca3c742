#pragma once

#include "ops/norm.h"

// With no blocks, writes zeros.
void launch_add_up_partials(const fo_norm_backward &norm, int blocks, const fo_gpu *gpu);
