// Each kernel has a _check for whatever its table cannot express, which runs before either back end.
// Where Python needs one of a kernel's sizes, FO_EXPORT beside FO_REGISTER makes it an attribute of the extension.
#include "ops/softcap.h"

static bool check_cap(float cap, fo_error *error) {
  return (cap > 0 && isfinite(cap)) || fo_refuse(error, "cap is %g but must be positive and finite", cap);
}

static bool softcap_forward_check(const softcap_forward_args *args, fo_error *error) {
  return check_cap(args->cap, error);
}

static bool softcap_backward_check(const softcap_backward_args *args, fo_error *error) {
  return check_cap(args->cap, error);
}

static void softcap_forward_cpu(const softcap_forward_args *args) {
  for (int64_t i = 0; i < args->x.shape[0] * args->x.shape[1]; i++) fo_softcap_forward(args, i);
}

static void softcap_backward_cpu(const softcap_backward_args *args) {
  for (int64_t i = 0; i < args->x.shape[0] * args->x.shape[1]; i++) fo_softcap_backward(args, i);
}

FO_REGISTER(softcap, softcap_forward, SOFTCAP_FORWARD)
FO_REGISTER(softcap, softcap_backward, SOFTCAP_BACKWARD)
