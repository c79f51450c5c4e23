// Adam's formula, for the CUDA and the SIMD kernels. Its twin in Python is adam.py.
#include "optimizers/formula.h"

struct Adam {
  static constexpr int kStates = 2;

  template <class Number>
  struct Options {
    Number one_minus_beta1, beta2, one_minus_beta2;
    Number log_beta1, log_beta2;  // -inf without bias correction
    Number inner_eps, eps;        // inside the root, and after it
    Number l2_decay, decoupled_decay;
    Number folds_corrections;
  };

  struct Factors {
    float rate, inverse_root_correction, decay;
  };

  static Factors factors(const Options<Real>& options, Real lr, Real step) {
    // 1 - beta^step, in a form that keeps its digits when beta is close to 1.
    const Real correction1 = -exp_minus_one(step * options.log_beta1);
    const Real root_correction2 = square_root(-exp_minus_one(step * options.log_beta2));
    // The 2019 formula puts both corrections into the rate, so they act on eps and decay too.
    const bool folds = options.folds_corrections != 0;
    const Real rate = lr / correction1 * (folds ? root_correction2 : 1);
    return {float(rate), float(folds ? 1 : 1 / root_correction2),
            float((folds ? rate : lr) * options.decoupled_decay)};
  }

  static Values update(Values weight, Values grad, Values (&state)[kStates],
                       const Options<float>& options, const Factors& factors) {
    Values &exp_avg = state[0], &exp_avg_sq = state[1];
    const Values decaying = finite_or_zero(weight);  // a mask of -inf must not become NaN
    grad += options.l2_decay * decaying;
    exp_avg = multiply_add(broadcast(options.one_minus_beta1), grad - exp_avg, exp_avg);
    exp_avg_sq = multiply_add(options.one_minus_beta2 * grad, grad, options.beta2 * exp_avg_sq);
    const Values root = square_root(exp_avg_sq + options.inner_eps);
    const Values direction = exp_avg / (root * factors.inverse_root_correction + options.eps);
    return weight - multiply_add(broadcast(factors.rate), direction, factors.decay * decaying);
  }
};

HALFSTEP_FORMULA(adam, Adam);
HALFSTEP_COMPACT_FORMULA(compact_adam, Adam);
