// What both directions of the SIMD cross-entropy share.
#pragma once

#include <algorithm>

#include "common/simd/loops.h"
#include "common/simd/memory.h"
#include "common/simd/team.h"

namespace halfstep::xentropy {

// e^x for x up to 88, with a relative error of about 2e-7 + |x| / 2^26. Below -87.7 it is 0.
inline Floats exp_of(Floats x) {
  constexpr float kLog2E = 1.44269504f;
  // Adding this rounds to an integer n, and leaves n's biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  x = maximum(broadcast(-88.0f), x);
  const Floats rounded = multiply_add(x, broadcast(kLog2E), broadcast(kRounder));
  const Floats fraction = multiply_add(x, broadcast(kLog2E), kRounder - rounded);

  // A minimax fit of 2^fraction on [-0.5, 0.5].
  Floats power = multiply_add(broadcast(0.00132647273f), fraction, broadcast(0.00967151299f));
  power = multiply_add(power, fraction, broadcast(0.0555073358f));
  power = multiply_add(power, fraction, broadcast(0.240222424f));
  power = multiply_add(power, fraction, broadcast(0.693147004f));
  power = multiply_add(power, fraction, broadcast(1.0f));
  return power * Floats(Words(rounded) << 23);
}

inline bool targets_in_range(Array target, i64 classes, i64 ignore_index) {
  return std::all_of(target.as<i64>(), target.as<i64>() + target.size, [&](i64 index) {
    return index == ignore_index || (index >= 0 && index < classes);
  });
}

inline double total_weight(Array weight, i64 classes) {
  if (!weight) return classes;
  return sum_vectors<1>(
      0, classes, [&](auto lanes, Floats* sums) { sums[0] += lanes.load(weight.as<float>()); })[0];
}

// Calls visit(row) for each row. Threads take short runs of rows as they come free, because the
// ignored rows, which cost little, often lie together.
template <class Visit>
void for_each_row(Team team, i64 rows, i64 classes, Visit visit) {
  constexpr i64 kRunsPerThread = 8;
  const i64 worthwhile = std::max<i64>(1, rows * classes / kElementsPerThread);
  const i64 parts = std::min({rows, worthwhile, kRunsPerThread * team.threads()});
  // Unlikely classes have subnormal gradients, which are far too small to matter.
  team.flushing_subnormals(true).run(parts, [&](i64 part) {
    const Range own = part_of(rows, parts, part);
    for (i64 row = own.begin; row < own.end; ++row) visit(row);
  });
}

}  // namespace halfstep::xentropy
