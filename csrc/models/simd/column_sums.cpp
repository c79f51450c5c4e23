// The sums over the rows of one or two matrices. A task takes a strip of columns from top to
// bottom, so no sum depends on the number of threads.
#include <algorithm>

#include "common/simd/kernel.h"
#include "common/simd/loops.h"

namespace halfstep::models {
namespace {

constexpr i64 kStrip = 512;
constexpr i64 kRowsAtOnce = 16;

template <class T, class Sum>
HALFSTEP_LOOPS void sum_strip(const T* matrix, i64 rows, i64 stride, i64 width, Sum* result) {
  alignas(Floats) float sums[kStrip] = {};
  for (i64 first = 0; first < rows; first += kRowsAtOnce) {
    const i64 end = std::min(rows, first + kRowsAtOnce);
    for_each_vector(0, width, [&](auto lanes) {
      Floats sum = {};
      for (i64 row = first; row < end; ++row) sum += lanes.load(matrix + row * stride);
      store(sums + lanes.at, load(sums + lanes.at) + sum);
    });
  }
  for_each_vector(0, width, [&](auto lanes) { lanes.store(result, load(sums + lanes.at)); });
}

void column_sums(Team team, Array first, Array second, Array first_sums, Array second_sums,
                 i64 rows) {
  const auto strips_of = [](Array sums) { return (sums.size + kStrip - 1) / kStrip; };
  const i64 first_strips = strips_of(first_sums), strips = first_strips + strips_of(second_sums);
  with_type(first.dtype, [&](auto type) {
    using T = decltype(type);
    team.sized_for(first.size + second.size).run(strips, [&](i64 strip) {
      const bool is_first = strip < first_strips;
      const Array matrix = is_first ? first : second, sums = is_first ? first_sums : second_sums;
      const i64 column = (is_first ? strip : strip - first_strips) * kStrip;
      const T* top = rows ? matrix.as<T>() + column : nullptr;
      const i64 width = std::min(kStrip, sums.size - column);
      if (sums.dtype == Dtype::kFloat) {
        sum_strip(top, rows, sums.size, width, sums.as<float>() + column);
      } else {
        sum_strip(top, rows, sums.size, width, sums.as<T>() + column);
      }
    });
  });
}
HALFSTEP_KERNEL(models, column_sums);

}  // namespace
}  // namespace halfstep::models
