// Reductions over groups of adjacent threads: shuffles within a warp, shared memory across warps.
// The order of operations is fixed, so results repeat bit for bit.
#pragma once

#include "common/portability.cuh"

constexpr int kWarpThreads = 32;

struct Add {
  __forceinline__ float operator()(float a, float b) const { return a + b; }
};
struct Max {
  __forceinline__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

template <int kLanes, class Op>
__forceinline__ float reduce_lanes(float value, Op op) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = op(value, __shfl_xor_sync(0xffffffffu, value, distance));
  }
  return value;
}

// Leaves each group's N results in all of its threads. Every thread of the block must call it.
template <int kGroupThreads, int N, class Op>
__forceinline__ void reduce(float (&values)[N], Op op) {
  static_assert((kGroupThreads & (kGroupThreads - 1)) == 0, "groups are a power of two");
  constexpr int kLanes = kGroupThreads < kWarpThreads ? kGroupThreads : kWarpThreads;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = reduce_lanes<kLanes>(values[i], op);

  if constexpr (kGroupThreads > kWarpThreads) {
    constexpr int kGroupWarps = kGroupThreads / kWarpThreads;
    __shared__ float of_warp[N][kThreads / kWarpThreads];
    const int warp = threadIdx.x / kWarpThreads;
    const int lane = threadIdx.x % kWarpThreads;
    __syncthreads();  // the previous call's results may still be being read
    if (lane == 0) {
#pragma unroll
      for (int i = 0; i < N; ++i) of_warp[i][warp] = values[i];
    }
    __syncthreads();
    const int peer = warp / kGroupWarps * kGroupWarps + lane % kGroupWarps;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = reduce_lanes<kGroupWarps>(of_warp[i][peer], op);
  }
}

template <int kGroupThreads, class Op>
__forceinline__ float reduce(float value, Op op) {
  float values[1] = {value};
  reduce<kGroupThreads>(values, op);
  return values[0];
}
