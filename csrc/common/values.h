// Names that let one piece of arithmetic compile for both the CUDA and the SIMD kernels.
//
//   Values   what a thread computes on at once: one float on a GPU, a vector of them on a CPU
//   Bits     as many unsigned 32-bit integers, and Integers as many signed ones
//   Real     for what is worked out once per tensor: float on a GPU, double on a CPU
#pragma once

#ifdef HALFSTEP_LANES

#include <cmath>

#include "common/simd/exp.h"

namespace halfstep {

using Values = Floats;
using Bits = Words;
using Integers = Ints;
using Real = double;

inline Real square_root(Real a) { return std::sqrt(a); }
inline Real exp_minus_one(Real a) { return std::expm1(a); }
inline Values finite_or_zero(Values a) { return a - a == 0 ? a : Values{}; }
inline Bits bits_of(Values a) { return Bits(a); }
inline Values from_bits(Bits a) { return Values(a); }
inline Integers truncated(Values a) { return __builtin_convertvector(a, Integers); }
inline Values as_values(Integers a) { return __builtin_convertvector(a, Values); }

}  // namespace halfstep

using namespace halfstep;

#else

#include "common/numeric.cuh"

using Values = float;
using Bits = u32;
using Integers = int;
using Real = float;

__forceinline__ float broadcast(float a) { return a; }
__forceinline__ float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
__forceinline__ float square_root(float a) { return sqrtf(a); }
__forceinline__ float exp_of(float a) { return approximate_exp2(a * 1.44269504f); }
__forceinline__ float exp_minus_one(float a) { return expm1f(a); }
__forceinline__ float finite_or_zero(float a) { return is_finite(a) ? a : 0.0f; }
__forceinline__ bool any_greater(int a, int b) { return a > b; }
__forceinline__ u32 bits_of(float a) { return __float_as_uint(a); }
__forceinline__ float from_bits(u32 a) { return __uint_as_float(a); }
__forceinline__ int truncated(float a) { return int(a); }
__forceinline__ float as_values(int a) { return float(a); }

template <class T>
__forceinline__ float rounded_to(float a) {
  return widen(round_to<T>(a));
}

#endif

constexpr u32 kSignBit = 0x80000000, kInfinityBits = 0x7f800000;

template <class T>
inline T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
inline T smaller(T a, T b) {
  return a < b ? a : b;
}

// The bits of |a|. As integers they are in the order of their values, with NaN above infinity.
inline Integers size_bits(Values a) { return Integers(bits_of(a) & ~kSignBit); }
