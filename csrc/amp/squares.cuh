// Squares overflow fp32 from 2^64 on, long before the values do. So each sum of squares is taken
// twice, as it is and of values shrunk by a power of two, and the second stands in on overflow.
#pragma once

#include "common/numeric.cuh"

constexpr float kShrink = 0x1p-70f;

__forceinline__ float norm_from(const float (&sums)[2]) {
  return is_finite(sums[0]) ? sqrtf(sums[0]) : sqrtf(sums[1]) * (1.0f / kShrink);
}
