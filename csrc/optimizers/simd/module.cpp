#include "common/simd/binding.h"
#include "optimizers/simd/kernels.h"

PYBIND11_MODULE(halfstep_optimizers, module) {
  halfstep::define(module, "adam", halfstep::optimizers::adam);
}
