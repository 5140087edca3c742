#pragma once

#include "ops/gated_delta_rule.h"

// For 16-bit inputs, with at least one token.
void run_delta_rule_in_chunks(const delta_pass &pass, const fo_gpu *gpu);
