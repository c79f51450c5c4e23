// A formula that only measures, for an optimizer that clips. Its twin is gradient_norm.py.
#include "optimizers/formula.h"

struct GradientNorm {
  static constexpr int kStates = 0;

  template <class Number>
  struct Options {
    Number shrink;
  };

  struct Factors {
    float unused;
  };

  static Factors factors(const Options<Real>&, Real, Real) { return {}; }

  static void measure(Values, Values grad, Values*, const Options<float>& options, const Factors&,
                      Values (&terms)[2]) {
    terms[0] = grad;
    terms[1] = grad * options.shrink;
  }
};

HALFSTEP_MEASURE(gradient_norm, GradientNorm);
