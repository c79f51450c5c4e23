// Adam on many tensors: unscale and clip, update, and write the rounded copy, in one pass.
#include <cmath>
#include <limits>
#include <type_traits>

#include "common/simd/loops.h"
#include "common/simd/memory.h"
#include "optimizers/simd/kernels.h"

namespace halfstep::optimizers {
namespace {

constexpr i64 kTile = 1 << 17;

struct Factors {
  float inverse_scale, l2_decay, one_minus_beta1, beta2, one_minus_beta2, inner_eps, eps;
  float rate, inverse_root_correction, decay;  // these depend on the tensor's step count
};

// With refresh the weights are masters, and a copy that was changed from outside overrides them.
template <class Weight, class Grad, class Copy>
HALFSTEP_LOOPS void update(Weight* weights, const Grad* grads, float* exp_avgs, float* exp_avg_sqs,
                           Copy* copies, bool refresh, Tile tile, const Factors factors) {
  constexpr bool kHasCopy = !std::is_same_v<Copy, Absent>;
  for_each_vector(tile.begin, tile.end, [&](auto lanes) {
    Floats weight = lanes.load(weights);
    if constexpr (kHasCopy) {
      if (refresh) {
        const Floats copy = lanes.load(copies);
        weight = rounded_to<Copy>(weight) == copy ? weight : copy;
      }
    }
    // A mask of -inf must not become NaN.
    const Floats decaying = weight - weight == 0 ? weight : Floats{};
    const Floats grad = lanes.load(grads) * factors.inverse_scale + factors.l2_decay * decaying;
    Floats exp_avg = lanes.load(exp_avgs);
    exp_avg = multiply_add(broadcast(factors.one_minus_beta1), grad - exp_avg, exp_avg);
    const Floats exp_avg_sq =
        multiply_add(factors.one_minus_beta2 * grad, grad, factors.beta2 * lanes.load(exp_avg_sqs));
    const Floats root = square_root(exp_avg_sq + factors.inner_eps);
    const Floats direction = exp_avg / (root * factors.inverse_root_correction + factors.eps);
    weight -= multiply_add(broadcast(factors.rate), direction, factors.decay * decaying);

    lanes.store(weights, weight);
    lanes.store(exp_avgs, exp_avg);
    lanes.store(exp_avg_sqs, exp_avg_sq);
    if constexpr (kHasCopy) lanes.store(copies, weight);
  });
}

// Moments decay into the subnormal range wherever gradients stay zero. Taking them as zero is safe
// only if what that can remove from the denominator is below the last digit of eps.
bool eps_hides_subnormals(double eps, double beta2, bool eps_inside_root) {
  const double lost_square = std::numeric_limits<float>::min() / (1 - beta2);
  return (eps_inside_root ? lost_square : std::sqrt(lost_square)) < eps * 0x1p-24;
}

}  // namespace

void adam(Team team, const Arrays& weights, const Arrays& grads, const Arrays& exp_avgs,
          const Arrays& exp_avg_sqs, const Arrays& copies, const Arrays& steps, double lr,
          double beta1, double beta2, double eps, double weight_decay, bool decoupled,
          bool bias_correction, double grad_scale, Array found_inf, bool refresh, i64 step,
          bool folds_corrections, bool eps_inside_root) {
  if (found_inf && *found_inf.as<float>() != 0) return;
  const Tiling tiling(weights, kTile);
  std::vector<Factors> factors(weights.size());
  for (std::size_t tensor = 0; tensor < weights.size(); ++tensor) {
    const double count = steps.empty() ? double(step) : ++*steps[tensor].as<float>();
    const double correction1 = bias_correction ? 1 - std::pow(beta1, count) : 1;
    const double root_correction2 = bias_correction ? std::sqrt(1 - std::pow(beta2, count)) : 1;
    // The 2019 formula folds both corrections into the rate, so they also act on eps and the decay.
    const double rate = lr / correction1 * (folds_corrections ? root_correction2 : 1);
    Factors& own = factors[tensor];
    own.inverse_scale = 1 / grad_scale;
    own.l2_decay = decoupled ? 0 : weight_decay;
    own.one_minus_beta1 = 1 - beta1;
    own.beta2 = beta2;
    own.one_minus_beta2 = 1 - beta2;
    own.inner_eps = eps_inside_root ? eps : 0;
    own.eps = eps_inside_root ? 0 : eps;
    own.rate = rate;
    own.inverse_root_correction = folds_corrections ? 1 : 1 / root_correction2;
    own.decay = decoupled ? (folds_corrections ? rate : lr) * weight_decay : 0;
  }

  team = team.flushing_subnormals(eps_hides_subnormals(eps, beta2, eps_inside_root));
  team.sized_for(tiling.elements).run(tiling.tiles.size(), [&](i64 task) {
    const Tile tile = tiling.tiles[task];
    const i64 tensor = tile.tensor;
    const Array copy = copies.empty() ? Array{} : copies[tensor];
    with_type(weights[tensor].dtype, [&](auto weight_type) {
      with_type(grads[tensor].dtype, [&](auto grad_type) {
        with_optional_type(copy.dtype, [&](auto copy_type) {
          update(weights[tensor].as<decltype(weight_type)>(),
                 grads[tensor].as<decltype(grad_type)>(), exp_avgs[tensor].as<float>(),
                 exp_avg_sqs[tensor].as<float>(), copy.as<decltype(copy_type)>(), refresh, tile,
                 factors[tensor]);
        });
      });
    });
  });
}

}  // namespace halfstep::optimizers
