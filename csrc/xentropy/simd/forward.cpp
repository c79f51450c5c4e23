// Each row's loss and normaliser, from one read of its logits; and the losses' total. Every sum is
// of distances from the row's maximum, so an offset that all logits share costs no digits.
#include <cmath>
#include <limits>

#include "common/simd/kernel.h"
#include "xentropy/simd/rows.h"

namespace halfstep::xentropy {
namespace {

// Small enough that the second pass over a block finds it in the first-level cache.
constexpr i64 kBlock = 2048;
constexpr float kLowest = std::numeric_limits<float>::lowest();

struct RowSums {
  float largest = kLowest;  // finite, so that logits of -inf make no NaN
  double exponentials = 0;  // relative to the largest
  double distances = 0;     // below the largest, weighted; only for smoothing
};

// Online softmax, a block at a time: one exponential for each logit.
template <bool kSmoothed, class Logit>
HALFSTEP_LOOPS RowSums sum_row(const Logit* logits, const float* weight, i64 classes) {
  RowSums row;
  double weight_seen = 0;
  for (i64 begin = 0; begin < classes; begin += kBlock) {
    const i64 end = std::min(begin + kBlock, classes);
    Floats even = broadcast(kLowest), odd = even;
    fold_vectors(begin, end, even, odd, [&](auto lanes, Floats& largest) {
      largest = maximum(largest, lanes.only(lanes.load(logits), kLowest));
    });
    const float largest = maximum_of_lanes(maximum(even, odd));
    if (largest > row.largest) {
      if (begin > 0) row.exponentials *= std::exp(double(row.largest) - largest);
      row.distances += (largest - double(row.largest)) * weight_seen;
      row.largest = largest;
    }

    const auto block = sum_vectors<kSmoothed ? 3 : 1>(begin, end, [&](auto lanes, Floats* sums) {
      prefetch(logits, lanes.at + kBlock);
      const Floats shifted = lanes.load(logits) - row.largest;
      sums[0] += lanes.only(exp_of(shifted));
      if constexpr (kSmoothed) {
        sums[1] -= lanes.only(weight ? shifted * lanes.load(weight) : shifted);
        if (weight) sums[2] += lanes.load(weight);
      }
    });
    row.exponentials += block[0];
    if constexpr (kSmoothed) {
      row.distances += block[1];
      weight_seen += weight ? block[2] : end - begin;
    }
  }
  return row;
}

}  // namespace

// Each row's loss and normalisers, as op.py describes them. Rows of logits are row_stride elements
// apart, and the other arrays are contiguous. Ignored rows are never read, so NaN in them cannot
// leak. If a target is out of range, it does nothing and returns false.
bool forward(Team team, Array logits, Array target, Array weight, Array losses, Array normalisers,
             i64 classes, i64 row_stride, i64 ignore_index, double smoothing) {
  if (!targets_in_range(target, classes, ignore_index)) return false;
  const float* weights = weight.as<float>();
  const double all_weight = smoothing > 0 ? total_weight(weight, classes) : 0;

  with_type(logits.dtype, [&](auto type) {
    for_each_row(team, target.size, classes, [&](i64 row) {
      const i64 chosen = target.as<i64>()[row];
      double loss = 0, largest = 0, log_sum = 0;
      if (chosen != ignore_index) {
        const auto* x = logits.as<decltype(type)>() + row * row_stride;
        const RowSums sums = smoothing > 0 ? sum_row<true>(x, weights, classes)
                                           : sum_row<false>(x, weights, classes);
        largest = sums.largest, log_sum = std::log(sums.exponentials);
        const double margin = largest - FirstLanes{chosen, 1}.load(x)[0];
        loss = (margin + log_sum) * (weight ? weights[chosen] : 1);
        if (smoothing > 0) {
          const double uniform = log_sum * all_weight + sums.distances;
          loss = (1 - smoothing) * loss + smoothing / classes * uniform;
        }
      }
      losses.as<float>()[row] = loss;
      normalisers.as<float>()[row] = largest;
      normalisers.as<float>()[target.size + row] = log_sum;
    });
  });
  return true;
}
HALFSTEP_KERNEL(xentropy, forward);

// The sum or mean of the losses that forward gave for these targets, and the share each has in it.
void total(Team, Array losses, Array target, Array weight, Array loss, Array share,
           i64 ignore_index, bool mean) {
  double sum = 0, divisor = 0;
  for (i64 row = 0; row < losses.size; ++row) {
    const i64 chosen = target.as<i64>()[row];
    const bool weighted = chosen >= 0 && chosen < weight.size;
    sum += losses.as<float>()[row];
    if (chosen != ignore_index) divisor += weighted ? weight.as<float>()[chosen] : 1;
  }
  const double factor = !mean ? 1 : divisor == 0 ? 0 : 1 / divisor;
  *share.as<float>() = factor;
  *loss.as<float>() = sum * factor;
}
HALFSTEP_KERNEL(xentropy, total);

}  // namespace halfstep::xentropy
