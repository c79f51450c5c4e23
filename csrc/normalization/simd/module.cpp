#include "common/simd/binding.h"
#include "normalization/simd/kernels.h"

PYBIND11_MODULE(halfstep_normalization, module) {
  using namespace halfstep;
  define(module, "forward", normalization::forward);
  define(module, "backward", normalization::backward);
  define(module, "weight_grad", normalization::weight_grad);
}
