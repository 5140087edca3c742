#include "ops/layer_norm.h"

#include "cpu/norm_rows.h"

FO_CPU_NORM(layer_norm, layer, LAYER_NORM_FORWARD, LAYER_NORM_BACKWARD)
