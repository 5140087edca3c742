#include "cpu/checks.h"
#include "cpu/matrix.h"

static bool dense_product_check(const dense_product_args *args, fo_error *error) {
  return fo_check_sum_dtype("y", &args->y, &args->x, error);
}

static void dense_product_cpu(const dense_product_args *args) {
  fo_product product = {
      .a = fo_all_rows(args->x),
      .b = fo_all_rows(args->weight),
      .c = fo_all_rows(args->y),
      .bias = args->bias,
      .accumulate = args->accumulate,
  };
  (void)fo_multiply(&product);
}

FO_REGISTER(dense_product, dense_product, DENSE_PRODUCT)
