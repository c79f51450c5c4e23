// SGD with momentum, for the CUDA and the SIMD kernels. Its twin in Python is sgd.py.
#include "optimizers/formula.h"

struct MomentumSgd {
  static constexpr int kStates = 1;

  template <class Number>
  struct Options {
    Number sign, momentum, one_minus_dampening, nesterov;
    Number early_decay, late_decay;  // before the momentum, and after it
  };

  struct Factors {
    float rate, share;
  };

  static Factors factors(const Options<Real>& options, Real lr, Real step) {
    // The first gradient is not dampened.
    return {float(lr), float(step == 1 ? 1 : options.one_minus_dampening)};
  }

  static Values update(Values weight, Values grad, Values (&state)[kStates],
                       const Options<float>& options, const Factors& factors) {
    const Values decaying = finite_or_zero(weight);
    grad = options.sign * grad + options.early_decay * decaying;
    state[0] = options.momentum * state[0] + factors.share * grad;
    const Values change = options.nesterov != 0 ? grad + options.momentum * state[0] : state[0];
    return weight - factors.rate * (change + options.late_decay * decaying);
  }
};

HALFSTEP_FORMULA(momentum_sgd, MomentumSgd);
