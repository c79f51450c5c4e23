// Each row's normalisers, its target's log-probability and what a trainer logs.
#include <cmath>
#include <limits>

#include "common/simd/kernel.h"
#include "xentropy/simd/rows.h"

namespace halfstep::xentropy {
namespace {

constexpr int kScores = 7;
// An exponential is 0 this far below the maximum. Stopping there keeps 0 * -inf out of the sums.
constexpr float kFarthest = -200;

template <class Logit>
HALFSTEP_LOOPS float largest_of(const Logit* logits, i64 begin, i64 end) {
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  Floats even = broadcast(kLowest), odd = even;
  fold_vectors(begin, end, even, odd, [&](auto lanes, Floats& largest) {
    largest = maximum(largest, lanes.only(lanes.load(logits), kLowest));
  });
  return maximum_of_lanes(maximum(even, odd));
}

// A row fits in the second-level cache, so the second pass reads no memory.
template <class Logit>
HALFSTEP_LOOPS std::array<double, kScores> score_row(const Logit* logits, i64 classes, i64 target) {
  const float before_target = largest_of(logits, 0, target);  // the first of equal logits wins
  const float largest = std::max(before_target, largest_of(logits, target, classes));
  const auto [exponentials, moment, squares, total] =
      sum_vectors<4>(0, classes, [&](auto lanes, Floats* sums) {
        const Floats x = lanes.load(logits);
        const Floats distance = maximum(broadcast(kFarthest), x - largest);
        const Floats exponential = lanes.only(exp_of(distance));
        sums[0] += exponential;
        sums[1] = multiply_add(distance, exponential, sums[1]);
        sums[2] = multiply_add(exponential, exponential, sums[2]);
        sums[3] += x;
      });
  const double chosen = FirstLanes{target, 1}.load(logits)[0], log_sum = std::log(exponentials);
  return {largest,
          log_sum,
          chosen - largest - log_sum,
          log_sum - moment / exponentials,
          std::log(squares) - 2 * log_sum,
          total / classes,
          double(chosen == largest && chosen > before_target)};
}

}  // namespace

// `out` has a row for each score, in the order that op.py gives. The rest is as in forward.
bool scores(Team team, Array logits, Array target, Array out, i64 classes, i64 row_stride,
            i64 ignore_index) {
  if (!targets_in_range(target, classes, ignore_index)) return false;
  with_type(logits.dtype, [&](auto type) {
    for_each_row(team, target.size, classes, [&](i64 row) {
      const i64 chosen = target.as<i64>()[row];
      std::array<double, kScores> own = {};
      if (chosen != ignore_index) {
        own = score_row(logits.as<decltype(type)>() + row * row_stride, classes, chosen);
      }
      for (int i = 0; i < kScores; ++i) out.row<float>(i, target.size)[row] = own[i];
    });
  });
  return true;
}
HALFSTEP_KERNEL(xentropy, scores);

}  // namespace halfstep::xentropy
