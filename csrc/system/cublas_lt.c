#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): for dladdr
#include "system/cublas_lt.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "system/driver.h"

enum { NEWEST = 13, OLDEST = 12 };

static const char *search_folders = "";
static fo_cublas_lt library;  // `path` is set once all the rest is

bool fo_cublas_lt_search(const char *folders) {
  const char *copy = strdup(folders);  // never freed, as another thread may be reading the last
  if (copy) __atomic_store_n(&search_folders, copy, __ATOMIC_RELEASE);
  return copy != NULL;
}

static void *open_file(const char *folder, int folder_length, const char *stem, int major, int flags) {
  char path[PATH_MAX];
  int length = snprintf(path, sizeof path, "%.*s%s.so.%d", folder_length, folder, stem, major);
  return length < PATH_MAX ? dlopen(path, RTLD_LAZY | RTLD_LOCAL | flags) : NULL;
}

// libcublas works only with the cuBLASLt of its own release. With both loaded, a library that asks for them later gets
// a matching pair.
static bool open_pair(const char *folder, int folder_length, int major) {
  // By its path, or LD_LIBRARY_PATH could give libcublas another release's.
  void *light = open_file(folder, folder_length, "libcublasLt", major, 0);
  if (!light) return false;
  if (open_file(folder, folder_length, "libcublas", major, 0)) return true;
  dlclose(light);
  return false;
}

static bool take_loaded(int major) {
  void *opened = open_file("", 0, "libcublasLt", major, RTLD_NOLOAD);
#define FIND(field, name) (library.field = (__typeof__(library.field))dlsym(opened, name))
  bool complete = opened && FIND(version, "cublasLtGetVersion") && FIND(create, "cublasLtCreate") &&
                  FIND(start_layout, "cublasLtMatrixLayoutInit_internal") &&
                  FIND(start_matmul, "cublasLtMatmulDescInit_internal") &&
                  FIND(set_matmul, "cublasLtMatmulDescSetAttribute") &&
                  FIND(start_preference, "cublasLtMatmulPreferenceInit_internal") &&
                  FIND(set_preference, "cublasLtMatmulPreferenceSetAttribute") &&
                  FIND(choose, "cublasLtMatmulAlgoGetHeuristic") && FIND(multiply, "cublasLtMatmul");
  Dl_info found;
  if (complete && dladdr((void *)library.multiply, &found)) library.path = found.dli_fname;
  return library.path != NULL;
}

static void open_library(void) {
  int driver = fo_driver_version() / 1000, newest = driver > 0 && driver < NEWEST ? driver : NEWEST;
  for (int major = newest; major >= OLDEST; major--) {
    if (take_loaded(major)) return;
  }
  for (const char *folder = __atomic_load_n(&search_folders, __ATOMIC_ACQUIRE);; folder++) {
    int length = (int)strcspn(folder, ":");
    for (int major = newest; major >= OLDEST; major--) {
      if (open_pair(folder, length, major) && take_loaded(major)) return;
    }
    folder += length;
    if (!*folder) return;
  }
}

const fo_cublas_lt *fo_cublas_lt_open(void) {
  static pthread_once_t opening = PTHREAD_ONCE_INIT;
  pthread_once(&opening, open_library);
  return library.path ? &library : NULL;
}
