#include "ops/poly_norm.h"

#include "cpu/norm_rows.h"

FO_CPU_NORM(poly_norm, poly, POLY_NORM_FORWARD, POLY_NORM_BACKWARD)
