// The intrinsics that csrc/common/simd/avx512.h uses, in plain C++. qemu has no AVX-512, so this is
// how the kernels run at 16 lanes on a CPU that lacks it.
#pragma once

using __m128i = long long __attribute__((vector_size(16)));
using __m256i = long long __attribute__((vector_size(32)));
using __m512i = long long __attribute__((vector_size(64)));
using __m512 = float __attribute__((vector_size(64)));

constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

namespace portable {

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif
using Halves = Half __attribute__((vector_size(32)));
using Bytes = signed char __attribute__((vector_size(16)));
using Shorts = unsigned short __attribute__((vector_size(32)));
using Words = unsigned __attribute__((vector_size(64)));
using Longs = unsigned long long __attribute__((vector_size(64)));

template <class Vector, class Lane>
Vector each_lane(Lane lane) {
  Vector vector = {};
  for (unsigned i = 0; i < sizeof vector / sizeof vector[0]; ++i) vector[i] = lane(i);
  return vector;
}

}  // namespace portable

inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  return portable::each_lane<__m512>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}

inline __m512 _mm512_max_ps(__m512 a, __m512 b) { return a > b ? a : b; }

inline __m512 _mm512_sqrt_ps(__m512 a) {
  return portable::each_lane<__m512>([&](int i) { return __builtin_sqrtf(a[i]); });
}

inline float _mm512_reduce_add_ps(__m512 a) {
  for (int half = 8; half; half /= 2) {
    for (int i = 0; i < half; ++i) a[i] += a[i + half];
  }
  return a[0];
}

inline unsigned short _mm512_cmpgt_epi32_mask(__m512i a, __m512i b) {
  unsigned short mask = 0;
  for (int i = 0; i < 16; ++i)
    mask |= (int(portable::Words(a)[i]) > int(portable::Words(b)[i])) << i;
  return mask;
}

inline __m512 _mm512_cvtph_ps(__m256i a) {
  return portable::each_lane<__m512>([&](int i) { return portable::Halves(a)[i]; });
}

inline __m256i _mm512_cvtps_ph(__m512 a, int) {
  return __m256i(portable::each_lane<portable::Halves>([&](int i) { return a[i]; }));
}

inline __m512i _mm512_cvtepu16_epi32(__m256i a) {
  return __m512i(__builtin_convertvector(portable::Shorts(a), portable::Words));
}

inline __m256i _mm512_cvtepi32_epi16(__m512i a) {
  return __m256i(__builtin_convertvector(portable::Words(a), portable::Shorts));
}

inline __m512i _mm512_cvtepi16_epi32(__m256i a) {
  return __m512i(
      portable::each_lane<portable::Words>([&](int i) { return short(portable::Shorts(a)[i]); }));
}

inline __m512i _mm512_cvtepi8_epi32(__m128i a) {
  return __m512i(__builtin_convertvector(portable::Bytes(a), portable::Words));
}

inline __m128i _mm512_cvtepi32_epi8(__m512i a) {
  return __m128i(__builtin_convertvector(portable::Words(a), portable::Bytes));
}

inline __m512i _mm512_set1_epi64(long long a) { return __m512i{} + a; }

inline __m512i _mm512_mul_epu32(__m512i a, __m512i b) {
  return __m512i((portable::Longs(a) & 0xffffffff) * (portable::Longs(b) & 0xffffffff));
}

inline __m512i _mm512_permutex2var_epi64(__m512i a, __m512i index, __m512i b) {
  return portable::each_lane<__m512i>([&](int i) { return (index[i] & 8 ? b : a)[index[i] & 7]; });
}
