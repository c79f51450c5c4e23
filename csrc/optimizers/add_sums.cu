// Adds up the two sums that update.cu left for each tile, in a fixed order. One block a tensor.
#include "common/reduce.cuh"

extern "C" __global__ void __launch_bounds__(kThreads) add_sums(const GRID_CONSTANT Params params) {
  const int tensor = blockIdx.x;
  const bool is_skipped = params.found_inf && *params.found_inf != 0.0f;
  const int tiles = is_skipped ? 0 : (params.sizes[tensor] + kTile - 1) / kTile;
  const float* tile_sums = params.tile_sums + 2 * i64(params.first_blocks[tensor]);

  // A large tensor gives each thread hundreds of terms: add them in double.
  double first = 0.0, second = 0.0;
  for (int tile = threadIdx.x; tile < tiles; tile += kThreads) {
    first += tile_sums[2 * i64(tile)];
    second += tile_sums[2 * i64(tile) + 1];
  }

  float sums[2] = {float(first), float(second)};
  reduce<kThreads>(sums, Add{});
  if (threadIdx.x == 0) {
    params.sums[2 * (params.first_tensor + tensor)] = sums[0];
    params.sums[2 * (params.first_tensor + tensor) + 1] = sums[1];
  }
}
