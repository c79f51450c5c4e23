// For many tensors: a weight that is no longer its master, rounded, replaces that master.
#include "common/table.cuh"
#include "common/vector.cuh"
#include "common/weight_storage.h"

constexpr int kVector = 8;

// Covers elements [begin, end) of the tile; their count is a multiple of N.
template <int N>
__forceinline__ void take_over(float* master, const Weight* weight, int begin, int end) {
#pragma unroll 1
  for (int at = begin + threadIdx.x * N; at < end; at += kThreads * N) {
    const auto masters = load<N>(master + at);
    const auto weights = load<N>(weight + at);
    float values[N];
    bool any_edited = false;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const bool edited = is_edited<Weight>(masters[i], weights[i]);
      values[i] = edited ? weights[i] : masters[i];
      any_edited |= edited;
    }
    if (any_edited) store(master + at, values);  // almost never, so the pass only reads
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) refresh(const GRID_CONSTANT Params params) {
  const auto [tensor, start, size] = find_tile<kTile>(params.sizes, params.first_blocks);
  float* master = params.masters[tensor] + start;
  const Weight* weight = params.weights[tensor] + start;

  // Whole vectors where the addresses allow it, then the rest one element at a time.
  const int vectors_end = are_aligned<kVector>(master, weight) ? size / kVector * kVector : 0;
  take_over<kVector>(master, weight, 0, vectors_end);
  take_over<1>(master, weight, vectors_end, size);
}
