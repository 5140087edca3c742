#include "common/work_counter.h"

#include <pthread.h>

#include "common/launch.cuh"

enum { COUNTED_STREAMS = 256 };
static __device__ uint32_t work_counter[COUNTED_STREAMS];

uint32_t *work_counter_for(const fo_gpu *gpu) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static struct {
    unsigned long long context, stream;  // their ids, which are never used again
    uint32_t *count;
  } known[COUNTED_STREAMS];
  static int used;
  cudaStreamCaptureStatus capture;
  unsigned long long id;
  cudaStream_t stream = stream_of(gpu);
  if (!gpu->primary || cudaStreamIsCapturing(stream, &capture) != cudaSuccess ||
      capture != cudaStreamCaptureStatusNone || cudaStreamGetId(stream, &id) != cudaSuccess) {
    return NULL;
  }
  pthread_mutex_lock(&lock);
  int slot = 0;
  while (slot < used && (known[slot].stream != id || known[slot].context != gpu->context)) slot++;
  void *counts;
  if (slot == used && used < COUNTED_STREAMS && cudaGetSymbolAddress(&counts, work_counter) == cudaSuccess) {
    known[used++] = {gpu->context, id, (uint32_t *)counts + slot};
  }
  uint32_t *count = slot < used ? known[slot].count : NULL;
  pthread_mutex_unlock(&lock);
  return count;
}
