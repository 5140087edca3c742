#include "system/driver.h"

#include <dlfcn.h>

int fo_driver_version(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  int (*get_version)(int *) = driver ? (int (*)(int *))dlsym(driver, "cuDriverGetVersion") : NULL;
  int version = 0;
  return get_version && get_version(&version) == 0 ? version : 0;
}
