// Turns the sums that scaled_norms.cu left for each tile into one norm for each tensor, a block
// each.
#include "amp/squares.cuh"
#include "common/reduce.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    add_tile_sums(const GRID_CONSTANT Params params) {
  const int tensor = blockIdx.x;
  const int tiles = (params.sizes[tensor] + kTile - 1) / kTile;
  const float* tile_sums = params.tile_sums + 2 * i64(params.first_blocks[tensor]);

  // A large tensor gives each thread hundreds of terms: add them in double.
  double plain = 0.0, shrunk = 0.0;
#pragma unroll 4
  for (int tile = threadIdx.x; tile < tiles; tile += kThreads) {
    plain += tile_sums[2 * i64(tile)];
    shrunk += tile_sums[2 * i64(tile) + 1];
  }

  float sums[2] = {float(plain), float(shrunk)};
  reduce<kThreads>(sums, Add{});
  if (threadIdx.x == 0) params.norms[params.first_tensor + tensor] = norm_from(sums);
}
