// The gradient of the logits, from them and each row's normaliser.
//
// With d the weighted, smoothed target distribution: grad = upstream * (sum(d) * softmax - d).
#include <cmath>

#include "common/simd/kernel.h"
#include "xentropy/simd/rows.h"

namespace halfstep::xentropy {
namespace {

constexpr i64 kPrefetchDistance = 1024;

struct RowFactors {
  float largest, per_exponential, per_weight, at_target;
};

template <class Logit>
HALFSTEP_LOOPS void differentiate(const Logit* logits, const float* weight, i64 classes, i64 chosen,
                                  const RowFactors row, Logit* grad) {
  const auto gradient = [&](auto lanes) {
    const Floats exponentials = exp_of(lanes.load(logits) - row.largest);
    const Floats uniform = broadcast(-row.per_weight);
    return multiply_add(exponentials, broadcast(row.per_exponential),
                        weight ? uniform * lanes.load(weight) : uniform);
  };
  // The target's element is worked out apart, so that it too is rounded only once. That comes
  // first, because the gradient may overwrite the logits.
  const FirstLanes target = {chosen, 1};
  const Floats at_target = gradient(target) - row.at_target;
  for_each_vector(0, classes, [&](auto lanes) {
    prefetch(logits, lanes.at + kPrefetchDistance);
    lanes.store(grad, gradient(lanes));
  });
  target.store(grad, at_target);
}

}  // namespace

// The arrays, and the result for a target out of range, are as in forward.
bool backward(Team team, Array logits, Array target, Array weight, Array normalisers,
              Array upstream, Array share, Array grad_logits, i64 classes, i64 row_stride,
              i64 ignore_index, double smoothing, i64 upstream_stride) {
  if (!targets_in_range(target, classes, ignore_index)) return false;
  const float* weights = weight.as<float>();
  const double all_weight = smoothing > 0 ? total_weight(weight, classes) : 0;
  const double factor = share ? *share.as<float>() : 1;
  prefer_huge_pages(grad_logits);

  with_type(logits.dtype, [&](auto type) {
    using Logit = decltype(type);
    for_each_row(team, target.size, classes, [&](i64 row) {
      Logit* grad = grad_logits.as<Logit>() + row * classes;
      const i64 chosen = target.as<i64>()[row];
      if (chosen == ignore_index) return void(std::memset(grad, 0, classes * sizeof(Logit)));

      const double scale = upstream.as<float>()[row * upstream_stride] * factor;
      const double at_target = scale * (1 - smoothing) * (weight ? weights[chosen] : 1);
      const double per_weight = scale * smoothing / classes;
      const double mass = at_target + per_weight * all_weight;
      const double log_sum = normalisers.as<float>()[target.size + row];
      const RowFactors factors = {normalisers.as<float>()[row], float(mass * std::exp(-log_sum)),
                                  float(per_weight), float(at_target)};
      differentiate(logits.as<Logit>() + row * row_stride, smoothing > 0 ? weights : nullptr,
                    classes, chosen, factors, grad);
    });
  });
  return true;
}
HALFSTEP_KERNEL(xentropy, backward);

}  // namespace halfstep::xentropy
