// An RMS norm over each query head and each key head of a matrix, in place.
#include <algorithm>
#include <cmath>

#include "common/simd/kernel.h"
#include "common/simd/loops.h"
#include "common/simd/memory.h"

namespace halfstep::models {
namespace {

// The queries or the keys of a row.
struct Side {
  i64 heads, size;
  const float* factors;
  float eps;

  float scale_of(Floats squares) const { return 1 / std::sqrt(sum_of_lanes(squares) / size + eps); }
};

template <class T>
HALFSTEP_LOOPS void normalize(T* head, Side side) {
  for (i64 left = side.heads; left > 0; --left, head += side.size) {
    Floats squares = {};
    for_each_vector(0, side.size, [&](auto lanes) {
      const Floats input = lanes.load(head);
      squares = multiply_add(input, input, squares);
    });
    const float scale = side.scale_of(squares);
    for_each_vector(0, side.size, [&](auto lanes) {
      lanes.store(head, lanes.load(head) * scale * lanes.load(side.factors));
    });
  }
}

template <class T>
HALFSTEP_LOOPS void differentiate(T* grad, const T* head, Side side, float* sums) {
  for (i64 left = side.heads; left > 0; --left, head += side.size, grad += side.size) {
    Floats squares = {}, dots = {};
    for_each_vector(0, side.size, [&](auto lanes) {
      const Floats input = lanes.load(head);
      squares = multiply_add(input, input, squares);
      dots = multiply_add(lanes.load(grad) * lanes.load(side.factors), input, dots);
    });
    const float scale = side.scale_of(squares), mean = sum_of_lanes(dots) * scale / side.size;
    for_each_vector(0, side.size, [&](auto lanes) {
      const Floats normed = lanes.load(head) * scale, upstream = lanes.load(grad);
      if (sums) lanes.store(sums, multiply_add(upstream, normed, lanes.load(sums)));
      lanes.store(grad, (upstream * lanes.load(side.factors) - normed * mean) * scale);
    });
  }
}

void widen_factors(Array factors, float* to) {
  with_type(factors.dtype, [&](auto type) {
    for_each_vector(0, factors.size,
                    [&](auto lanes) { lanes.store(to, lanes.load(factors.as<decltype(type)>())); });
  });
}

// Forward copies the queries and keys to `inputs`, unless that is None. In backward `matrix` is the
// gradient, and `sums` is None or [tasks, 2, head size]: each task's share of the factors'.
void head_norms(Team team, Array matrix, Array inputs, Array query_factors, Array key_factors,
                Array sums, i64 task_rows, i64 heads, i64 kv_heads, float query_eps, float key_eps,
                bool backward) {
  const i64 size = query_factors.size, columns = (heads + kv_heads) * size;
  const i64 width = columns + kv_heads * size, rows = matrix.size / width;
  const Scratch<float> factors(2, size);
  widen_factors(query_factors, factors[0]), widen_factors(key_factors, factors[1]);
  const Side sides[] = {{heads, size, factors[0], query_eps},
                        {kv_heads, size, factors[1], key_eps}};
  with_type(matrix.dtype, [&](auto type) {
    using T = decltype(type);
    team.sized_for(matrix.size).run((rows + task_rows - 1) / task_rows, [&](i64 task) {
      if (sums) std::fill_n(sums.row<float>(2 * task, size), 2 * size, 0.0f);
      for (i64 row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); ++row) {
        T *const target = matrix.row<T>(row, width), *const input = inputs.row<T>(row, columns);
        if (input && !backward) std::copy_n(target, columns, input);
        for (i64 side = 0; side < 2; ++side) {
          const i64 at = side * heads * size;
          if (backward) {
            differentiate(target + at, input + at, sides[side],
                          sums.row<float>(2 * task + side, size));
          } else {
            normalize(target + at, sides[side]);
          }
        }
      }
    });
  });
}
HALFSTEP_KERNEL(models, head_norms);

}  // namespace
}  // namespace halfstep::models
