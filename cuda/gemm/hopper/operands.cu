#include "gemm/hopper/operands.h"

#include "ops/gemm.h"
#include "sm90/tensor_map.h"

enum { MOST_ELEMENTS = 1 << 28 };  // along any dimension, so that a few times it fits in an int

static bool is_usable(int64_t size, int64_t pitch) {
  return size > 0 && size <= MOST_ELEMENTS && (size == 1 || (pitch > 0 && pitch % 16 == 0));
}

// [groups, rows, columns] with dense rows; the tensor that it came from may have been the transpose.
typedef struct {
  char *data;
  fo_dtype dtype;
  int64_t groups, rows, columns;
  int64_t group_pitch, pitch;  // bytes
  bool transposed;
} dense_view;

static bool view_matrices(const fo_tensor &tensor, dense_view *view, bool any_columns = false) {
  int64_t item = fo_item_size(tensor.dtype);
  int inner = tensor.strides[2] == 1 ? 2 : 1, outer = 3 - inner;
  *view = {(char *)tensor.data,          tensor.dtype,        tensor.shape[0],
           tensor.shape[outer],          tensor.shape[inner], item * tensor.strides[0],
           item * tensor.strides[outer], inner == 1};
  return tensor.strides[inner] == 1 && (uintptr_t)tensor.data % 16 == 0 &&
         (any_columns || view->columns % PACKET == 0) && is_usable(view->columns, 16) &&
         is_usable(view->rows, view->pitch) && view->pitch <= UINT32_MAX && view->groups > 0 &&
         view->groups <= INT32_MAX && (view->groups == 1 || is_usable(2, view->group_pitch));
}

static bool view_matrix(const fo_tensor &matrix, dense_view *view, bool any_columns = false) {
  fo_tensor stack = {
      matrix.data, matrix.dtype, 0, {1, matrix.shape[0], matrix.shape[1]}, {0, matrix.strides[0], matrix.strides[1]}};
  return view_matrices(stack, view, any_columns) && !view->transposed;
}

bool view_rows(const fo_tensor &matrix, matrix_rows *rows) {
  dense_view view = {};
  bool usable = !fo_given(&matrix) || view_matrix(matrix, &view);
  *rows = {view.data, (uint32_t)view.pitch};
  return usable;
}

// Describes a list of matrices as one strided array; see `group_numbers`. Its stride is the largest power of two, up to
// 2^20, that divides every distance between them.
static bool unlist(fo_tensor *tensor, group_numbers *numbers) {
  numbers->listed = tensor->listed;
  if (!tensor->listed) return tensor->shape[0] <= MOST_ELEMENTS;
  int64_t groups = tensor->shape[0], lowest = INT64_MAX, step = 1 << 20, most = 0;
  for (int64_t group = 0; group < groups; group++) lowest = fo_min(lowest, tensor->listed[group]);
  for (int64_t group = 0; group < groups; group++) step |= tensor->listed[group] - lowest;
  step &= -step;
  for (int64_t group = 0; group < groups; group++) {
    int64_t number = (tensor->listed[group] - lowest) >> __builtin_ctzll(step);
    numbers->number[group] = (int)number, most = fo_max(most, number);
  }
  tensor->data = (char *)tensor->data + lowest * fo_item_size(tensor->dtype);
  tensor->shape[0] = most + 1, tensor->strides[0] = step;
  return most < INT32_MAX;
}

bool view_bias(const fo_tensor &bias, gemm_problem *problem) {
  if (!fo_given(&bias)) return true;
  problem->bias = (const char *)bias.data, problem->starts = starts_of(bias);
  return in_packets(bias, 2) && groups_are_aligned(bias, 16);
}

bool view_dweight(const fo_tensor &dweight, gemm_problem *problem, weight_gradient_epilogue *epilogue) {
  fo_tensor first = dweight;
  first.shape[0] = 1;
  dense_view view;
  if (!is_usable(dweight.shape[0], 16) || !groups_are_aligned(dweight, 16) || !view_matrices(first, &view))
    return false;
  problem->groups = (int)dweight.shape[0], problem->starts = starts_of(dweight);
  problem->out = {view.data, (uint32_t)view.pitch};
  problem->out_rows = (uint32_t)view.rows, problem->out_dtype = view.dtype;
  epilogue->transposed = view.transposed;
  return true;
}

