// Finds a block's share of a launch that covers many tensors. The host side is cuda/_table.py.
#pragma once

#include "common/portability.cuh"

struct Tile {
  int tensor;  // index into the arrays of Params
  i64 start;   // first element
  int size;    // at least 1
};

// The search is the same in all threads, so its reads of Params are broadcast from constant cache.
template <int kTileElements, int kCapacity>
__forceinline__ Tile find_tile(const i64 (&sizes)[kCapacity],
                               const int (&first_blocks)[kCapacity]) {
  const int block = blockIdx.x;
  // The last tensor that starts at or before this block: that passes over empty ones.
  int tensor = 0;
#pragma unroll
  for (int candidates = kCapacity; candidates > 1; candidates -= candidates / 2) {
    if (first_blocks[tensor + candidates / 2] <= block) tensor += candidates / 2;
  }
  const i64 start = i64(block - first_blocks[tensor]) * kTileElements;
  const i64 left = sizes[tensor] - start;
  return {tensor, start, left < kTileElements ? int(left) : kTileElements};
}

// Whether N elements at a time may be moved with the functions of vector.cuh.
template <int N, class... T>
__forceinline__ bool are_aligned(const T*... pointers) {
  return ((u64(pointers) % (N * sizeof(T) < 16 ? N * sizeof(T) : 16)) | ...) == 0;
}
