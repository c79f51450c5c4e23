#include "amp/simd/kernels.h"
#include "common/simd/binding.h"

PYBIND11_MODULE(halfstep_amp, module) {
  halfstep::define(module, "measure", halfstep::amp::measure);
}
