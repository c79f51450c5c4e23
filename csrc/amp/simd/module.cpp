#include "amp/simd/kernels.h"
#include "common/simd/binding.h"

PYBIND11_MODULE(halfstep_amp, module) {
  halfstep::define(module, "scaled_norms", halfstep::amp::scaled_norms);
}
