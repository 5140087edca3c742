#include <stdarg.h>
#include <stdio.h>

#include "kernel.h"

static void describe(fo_error *error, bool wrong_type, const char *format, va_list values) {
  error->wrong_type = wrong_type;
  (void)vsnprintf(error->message, sizeof error->message, format, values);
}

bool fo_refuse(fo_error *error, const char *format, ...) {
  va_list values;
  va_start(values, format);
  describe(error, false, format, values);
  va_end(values);
  return false;
}

bool fo_refuse_type(fo_error *error, const char *format, ...) {
  va_list values;
  va_start(values, format);
  describe(error, true, format, values);
  va_end(values);
  return false;
}
