// GELU is x * cdf(x), and its slope is cdf(x) + x * density(x). Both forms find the smaller tail of
// the distribution first, so that nothing cancels where x is negative.
#pragma once

#include "common/values.h"

struct Gelu {
  Values x, cdf, density;

  Gelu(Values x, Values tail, Values density)
      : x(x), cdf(x < 0.0f ? tail : 1.0f - tail), density(density) {}

  Values value() const { return x * cdf; }
  Values slope() const { return multiply_add(x, density, cdf); }
};

inline Gelu erf_gelu(Values x) {
  const Values bell = exp_of(x * x * -0.5f);
  const Values t = 1.0f / multiply_add(x < 0.0f ? -x : x, broadcast(0.3125f), broadcast(1.0f));
  // A minimax fit of tail / bell, within 2.3e-7 of it until the bell underflows.
  Values ratio = multiply_add(broadcast(0.0351815037f), t, broadcast(-0.13516435f));
  ratio = multiply_add(ratio, t, broadcast(0.139204487f));
  ratio = multiply_add(ratio, t, broadcast(-0.0034066739f));
  ratio = multiply_add(ratio, t, broadcast(0.104778931f));
  ratio = multiply_add(ratio, t, broadcast(0.109872006f));
  ratio = multiply_add(ratio, t, broadcast(0.124869518f));
  ratio = multiply_add(ratio, t, broadcast(0.124664679f));
  return Gelu(x, ratio * (t * bell), bell * 0.39894228f);
}

// The cdf is the logistic function of kLinear * x + kCubic * x^3.
inline Gelu tanh_gelu(Values x) {
  constexpr float kLinear = 1.59576912f, kCubic = 0.0713548163f;
  // The tail is zero long before this limit, which keeps the density from being 0 * inf.
  const Values square = x * x < 256.0f ? x * x : broadcast(256.0f);
  const Values factor = multiply_add(square, broadcast(kCubic), broadcast(kLinear));
  const Values odds = exp_of((x < 0.0f ? x : -x) * factor);
  const Values body = 1.0f / (1.0f + odds), tail = odds * body;
  return Gelu(x, tail, tail * body * multiply_add(square, broadcast(2 * kCubic), factor));
}
