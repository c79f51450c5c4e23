// Stands in for csrc/common/portability.cuh: the same names, in C++ instead of PTX.
#pragma once

#include "builtins.h"

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct half {
  u16 bits;
};
struct bfloat16 {
  u16 bits;
};

#define GRID_CONSTANT

namespace emulator {

constexpr u32 kExponentBiasGap = (127 - 15) << 23;

inline u32 round_to_half(float value) {
  if (value != value) return 0x7fff;
  const u32 sign = __float_as_uint(value) >> 16 & 0x8000;
  const float size = fabsf(value);
  if (size >= 65520.0f) return sign | 0x7c00;
  // Floats near 0.5 are spaced as subnormal halves are, so this addition does the rounding.
  if (size < 0x1p-14f) return sign | (__float_as_uint(size + 0.5f) & 0x7ff);
  const u32 bits = __float_as_uint(size) - kExponentBiasGap;
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

__forceinline__ u32 round_to_bfloat16(float value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Kept from the instrumentation, which would report the access again and as narrower ones.
template <int kBytes>
__attribute__((no_sanitize_thread, noinline)) void copy_unseen(void* to, const void* from) {
  __builtin_memcpy(to, from, kBytes);
}

template <int kBytes, Access kAccess>
__forceinline__ void copy(void* to, const void* from) {
#ifdef __SANITIZE_THREAD__
  check_wide_access(kAccess == Access::kWrite ? to : from, kBytes, kAccess);
  copy_unseen<kBytes>(to, from);
#else
  __builtin_memcpy(to, from, kBytes);
#endif
}

}  // namespace emulator

inline float widen_half(u16 bits) {
  const u32 sign = u32(bits & 0x8000) << 16;
  const u32 size = bits & 0x7fff;
  if (size < 0x400) return __uint_as_float(sign | __float_as_uint(size * 0x1p-24f));
  if (size >= 0x7c00) return __uint_as_float(sign | 0x7f800000 | size << 13);
  return __uint_as_float(sign | ((size << 13) + emulator::kExponentBiasGap));
}

__forceinline__ u32 round_to_half_pair(float low, float high) {
  return emulator::round_to_half(low) | emulator::round_to_half(high) << 16;
}

__forceinline__ u32 round_to_bfloat16_pair(float low, float high) {
  return emulator::round_to_bfloat16(low) | emulator::round_to_bfloat16(high) << 16;
}

__forceinline__ float approximate_exp2(float x) {
  return x < -126.0f ? 0.0f : x == 0.0f ? 1.0f : emulator_two_ulp_off(exp2f(x), x);
}

__forceinline__ void load_16_bytes(const void* from, u32* words) {
  emulator::copy<16, emulator::Access::kRead>(words, from);
}

__forceinline__ void load_constant_16_bytes(const void* from, u32* words) {
  emulator::copy<16, emulator::Access::kConstantRead>(words, from);
}

__forceinline__ void store_16_bytes(void* to, const u32* words) {
  emulator::copy<16, emulator::Access::kWrite>(to, words);
}

__forceinline__ void load_8_bytes(const void* from, u32* words) {
  emulator::copy<8, emulator::Access::kRead>(words, from);
}

__forceinline__ void store_8_bytes(void* to, const u32* words) {
  emulator::copy<8, emulator::Access::kWrite>(to, words);
}

// A hint with no effect on results.
inline void prefetch(const void*) {}
