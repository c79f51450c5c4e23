// The sum or mean of the rows' losses, in one block, so that it repeats bit for bit.
// Also the share that each row has in it: 1 for a sum, and 0 for a mean over no targets.
#include "common/reduce.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    xentropy_total(const GRID_CONSTANT Params params) {
  float sums[2] = {};
#pragma unroll 4
  for (i64 row = threadIdx.x; row < params.rows; row += kThreads) {
    const i64 target = params.target[row];
    const bool weighted = params.weight && target >= 0 && target < params.classes;
    sums[0] += params.losses[row];
    if (target != params.ignore_index) sums[1] += weighted ? params.weight[target] : 1.0f;
  }
  reduce<kThreads>(sums, Add{});
  if (threadIdx.x != 0) return;

  const float share = !params.mean ? 1.0f : sums[1] == 0.0f ? 0.0f : 1.0f / sums[1];
  *params.share = share;
  *params.loss = sums[0] * share;
}
