// The primitives of vector.h for AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

namespace halfstep {

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats square_root(Floats a) { return _mm256_sqrt_ps(a); }
inline bool any_greater(Ints a, Ints b) { return _mm256_movemask_ps(__m256(a > b)); }

inline float sum_of_lanes(Floats a) {
  __m128 sum = _mm256_castps256_ps128(a) + _mm256_extractf128_ps(a, 1);
  sum += _mm_movehl_ps(sum, sum);
  return sum[0] + sum[1];
}

inline Floats widen_half(Shorts bits) { return _mm256_cvtph_ps(__m128i(bits)); }
inline Shorts round_to_half(Floats a) {
  return Shorts(_mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}

inline Words extend(Shorts a) { return Words(_mm256_cvtepu16_epi32(__m128i(a))); }
inline Shorts narrow(Words a) {
  const __m256i words = __m256i(a);
  const __m128i high = _mm256_extracti128_si256(words, 1);
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(words), high));
}

inline Words load_bytes(const void* from) {
  return Words(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
}
inline Words load_shorts(const void* from) {
  return Words(_mm256_cvtepi16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
}
inline void store_bytes(void* to, Words a) {
  const __m128i shorts = __m128i(narrow(a & 0xff));
  _mm_storel_epi64(static_cast<__m128i*>(to), _mm_packus_epi16(shorts, shorts));
}

inline Longs multiply_low_words(Longs a, u32 b) {
  return Longs(_mm256_mul_epu32(__m256i(a), _mm256_set1_epi64x(b)));
}

inline void interleave(Longs a, Longs b, Longs (&pairs)[2]) {
  const __m256i even = _mm256_unpacklo_epi64(__m256i(a), __m256i(b));
  const __m256i odd = _mm256_unpackhi_epi64(__m256i(a), __m256i(b));
  pairs[0] = Longs(_mm256_permute2x128_si256(even, odd, 0x20));
  pairs[1] = Longs(_mm256_permute2x128_si256(even, odd, 0x31));
}

}  // namespace halfstep
