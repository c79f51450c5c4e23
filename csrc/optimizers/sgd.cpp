// SGD with no momentum, for the CUDA and the SIMD kernels. Its twin in Python is sgd.py.
#include "optimizers/formula.h"

struct Sgd {
  static constexpr int kStates = 0;

  template <class Number>
  struct Options {
    Number sign, weight_decay;
  };

  struct Factors {
    float rate;
  };

  static Factors factors(const Options<Real>&, Real lr, Real) { return {float(lr)}; }

  static Values update(Values weight, Values grad, Values*, const Options<float>& options,
                       const Factors& factors) {
    const Values change = options.sign * grad + options.weight_decay * finite_or_zero(weight);
    return weight - factors.rate * change;
  }
};

HALFSTEP_FORMULA(sgd, Sgd);
