// All that needs the real compiler: inline PTX, and the names NVRTC lacks.
#pragma once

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

// Lets a kernel index tables inside its Params without copying them to local memory.
#if __CUDA_ARCH__ >= 700
#define GRID_CONSTANT __grid_constant__
#else
#define GRID_CONSTANT
#endif

__forceinline__ float widen_half(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Rounds to nearest even. `low` lands in the low 16 bits, which come first in memory.
__forceinline__ u32 round_to_half_pair(float low, float high) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(pair)
      : "f"(low), "f"(high));
#endif
  return pair;
}

__forceinline__ u32 round_to_bfloat16_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
#else
  const auto round = [](float value) {
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
#endif
}

// 2^x within 2 ulp, in one instruction. Results below 2^-126 become zero.
__forceinline__ float approximate_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Starts bringing memory into the L2 cache, at no cost in registers.
__forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

// Wide accesses are spelled in PTX because the compiler splits a struct copy into narrow ones.
// The `constant` loads may be reordered and cached: they are for memory the kernel never writes.

__forceinline__ void load_16_bytes(const void* from, u32* words) {
  asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from)
               : "memory");
}

__forceinline__ void load_constant_16_bytes(const void* from, u32* words) {
  asm volatile("ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from));
}

__forceinline__ void store_16_bytes(void* to, const u32* words) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

__forceinline__ void load_8_bytes(const void* from, u32* words) {
  asm volatile("ld.global.v2.b32 {%0, %1}, [%2];"
               : "=r"(words[0]), "=r"(words[1])
               : "l"(from)
               : "memory");
}

__forceinline__ void store_8_bytes(void* to, const u32* words) {
  asm volatile("st.global.v2.b32 [%0], {%1, %2};"
               :
               : "l"(to), "r"(words[0]), "r"(words[1])
               : "memory");
}
