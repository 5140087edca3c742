// How the host cuts a problem of the Hopper GEMM into tiles, and how many blocks it starts.
#pragma once

#include "gemm/hopper/problem.cuh"

typedef struct {
  int64_t tile_columns, cluster, band;
  bool tf32;
} gemm_settings;

typedef struct {
  int tile_columns;
  unsigned blocks;  // 0 where there are too many tiles to number
} gemm_grid;

gemm_grid plan_tiles(gemm_settings wanted, bool over_rows, const fo_gpu *gpu, gemm_problem *problem);
