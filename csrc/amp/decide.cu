// From the norm of each gradient: the norm of all, whether to skip, and what to divide them by.
// One warp.
#include "amp/scalars.h"

extern "C" __global__ void __launch_bounds__(kThreads) decide(const GRID_CONSTANT Params params) {
  double squares = 0.0;  // which no fp32 norm can overflow
#pragma unroll 4
  for (int tensor = threadIdx.x; tensor < params.count; tensor += kThreads) {
    const double norm = params.norms[tensor];
    squares += norm * norm;
  }
#pragma unroll
  for (int distance = kThreads / 2; distance > 0; distance /= 2) {
    squares += __shfl_xor_sync(0xffffffffu, squares, distance);
  }
  if (threadIdx.x > 0) return;
  *params.skipped =
      halfstep::amp::decide_step(sqrt(squares), params.earlier_norm, params.scale, params.max_norm,
                                 params.total, params.found_inf, params.divisor);
}
