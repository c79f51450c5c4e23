// Adagrad with weight decay, for the CUDA and the SIMD kernels. Its twin in Python is adagrad.py.
#include "optimizers/formula.h"

struct DecayedAdagrad {
  static constexpr int kStates = 1;

  template <class Number>
  struct Options {
    Number eps, l2_decay, decoupled_decay;
  };

  struct Factors {
    float rate;
  };

  static Factors factors(const Options<Real>&, Real lr, Real) { return {float(lr)}; }

  static Values update(Values weight, Values grad, Values (&state)[kStates],
                       const Options<float>& options, const Factors& factors) {
    const Values decaying = finite_or_zero(weight);
    grad += options.l2_decay * decaying;
    state[0] += grad * grad;
    const Values change = grad / (square_root(state[0]) + options.eps);
    return weight - factors.rate * (change + options.decoupled_decay * decaying);
  }
};

HALFSTEP_FORMULA(decayed_adagrad, DecayedAdagrad);
