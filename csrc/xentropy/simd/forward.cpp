// Each row's loss and log-sum-exp, from one read of its logits; and the losses' total.
#include <cmath>
#include <limits>

#include "xentropy/simd/kernels.h"
#include "xentropy/simd/rows.h"

namespace halfstep::xentropy {
namespace {

// Small enough that the second pass over a block finds it in the first-level cache.
constexpr i64 kBlock = 2048;
constexpr float kLowest = std::numeric_limits<float>::lowest();

struct RowSums {
  float largest = kLowest;  // finite, so that logits of -inf make no NaN
  double exponentials = 0;  // relative to the largest
  double weighted_logits = 0;
};

// Online softmax, a block at a time: one exponential for each logit.
template <class Logit>
HALFSTEP_LOOPS RowSums sum_row(const Logit* logits, const float* weight, i64 classes) {
  struct Survey {
    Floats largest = broadcast(kLowest), sum = {};
  };
  RowSums row;
  for (i64 begin = 0; begin < classes; begin += kBlock) {
    const i64 end = std::min(begin + kBlock, classes);
    Survey even, odd;
    fold_vectors(begin, end, even, odd, [&](auto lanes, Survey& survey) {
      const Floats x = lanes.load(logits);
      survey.largest = maximum(survey.largest, lanes.only(x, kLowest));
      survey.sum += weight ? x * lanes.load(weight) : x;
    });
    row.weighted_logits += sum_of_lanes(even.sum + odd.sum);
    const float largest = maximum_of_lanes(maximum(even.largest, odd.largest));
    if (largest > row.largest) {
      if (begin > 0) row.exponentials *= std::exp(double(row.largest) - largest);
      row.largest = largest;
    }

    row.exponentials += sum_vectors<1>(begin, end, [&](auto lanes, Floats* sums) {
      prefetch(logits, lanes.at + kBlock);
      sums[0] += lanes.only(exp_of(lanes.load(logits) - row.largest));
    })[0];
  }
  return row;
}

}  // namespace

bool forward(Team team, Array logits, Array target, Array weight, Array losses, Array log_sum_exp,
             i64 classes, i64 row_stride, i64 ignore_index, double smoothing) {
  if (!targets_in_range(target, classes, ignore_index)) return false;
  const float* weights = weight.as<float>();
  const double all_weight = smoothing > 0 ? total_weight(weight, classes) : 0;

  with_type(logits.dtype, [&](auto type) {
    for_each_row(team, target.size, classes, [&](i64 row) {
      const i64 chosen = target.as<i64>()[row];
      double loss = 0, normaliser = 0;
      if (chosen != ignore_index) {
        const auto* x = logits.as<decltype(type)>() + row * row_stride;
        const RowSums sums = sum_row(x, smoothing > 0 ? weights : nullptr, classes);
        const double log_sum = std::log(sums.exponentials);
        normaliser = sums.largest + log_sum;
        const double margin = double(sums.largest) - FirstLanes{chosen, 1}.load(x)[0];
        loss = (margin + log_sum) * (weight ? weights[chosen] : 1);
        if (smoothing > 0) {
          const double uniform = normaliser * all_weight - sums.weighted_logits;
          loss = (1 - smoothing) * loss + smoothing / classes * uniform;
        }
      }
      losses.as<float>()[row] = loss;
      log_sum_exp.as<float>()[row] = normaliser;
    });
  });
  return true;
}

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

}  // namespace halfstep::xentropy
