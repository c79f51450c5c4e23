// Names that let one piece of arithmetic compile for both the CUDA and the SIMD kernels.
//
//   Values   what a thread computes on at once: one float on a GPU, a vector of them on a CPU
//   Real     for what is worked out once per tensor: float on a GPU, double on a CPU
#pragma once

#ifdef HALFSTEP_LANES

#include <cmath>

#include "common/simd/exp.h"

namespace halfstep {

using Values = Floats;
using Real = double;

inline Real square_root(Real a) { return std::sqrt(a); }
inline Real exp_minus_one(Real a) { return std::expm1(a); }
inline Values finite_or_zero(Values a) { return a - a == 0 ? a : Values{}; }

}  // namespace halfstep

using namespace halfstep;

#else

#include "common/numeric.cuh"

using Values = float;
using Real = float;

__forceinline__ float broadcast(float a) { return a; }
__forceinline__ float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
__forceinline__ float square_root(float a) { return sqrtf(a); }
__forceinline__ float exp_of(float a) { return approximate_exp2(a * 1.44269504f); }
__forceinline__ float exp_minus_one(float a) { return expm1f(a); }
__forceinline__ float finite_or_zero(float a) { return is_finite(a) ? a : 0.0f; }

template <class T>
__forceinline__ float rounded_to(float a) {
  return widen(round_to<T>(a));
}

#endif
