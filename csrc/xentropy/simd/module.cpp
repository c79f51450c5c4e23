#include "common/simd/binding.h"
#include "xentropy/simd/kernels.h"

PYBIND11_MODULE(halfstep_xentropy, module) {
  using namespace halfstep;
  define(module, "forward", xentropy::forward);
  define(module, "total", xentropy::total);
  define(module, "backward", xentropy::backward);
}
