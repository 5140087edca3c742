#include "norm/launch.cuh"
#include "ops/layer_norm.h"

FO_CUDA_NORM(layer_norm, layer)
