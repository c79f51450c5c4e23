// Sums down columns, where a block is a stack of equal groups of threads.
#pragma once

#include "common/reduce.cuh"

// Adds up the threads at the same place in every group. Every thread of the block must call it.
template <int kGroupThreads, int N>
__forceinline__ void sum_into_first_group(float (&values)[N]) {
#pragma unroll
  for (int distance = kGroupThreads; distance < kWarpThreads; distance *= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += __shfl_xor_sync(0xffffffffu, values[i], distance);
  }

  constexpr int kStride = kGroupThreads > kWarpThreads ? kGroupThreads : kWarpThreads;
  if constexpr (kThreads > kStride) {
    __shared__ float staged[N][kThreads];
    __syncthreads();  // the previous call's values may still be being read
#pragma unroll
    for (int i = 0; i < N; ++i) staged[i][threadIdx.x] = values[i];
    __syncthreads();
    if (threadIdx.x >= kGroupThreads) return;
#pragma unroll 1
    for (int peer = threadIdx.x + kStride; peer < kThreads; peer += kStride) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] += staged[i][peer];
    }
  }
}
