// The names that NVRTC predefines. No standard header: each variant would pay to parse it.
#pragma once

#include "runtime.h"

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one at a time, so the library's .bss serves as shared memory. Without `used`, an array
// that is never written would be folded to zeros.
#define __shared__ static __attribute__((used))

namespace emulator {

struct Index {
  unsigned x;
};

template <class To, class From>
__forceinline__ To same_bits(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

__forceinline__ unsigned lane() { return thread_index() % 32; }

template <class T>
__forceinline__ T read_lane(unsigned mask, T value, unsigned source, Site site) {
  return same_bits<T>(shuffle(mask, same_bits<unsigned long long>(value), source, site));
}

}  // namespace emulator

#define threadIdx (emulator::Index{emulator::thread_index()})
#define blockIdx (emulator::Index{emulator::block_index()})
#define blockDim (emulator::Index{emulator::block_threads()})
#define gridDim (emulator::Index{emulator::grid_blocks()})

#define EMULATOR_SITE (emulator::Site{__FILE__, __LINE__})
#define __syncthreads() void(emulator::barrier(false, EMULATOR_SITE))
#define __syncthreads_count(vote) emulator::barrier(vote, EMULATOR_SITE)
#define __syncthreads_or(vote) int(emulator::barrier(vote, EMULATOR_SITE) != 0)
#define __shfl_sync(mask, value, source) \
  emulator::read_lane(mask, value, unsigned(source) % 32, EMULATOR_SITE)
#define __shfl_xor_sync(mask, value, distance) \
  emulator::read_lane(mask, value, (emulator::lane() ^ (distance)) % 32, EMULATOR_SITE)

__forceinline__ unsigned __float_as_uint(float x) { return emulator::same_bits<unsigned>(x); }
__forceinline__ int __float_as_int(float x) { return emulator::same_bits<int>(x); }
__forceinline__ float __uint_as_float(unsigned x) { return emulator::same_bits<float>(x); }
__forceinline__ float __int_as_float(int x) { return emulator::same_bits<float>(x); }

__forceinline__ unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
__forceinline__ unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

extern "C" {
#define EMULATOR_UNARY(name)     \
  float name##f(float) noexcept; \
  double name(double) noexcept
EMULATOR_UNARY(fabs);
EMULATOR_UNARY(floor);
EMULATOR_UNARY(ceil);
EMULATOR_UNARY(sqrt);
EMULATOR_UNARY(exp);
EMULATOR_UNARY(exp2);
EMULATOR_UNARY(expm1);
EMULATOR_UNARY(log);
EMULATOR_UNARY(log2);
EMULATOR_UNARY(log1p);
float powf(float, float) noexcept;
double pow(double, double) noexcept;
float copysignf(float, float) noexcept;
float fmaf(float, float, float) noexcept;
double fma(double, double, double) noexcept;
}

// As in C, a NaN loses. These are inline because libm's are calls.
static __forceinline__ float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
static __forceinline__ float fminf(float a, float b) { return a < b || b != b ? a : b; }
// The hardware's rsqrt and ex2 may be off by 2 ulp. Here they always are, up or down by a hash of
// the input, so that a test which passes does not count on more.
static __forceinline__ float emulator_two_ulp_off(float exact, float input) {
  const unsigned bits = __float_as_uint(exact), exponent = bits >> 23 & 0xff;
  if (exponent <= 1 || exponent >= 0xfe) return exact;
  return __uint_as_float(__float_as_uint(input) * 0x9e3779b9u >> 31 ? bits + 2 : bits - 2);
}

static __forceinline__ float rsqrtf(float x) {
  return emulator_two_ulp_off(1.0 / __builtin_sqrt(x), x);
}

// CUDA has no overload for mixed widths either.
template <class T>
__forceinline__ T min(T a, T b) {
  return a < b || b != b ? a : b;
}
template <class T>
__forceinline__ T max(T a, T b) {
  return a > b || b != b ? a : b;
}
#define EMULATOR_MIXED_SIGNS(T)                                                       \
  __forceinline__ unsigned T min(T a, unsigned T b) { return min<unsigned T>(a, b); } \
  __forceinline__ unsigned T min(unsigned T a, T b) { return min<unsigned T>(a, b); } \
  __forceinline__ unsigned T max(T a, unsigned T b) { return max<unsigned T>(a, b); } \
  __forceinline__ unsigned T max(unsigned T a, T b) { return max<unsigned T>(a, b); }
EMULATOR_MIXED_SIGNS(int)
EMULATOR_MIXED_SIGNS(long long)
