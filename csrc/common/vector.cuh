// Loads and stores of N adjacent elements in the widest accesses that fit.
// N is 1, 4 or 8. The address must be aligned to min(16, N * sizeof(T)) bytes.
#pragma once

#include "common/numeric.cuh"

// Elements as they lie in memory: 16-bit ones take half the registers until they are read.
template <class T, int N>
struct Packed {
  static constexpr int kBytes = N * sizeof(T);
  static constexpr int kWords = (kBytes + 3) / 4;
  u32 words[kWords];

  __forceinline__ float operator[](int i) const {
    if constexpr (kSameType<T, float>) {
      return __uint_as_float(words[i]);
    } else {
      return widen(T{u16(words[i / 2] >> (i % 2 * 16))});
    }
  }
};

template <int N, bool kConstant, class T>
__forceinline__ Packed<T, N> load_packed(const T* from) {
  Packed<T, N> packed;
  if constexpr (N == 1 && kSameType<T, float>) {
    packed.words[0] = __float_as_uint(*from);
  } else if constexpr (N == 1) {
    packed.words[0] = from->bits;
  } else if constexpr (Packed<T, N>::kBytes == 8) {
    load_8_bytes(from, packed.words);
  } else {
#pragma unroll
    for (int word = 0; word < Packed<T, N>::kWords; word += 4) {
      const T* part = from + word * 4 / sizeof(T);
      kConstant ? load_constant_16_bytes(part, packed.words + word)
                : load_16_bytes(part, packed.words + word);
    }
  }
  return packed;
}

// A pointer to const promises that nothing in this launch writes that memory.
template <int N, class T>
__forceinline__ Packed<T, N> load(const T* from) {
  return load_packed<N, true>(from);
}

template <int N, class T>
__forceinline__ Packed<T, N> load(T* from) {
  return load_packed<N, false>(from);
}

template <int N, class T>
__forceinline__ void store(T* to, const float (&values)[N]) {
  if constexpr (N == 1) {
    *to = round_to<T>(values[0]);
  } else {
    constexpr int kWords = Packed<T, N>::kWords;
    u32 words[kWords];
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if constexpr (kSameType<T, float>) {
        words[word] = __float_as_uint(values[word]);
      } else {
        words[word] = round_pair<T>(values[2 * word], values[2 * word + 1]);
      }
    }
    if constexpr (kWords == 2) {
      store_8_bytes(to, words);
    } else {
#pragma unroll
      for (int word = 0; word < kWords; word += 4) {
        store_16_bytes(to + word * 4 / sizeof(T), words + word);
      }
    }
  }
}
