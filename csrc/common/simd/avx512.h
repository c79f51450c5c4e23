// The primitives of vector.h for AVX-512F.
#pragma once

#include <immintrin.h>

namespace halfstep {

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats square_root(Floats a) { return _mm512_sqrt_ps(a); }
inline float sum_of_lanes(Floats a) { return _mm512_reduce_add_ps(a); }
inline bool any_greater(Ints a, Ints b) { return _mm512_cmpgt_epi32_mask(__m512i(a), __m512i(b)); }

inline Floats widen_half(Shorts bits) { return _mm512_cvtph_ps(__m256i(bits)); }
inline Shorts round_to_half(Floats a) {
  return Shorts(_mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}

inline Words extend(Shorts a) { return Words(_mm512_cvtepu16_epi32(__m256i(a))); }
inline Shorts narrow(Words a) { return Shorts(_mm512_cvtepi32_epi16(__m512i(a))); }

inline Words load_bytes(const void* from) {
  __m128i bytes;
  std::memcpy(&bytes, from, 16);
  return Words(_mm512_cvtepi8_epi32(bytes));
}
inline Words load_shorts(const void* from) {
  __m256i shorts;
  std::memcpy(&shorts, from, 32);
  return Words(_mm512_cvtepi16_epi32(shorts));
}
inline void store_bytes(void* to, Words a) {
  const __m128i bytes = _mm512_cvtepi32_epi8(__m512i(a));
  std::memcpy(to, &bytes, 16);
}

inline Longs multiply_low_words(Longs a, u32 b) {
  return Longs(_mm512_mul_epu32(__m512i(a), _mm512_set1_epi64(b)));
}

inline void interleave(Longs a, Longs b, Longs (&pairs)[2]) {
  const Longs first = {0, 8, 1, 9, 2, 10, 3, 11};
  pairs[0] = Longs(_mm512_permutex2var_epi64(__m512i(a), __m512i(first), __m512i(b)));
  pairs[1] = Longs(_mm512_permutex2var_epi64(__m512i(a), __m512i(first + 4), __m512i(b)));
}

}  // namespace halfstep
