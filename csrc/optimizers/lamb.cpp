// LAMB's formula, for the CUDA and the SIMD kernels. Its twin in Python is lamb.py.
#include "optimizers/formula.h"

struct Lamb {
  static constexpr int kStates = 2;

  template <class Number>
  struct Options {
    Number beta1, gradient_share, beta2, one_minus_beta2;
    Number log_beta1, log_beta2;  // -inf without bias correction
    Number eps, l2_decay, decoupled_decay;
    Number rescales;
  };

  struct Factors {
    float rate, inverse_correction, inverse_root_correction;
  };

  static Factors factors(const Options<Real>& options, Real lr, Real step) {
    return {float(lr), float(-1 / exp_minus_one(step * options.log_beta1)),
            float(1 / square_root(-exp_minus_one(step * options.log_beta2)))};
  }

  // The second pass works this out again, which is cheaper than storing it.
  static Values direction(Values decaying, const Values (&state)[kStates],
                          const Options<float>& options, const Factors& factors) {
    const Values root = square_root(state[1]) * factors.inverse_root_correction + options.eps;
    return state[0] * factors.inverse_correction / root + options.decoupled_decay * decaying;
  }

  static void measure(Values weight, Values grad, Values (&state)[kStates],
                      const Options<float>& options, const Factors& factors, Values (&terms)[2]) {
    const Values decaying = finite_or_zero(weight);  // a mask of -inf counts in no norm
    grad += options.l2_decay * decaying;
    state[0] = multiply_add(broadcast(options.gradient_share), grad, options.beta1 * state[0]);
    state[1] = multiply_add(options.one_minus_beta2 * grad, grad, options.beta2 * state[1]);
    terms[0] = decaying;
    terms[1] = direction(decaying, state, options, factors);
  }

  static Factors rescaled(const Options<Real>& options, Factors factors, const float* sums) {
    const auto is_usable = [](float sum) { return sum > 0 && sum - sum == 0; };
    if (options.rescales != 0 && is_usable(sums[0]) && is_usable(sums[1])) {
      factors.rate *= square_root(Real(sums[0])) / square_root(Real(sums[1]));
    }
    return factors;
  }

  static Values update(Values weight, Values, Values (&state)[kStates],
                       const Options<float>& options, const Factors& factors) {
    return weight - factors.rate * direction(finite_or_zero(weight), state, options, factors);
  }
};

HALFSTEP_MEASURE(lamb, Lamb);
HALFSTEP_FORMULA(lamb, Lamb);
