// Conversions between stored elements and the fp32 that kernels compute in.
#pragma once

#include "common/portability.cuh"

__forceinline__ float infinity() { return __uint_as_float(0x7f800000u); }
__forceinline__ float not_a_number() { return __uint_as_float(0x7fc00000u); }
__forceinline__ bool is_finite(float value) { return fabsf(value) < infinity(); }

__forceinline__ float widen(float value) { return value; }
__forceinline__ float widen(half value) { return widen_half(value.bits); }
__forceinline__ float widen(bfloat16 value) { return __uint_as_float(u32(value.bits) << 16); }

template <class A, class B>
constexpr bool kSameType = false;
template <class A>
constexpr bool kSameType<A, A> = true;

template <class T>
__forceinline__ u32 round_pair(float low, float high) {
  return kSameType<T, half> ? round_to_half_pair(low, high) : round_to_bfloat16_pair(low, high);
}

template <class T>
__forceinline__ T round_to(float value) {
  if constexpr (kSameType<T, float>) {
    return value;
  } else {
    return T{u16(round_pair<T>(value, 0.0f))};
  }
}
