// What both directions of the SIMD cross-entropy share.
#pragma once

#include <algorithm>

#include "common/simd/exp.h"
#include "common/simd/loops.h"
#include "common/simd/memory.h"
#include "common/simd/team.h"

namespace halfstep::xentropy {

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
