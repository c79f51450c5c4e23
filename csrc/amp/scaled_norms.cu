// Multiplies many tensors by one number, and sums the squares of the products, a tile per block.
// With kHasTarget the products are also stored; a target may be its source.
#include "amp/squares.cuh"
#include "common/reduce.cuh"
#include "common/table.cuh"
#include "common/vector.cuh"

constexpr int kVector = 16 / sizeof(Source);
constexpr int kInFlight = 4;

// Covers elements [begin, end) of the tile; their count is a multiple of N.
template <int N>
__forceinline__ void add_squares(Source* source, Target* target, float multiplier, int begin,
                                 int end, float (&sums)[2]) {
  constexpr int kStride = kThreads * N;
#pragma unroll 1
  for (int first = begin + threadIdx.x * N; first < end; first += kInFlight * kStride) {
    // Start every load before the first use.
    Packed<Source, N> loaded[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k * kStride < end) loaded[k] = load<N>(source + first + k * kStride);
    }

#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k * kStride >= end) continue;
      float products[N], plain = 0.0f, shrunk = 0.0f;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        products[i] = loaded[k][i] * multiplier;
        plain += products[i] * products[i];
        shrunk += (products[i] * kShrink) * (products[i] * kShrink);
      }
      sums[0] += plain;
      sums[1] += shrunk;
      if constexpr (kHasTarget) store(target + first + k * kStride, products);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    scaled_norms(const GRID_CONSTANT Params params) {
  // Find this block's elements.
  const auto [tensor, start, size] = find_tile<kTile>(params.sizes, params.first_blocks);
  Source* source = params.sources[tensor] + start;
  Target* target = kHasTarget ? params.targets[tensor] + start : nullptr;
  const float given = params.multiplier ? *params.multiplier : 1.0f;
  const float multiplier = params.inverts ? 1.0f / given : given;

  // Whole vectors where the addresses allow it, then the rest one element at a time.
  const int vectors_end = are_aligned<kVector>(source, target) ? size / kVector * kVector : 0;
  float sums[2] = {};
  add_squares<kVector>(source, target, multiplier, 0, vectors_end, sums);
  add_squares<1>(source, target, multiplier, vectors_end, size, sums);

  // Leave the tile's two sums for add_tile_sums.cu.
  reduce<kThreads>(sums, Add{});
  if (threadIdx.x == 0) {
    params.tile_sums[2 * i64(blockIdx.x)] = sums[0];
    params.tile_sums[2 * i64(blockIdx.x) + 1] = sums[1];
  }
}
