// Encodes the tensor maps through which TMA reads global memory. Host code.
#pragma once

#include "common/driver.cuh"
#include "tensor.h"

// A tensor of 16-bit elements, whose boxes land in the 128-byte swizzle that `wgmma_descriptor` expects. So box[0] is
// at most 64. `sizes` and `box` go from the innermost dimension, which is dense, and `pitches` has the others' strides
// in bytes. Those and `data` must be multiples of 16. Returns false where the driver refuses.
static inline bool encode_tensor_map(CUtensorMap *map, void *data, int rank, const cuuint64_t *sizes,
                                     const cuuint64_t *pitches, const cuuint32_t *box) {
  static decltype(&cuTensorMapEncodeTiled) found;
  auto encode = __atomic_load_n(&found, __ATOMIC_RELAXED);
  if (!encode) __atomic_store_n(&found, encode = DRIVER_FUNCTION(cuTensorMapEncodeTiled), __ATOMIC_RELAXED);
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  return encode && encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, data, sizes, pitches, box, steps,
                          CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

// Of x[sequences, positions, heads, channels], with coordinates in the order channel, position, head, sequence.
// The driver refuses negative strides, among others.
static inline bool map_rows(CUtensorMap *map, const fo_tensor &x, int rows) {
  const cuuint64_t sizes[] = {(cuuint64_t)x.shape[3], (cuuint64_t)x.shape[1], (cuuint64_t)x.shape[2],
                              (cuuint64_t)x.shape[0]};
  const cuuint64_t pitches[] = {2 * (cuuint64_t)x.strides[1], 2 * (cuuint64_t)x.strides[2],
                                2 * (cuuint64_t)x.strides[0]};
  const cuuint32_t box[] = {64, (cuuint32_t)rows, 1, 1};
  return encode_tensor_map(map, x.data, 4, sizes, pitches, box);
}
