// Each row's normalisers, its target's log-probability and what a trainer logs, from one read of
// its logits. `scores` has a row for each of these, in the order that op.py gives.
#include "common/reduce.cuh"
#include "xentropy/row.cuh"

constexpr float kLowestFloat = -3.402823466e38f;
// An exponential is 0 this far below the maximum. Stopping there keeps 0 * -inf out of the sums.
constexpr float kFarthest = -200.0f;

// With d a logit's distance from the maximum: the sums of e^d, d e^d and e^2d, and of the logits.
enum { kExponentials, kMoment, kSquares, kLogits, kSums };

__forceinline__ void raise_maximum(float (&sums)[kSums], float from, float to) {
  const float shift = fmaxf(from - to, kFarthest), factor = exp_of(shift);
  sums[kMoment] = fmaf(shift, sums[kExponentials], sums[kMoment]) * factor;
  sums[kExponentials] *= factor;
  sums[kSquares] *= factor * factor;
}

// With no least number of blocks, the compiler may spill registers to fit one more on an SM.
extern "C" __global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    xentropy_scores(const GRID_CONSTANT Params params) {
  // Ignored rows are never read. Their threads stay for the reductions, as do those past the end.
  const i64 row = own_row();
  const i64 target = row < params.rows ? params.target[row] : params.ignore_index;
  const bool ignored = target == params.ignore_index;
  const bool in_range = target >= 0 && target < params.classes;
  const Logit* logits = params.logits + (ignored ? 0 : row * params.row_stride);
  const float chosen = !ignored && in_range ? widen(logits[target]) : not_a_number();

  // Online softmax. Also the largest logit before the target, since the first of equal ones wins.
  float maximum = kLowestFloat, before_target = kLowestFloat;
  float sums[kSums] = {};
  for_each_logit(logits, ignored ? 0 : params.classes, [&](auto length, int column, auto x) {
    constexpr int kLength = decltype(length)::kValue;
    const int target_offset = (in_range ? int(target) : 0) - column;
    const float earlier = maximum;
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      maximum = fmaxf(maximum, x[i]);
      if (i < target_offset) before_target = fmaxf(before_target, x[i]);
    }
    raise_maximum(sums, earlier, maximum);
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      const float distance = x[i] - maximum, exponential = exp_of(distance);
      sums[kExponentials] += exponential;
      sums[kMoment] = fmaf(fmaxf(distance, kFarthest), exponential, sums[kMoment]);
      sums[kSquares] = fmaf(exponential, exponential, sums[kSquares]);
      sums[kLogits] += x[i];
    }
  });

  // Merge the threads.
  float largest[2] = {maximum, before_target};
  reduce<kRowThreads>(largest, Max{});
  raise_maximum(sums, maximum, largest[0]);
  reduce<kRowThreads>(sums, Add{});
  if (threadIdx.x % kRowThreads != 0 || row >= params.rows) return;

  const float log_sum = logf(sums[kExponentials]);
  const float scores[] = {
      largest[0],
      log_sum,
      chosen - largest[0] - log_sum,
      log_sum - sums[kMoment] / sums[kExponentials],
      logf(sums[kSquares]) - 2 * log_sum,
      sums[kLogits] / params.classes,
      float(chosen == largest[0] && chosen > largest[1]),
  };
#pragma unroll
  for (int i = 0; i < int(sizeof scores / sizeof(float)); ++i) {
    params.scores[i * params.rows + row] = ignored ? 0.0f : scores[i];
  }
}
