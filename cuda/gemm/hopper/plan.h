// The host's half of the Hopper GEMM: what it can take, its tensor maps, and how a problem is cut into tiles.
#pragma once

#include "gemm/hopper/problem.cuh"

// [groups, rows, columns] with dense rows; the tensor that it came from may have been the transpose.
typedef struct {
  char *data;
  fo_dtype dtype;
  int64_t groups, rows, columns;
  int64_t group_pitch, pitch;  // bytes
  bool transposed;
} dense_view;

// Each returns false where the kernel cannot take the tensor. An absent one passes, and leaves its result zeroed.
bool view_matrices(const fo_tensor &tensor, dense_view *view);
bool view_rows(const fo_tensor &matrix, matrix_rows *rows);
bool view_indices(const fo_tensor &vector, const int32_t **indices);

// These fill in `problem`'s operands and sizes.
bool set_left(const fo_tensor &matrix, const fo_tensor &gather, const fo_tensor &offsets, gemm_problem *problem);
bool set_weights(const fo_tensor &first, const fo_tensor *up, gemm_problem *problem);
bool set_right_rows(const fo_tensor &matrix, gemm_problem *problem);

typedef struct {
  int64_t tile_columns, cluster, band;
  bool tf32;
} gemm_settings;

typedef struct {
  int tile_columns;
  unsigned blocks;  // 0 where there are too many tiles to number
} gemm_grid;

gemm_grid plan_tiles(gemm_settings wanted, bool over_rows, const fo_gpu *gpu, gemm_problem *problem);
