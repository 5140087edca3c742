#include "norm/launch.cuh"
#include "ops/poly_norm.h"

FO_CUDA_NORM(poly_norm, poly)
