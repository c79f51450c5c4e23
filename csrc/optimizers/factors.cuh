// What advance.cu works out for each tensor, and update.cu applies to its elements.
#pragma once

#include "common/vector.cuh"

union TensorFactors {
  struct {
    float inverse_scale;
    Formula::Factors of_formula;
  } named;
  float floats[4];
};
static_assert(sizeof(TensorFactors) == 16, "a formula has at most three factors");

__forceinline__ const auto& options_in(const Params& params) {
  using Options = Formula::Options<float>;
  static_assert(sizeof(Options) == sizeof(params.options), "Options differs from constants()");
  return *reinterpret_cast<const Options*>(params.options);
}
