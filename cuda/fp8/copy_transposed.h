#pragma once

#include "ops/fp8_cast.h"

// For an x that is codes already, of one group: writes `transposed`, and nothing else.
void launch_copy_transposed(const fp8_cast_args *args, const fo_gpu *gpu);
