// What the SIMD kernels of all formulas share: their options, and their elements' types.
#pragma once

#include <array>

#include "common/simd/kernel.h"
#include "common/simd/loops.h"
#include "common/simd/memory.h"

namespace halfstep::optimizers {

constexpr i64 kTile = 1 << 17;

template <class Formula, class Number>
auto options_from(const Reals& values) {
  typename Formula::template Options<Number> options;
  std::array<Number, sizeof options / sizeof(Number)> numbers;
  for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i] = values.at(i);
  std::memcpy(&options, numbers.data(), sizeof options);
  return options;
}

// A tensor whose elements are of type T. For Absent, the type is looked up at each access:
// compiling a loop for each mix of types would take several times as long, for mixes that are rare.
template <class T>
struct Elements {
  Array array;

  template <class Lanes>
  Floats load(Lanes lanes) const {
    Floats values;
    visit([&](auto type) { values = lanes.load(array.as<decltype(type)>()); });
    return values;
  }

  template <class Lanes>
  void store(Lanes lanes, Floats values) const {
    visit([&](auto type) { lanes.store(array.as<decltype(type)>(), values); });
  }

  void prefetch(i64 at) const {
    visit([&](auto type) { halfstep::prefetch(array.as<decltype(type)>(), at); });
  }

  template <class Visit>
  void visit(Visit with) const {
    if constexpr (std::is_same_v<T, Absent>) {
      with_type(array.dtype, with);
    } else {
      with(T{});
    }
  }
};

}  // namespace halfstep::optimizers
