// Transposes a square of kLanes vectors in registers.
#pragma once

#include <utility>

#include "common/simd/vector.h"

namespace halfstep {

// a[kFrom], b[kFrom], a[kFrom + 1], b[kFrom + 1], ...
template <int kFrom, int... kLane>
inline Floats zip(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFrom + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(kFrom + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

__attribute__((always_inline)) inline void transpose(Floats (&rows)[kLanes]) {
  constexpr std::make_integer_sequence<int, kLanes> kAll;
#pragma GCC unroll 4
  for (int span = 1; span < kLanes; span *= 2) {
    Floats zipped[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2], kAll);
      zipped[2 * i + 1] = zip<kLanes / 2>(rows[i], rows[i + kLanes / 2], kAll);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

}  // namespace halfstep
