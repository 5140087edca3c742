#include "cpu/checks.h"
#include "cpu/matrix.h"

static bool check_one_stride(const char *name, const fo_tensor *matrix, fo_error *error) {
  return matrix->folds == 0 ||
         fo_refuse(error, "%s has leading dimensions that do not merge; make it contiguous", name);
}

static bool dense_gemm_check(const dense_gemm_args *args, fo_error *error) {
  return fo_check_sum_dtype("y", &args->y, &args->x, error) && check_one_stride("x", &args->x, error) &&
         check_one_stride("y", &args->y, error);
}

static bool dense_gradients_check(const dense_gradients_args *args, fo_error *error) {
  if (fo_given(&args->dweight) && !fo_given(&args->x)) return fo_refuse(error, "dweight needs x");
  if (fo_given(&args->dweight) && !fo_check_sum_dtype("dweight", &args->dweight, &args->x, error)) return false;
  return check_one_stride("dy", &args->dy, error) && check_one_stride("x", &args->x, error) &&
         check_one_stride("dx", &args->dx, error);
}

static void dense_gemm_cpu(const dense_gemm_args *args) {
  (void)fo_multiply_dense(args);
}

static void dense_gradients_cpu(const dense_gradients_args *args) {
  dense_gemm_args gemms[] = {fo_input_gradient_gemm(args), fo_weight_gradient_gemm(args)};
  for (int i = 0; i < 2; i++) {
    if (gemms[i].y.shape[0] && gemms[i].y.shape[1] && !fo_multiply_dense(&gemms[i])) return;
  }
}

FO_REGISTER(dense_gemm, dense_gemm, DENSE_GEMM)
FO_REGISTER(dense_gradients, dense_gradients, DENSE_GRADIENTS)