fo_tensor as_pairs(const fo_tensor &codes, int last) {
  fo_tensor pairs = codes;
  int64_t odd = codes.shape[last];
  pairs.dtype = FO_BF16, pairs.shape[last] /= 2;
  for (int dim = 0; dim < last; dim++) odd |= codes.strides[dim], pairs.strides[dim] /= 2;
  if (odd % 2 || codes.strides[last] != 1) pairs.shape[last] = 0;
  return pairs;
}

bool view_indices(const fo_tensor &vector, const int32_t **indices) {
  *indices = (const int32_t *)vector.data;
  return !fo_given(&vector) || (vector.dtype == FO_I32 && (vector.strides[0] == 1 || vector.shape[0] == 1));
}

static bool encode_map(const dense_view &view, CUtensorMap *map) {
  cuuint64_t pitch = view.rows > 1 ? view.pitch : fo_ceil_div(view.columns, PACKET) * 16;
  cuuint64_t sizes[] = {(cuuint64_t)view.columns, (cuuint64_t)view.rows, (cuuint64_t)view.groups};
  cuuint64_t pitches[] = {pitch, view.groups > 1 ? (cuuint64_t)view.group_pitch : pitch * view.rows};
  cuuint32_t box[] = {BOX, BOX, 1};
  return encode_tensor_map(map, view.data, 3, sizes, pitches, box);
}

bool set_left(const fo_tensor &matrix, const fo_tensor &gather, const fo_tensor &offsets, gemm_problem *problem) {
  dense_view view;
  int64_t rows = fo_indexed_rows(&matrix, &gather);
  if (matrix.dtype == FO_F32 || !view_matrix(matrix, &view, problem->ragged) ||
      !view_indices(gather, &problem->gather) || !is_usable(rows, 16))
    return false;
  problem->offsets = offsets, problem->rows = (int)rows;
  problem->height = problem->depth = (int)view.columns;
  problem->gathered = view.data;
  problem->gathered_rows = (uint32_t)view.rows, problem->gathered_pitch = (uint32_t)(view.pitch / 16);
  return problem->gather ? view.rows * (view.pitch / 16) < UINT32_MAX : encode_map(view, &problem->maps.left);
}

static bool set_right(const dense_view &view, gemm_problem *problem) {
  bool encoded = encode_map(view, &problem->maps.right[0]);
  problem->maps.right[1] = problem->maps.right[0];
  return encoded;
}

bool set_weights(const fo_tensor &given, const fo_tensor *up, gemm_problem *problem) {
  fo_tensor first = given;
  dense_view view, up_view;
  if (!unlist(&first, &problem->weight_numbers) || !view_matrices(first, &view) ||
      (first.shape[1] % PACKET && !problem->ragged) || !set_right(view, problem))
    return false;
  problem->groups = (int)given.shape[0], problem->width = (int)first.shape[1];
  problem->right_k_major = !view.transposed, problem->paired = up != NULL;
  return !up || (view_matrices(*up, &up_view) && up_view.transposed == view.transposed &&
                 encode_map(up_view, &problem->maps.right[1]));
}

bool set_update(const fo_tensor &low, const fo_tensor &low_weight, gemm_problem *problem) {
  if (!fo_given(&low)) return true;
  dense_view view;
  operand_maps *maps = &problem->update_maps;
  if (problem->weight_numbers.listed || !view_matrix(low, &view) || !encode_map(view, &maps->left)) return false;
  problem->update_k = (int)fo_ceil_div(problem->depth, BOX) * BOX;
  problem->update_depth = problem->update_k - problem->depth + (int)view.columns;
  for (int half = 0; half < 2; half++) {
    fo_tensor weight = problem->paired ? fo_weight_half(&low_weight, half) : low_weight;
    if (!view_matrices(weight, &view) || view.transposed == problem->right_k_major) return false;
    if (!encode_map(view, &maps->right[half])) return false;
  }
  return true;
}

bool set_right_rows(const fo_tensor &matrix, gemm_problem *problem) {
  dense_view view;
  problem->width = (int)matrix.shape[1];
  return view_matrix(matrix, &view) && set_right(view, problem);
}
