// The exponential function.
#pragma once

#include "common/simd/vector.h"

namespace halfstep {

// e^x for x up to 88, with a relative error of about 2e-7 + |x| / 2^26. Below -87.7 it is 0.
inline Floats exp_of(Floats x) {
  constexpr float kLog2E = 1.44269504f;
  // Adding this rounds to an integer n, and leaves n's biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  x = maximum(broadcast(-88.0f), x);
  const Floats rounded = multiply_add(x, broadcast(kLog2E), broadcast(kRounder));
  const Floats fraction = multiply_add(x, broadcast(kLog2E), kRounder - rounded);

  // A minimax fit of 2^fraction on [-0.5, 0.5].
  Floats power = multiply_add(broadcast(0.00132647273f), fraction, broadcast(0.00967151299f));
  power = multiply_add(power, fraction, broadcast(0.0555073358f));
  power = multiply_add(power, fraction, broadcast(0.240222424f));
  power = multiply_add(power, fraction, broadcast(0.693147004f));
  power = multiply_add(power, fraction, broadcast(1.0f));
  return power * Floats(Words(rounded) << 23);
}

}  // namespace halfstep
