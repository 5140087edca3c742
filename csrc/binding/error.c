#include <stdarg.h>
#include <stdio.h>

#include "kernel.h"

static void describe(fo_error *error, fo_exception exception, const char *format, va_list values) {
  error->exception = exception;
  (void)vsnprintf(error->message, sizeof error->message, format, values);
}

bool fo_refuse(fo_error *error, const char *format, ...) {
  va_list values;
  va_start(values, format);
  describe(error, FO_VALUE_ERROR, format, values);
  va_end(values);
  return false;
}

bool fo_refuse_type(fo_error *error, const char *format, ...) {
  va_list values;
  va_start(values, format);
  describe(error, FO_TYPE_ERROR, format, values);
  va_end(values);
  return false;
}

bool fo_refuse_index(fo_error *error, const char *format, ...) {
  va_list values;
  va_start(values, format);
  describe(error, FO_INDEX_ERROR, format, values);
  va_end(values);
  return false;
}
