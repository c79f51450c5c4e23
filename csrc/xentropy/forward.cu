// Each row's loss and normaliser, from one read of its logits. Every sum is of distances from the
// row's maximum, so an offset that all logits share costs no digits.
#include "common/reduce.cuh"
#include "xentropy/row.cuh"

constexpr float kLowestFloat = -3.402823466e38f;

// With no least number of blocks, the compiler spills registers to fit one more on an SM.
constexpr int kLeastBlocks = kWeighted && kSmoothed ? 1024 / kThreads : 0;

extern "C" __global__ void __launch_bounds__(kThreads, kLeastBlocks)
    xentropy_forward(const GRID_CONSTANT Params params) {
  // Ignored rows are never read. Their threads stay for the reductions, as do those past the end.
  const i64 row = own_row();
  const i64 target = row < params.rows ? params.target[row] : params.ignore_index;
  const bool ignored = target == params.ignore_index;
  const bool in_range = target >= 0 && target < params.classes;
  const Logit* logits = params.logits + (ignored ? 0 : row * params.row_stride);
  const float chosen = !ignored && in_range ? widen(logits[target]) : not_a_number();

  // Online softmax: a running maximum, and the sum of exponentials relative to it. Starting from a
  // finite maximum keeps logits of -inf from making NaN.
  float maximum = kLowestFloat;
  float sums[kSmoothed ? 2 : 1] = {};  // with smoothing, also the weighted distances below it
  float weight_seen = 0.0f;
  const auto raise_distances = [&](float from, float to) {
    if (weight_seen != 0.0f) sums[kSmoothed] = fmaf(to - from, weight_seen, sums[kSmoothed]);
  };
  for_each_logit(logits, ignored ? 0 : params.classes, [&](auto length, int column, auto x) {
    constexpr int kLength = decltype(length)::kValue;
    const float before = maximum;
#pragma unroll
    for (int i = 0; i < kLength; ++i) maximum = fmaxf(maximum, x[i]);
    if constexpr (kSmoothed) raise_distances(before, maximum);
    float exponentials = 0.0f;
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      exponentials += exp_of(x[i] - maximum);
      if constexpr (kSmoothed) {
        sums[kSmoothed] -= class_weight(params, column + i) * (x[i] - maximum);
        if constexpr (kWeighted) weight_seen += class_weight(params, column + i);
      }
    }
    if constexpr (kSmoothed && !kWeighted) weight_seen += kLength;
    sums[0] = fmaf(sums[0], exp_of(before - maximum), exponentials);
  });

  // Merge the threads.
  const float row_maximum = reduce<kRowThreads>(maximum, Max{});
  sums[0] *= exp_of(maximum - row_maximum);
  if constexpr (kSmoothed) raise_distances(maximum, row_maximum);
  reduce<kRowThreads>(sums, Add{});
  if (threadIdx.x % kRowThreads != 0 || row >= params.rows) return;

  const float log_sum = logf(sums[0]);
  float loss = (row_maximum - chosen + log_sum) * (in_range ? class_weight(params, target) : 1.0f);
  if constexpr (kSmoothed) {
    const float uniform = log_sum * total_weight(params) + sums[kSmoothed];
    loss = (1.0f - params.smoothing) * loss + params.smoothing / params.classes * uniform;
  }
  params.losses[row] = ignored ? 0.0f : loss;
  params.normalisers[row] = ignored ? 0.0f : row_maximum;
  params.normalisers[params.rows + row] = ignored ? 0.0f : log_sum;
}
