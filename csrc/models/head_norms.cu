// An RMS norm over each query head and each key head of `matrix`, in place. Forward copies those
// heads to `inputs`, unless that is null. With kBackward, `matrix` is the gradient, and `sums` is
// null or [blocks, 2, head_size]: each block's share of the factors' gradients.
// A block takes some rows, and a group of kGroup adjacent threads holds a head in its registers.
#include "common/reduce.cuh"
#include "common/values.h"
#include "common/vector.cuh"

constexpr int kOwn = 8;  // elements of a head in each thread
constexpr int kGroups = kThreads / kGroup;
using Own = float[kOwn];

__forceinline__ int column_of(int own) {
  return (own / kVector * kGroup + threadIdx.x % kGroup) * kVector + own % kVector;
}

// Elements from `size` on are left as they are.
__forceinline__ void read_head(Element* head, int size, Own& to) {
#pragma unroll
  for (int own = 0; own < kOwn; own += kVector) {
    if (column_of(own) >= size) continue;
    const auto packed = load<kVector>(head + column_of(own));
#pragma unroll
    for (int i = 0; i < kVector; ++i) to[own + i] = packed[i];
  }
}

__forceinline__ void write_head(Element* head, int size, const Own& from) {
#pragma unroll
  for (int own = 0; own < kOwn; own += kVector) {
    float values[kVector];
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] = from[own + i];
    if (column_of(own) < size) store(head + column_of(own), values);
  }
}

// Adds the groups' sums in a fixed order.
__forceinline__ void write_sums(const Own& sums, int size, float* to) {
  __shared__ float of_groups[kGroups][kGroup * kOwn + 1];
  __syncthreads();  // the queries' sums may still be being read
#pragma unroll
  for (int own = 0; own < kOwn; ++own) of_groups[threadIdx.x / kGroup][column_of(own)] = sums[own];
  __syncthreads();
  static_assert(kThreads >= kGroup * kOwn, "a thread sums one column");
  if (int(threadIdx.x) >= size) return;
  float total = 0.0f;
#pragma unroll 8
  for (int group = 0; group < kGroups; ++group) total += of_groups[group][threadIdx.x];
  to[threadIdx.x] = total;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    head_norms(const GRID_CONSTANT Params params) {
  const i64 first_row = i64(blockIdx.x) * params.block_rows, left = params.rows - first_row;
  const int rows = left < params.block_rows ? left : params.block_rows, size = params.head_size;
#pragma unroll 1
  for (int side = 0; side < 2; ++side) {
    const int heads = side ? params.kv_heads : params.heads;
    const float eps = side ? params.key_eps : params.query_eps;
    const Factor* const given = side ? params.key_factors : params.query_factors;
    Own factors, sums = {};
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      factors[own] = column_of(own) < size ? widen(given[column_of(own)]) : 0.0f;
    }

#pragma unroll 1
    for (int first = 0; first < rows * heads; first += kGroups) {
      // A group past the last head has no elements, but its warp needs it for the shuffles.
      const int at = first + threadIdx.x / kGroup, count = at < rows * heads ? size : 0;
      const i64 row = first_row + at / heads;
      const int head = side * params.heads + at % heads;
      Element* const target = params.matrix + row * params.width + head * size;
      const i64 input_at = (row * (params.heads + params.kv_heads) + head) * size;
      Own input = {}, values = {};
      read_head(kBackward ? params.inputs + input_at : target, count, input);
      if (kBackward) read_head(target, count, values);
      if (!kBackward && params.inputs) write_head(params.inputs + input_at, count, input);

      float squares = 0.0f, dot = 0.0f;
#pragma unroll
      for (int own = 0; own < kOwn; ++own) squares = fmaf(input[own], input[own], squares);
      squares = reduce<kGroup>(squares, Add());
      const float scale = count ? rsqrtf(squares / size + eps) : 0.0f;
#pragma unroll
      for (int own = 0; own < kOwn; ++own) {
        input[own] *= scale;
        sums[own] = fmaf(values[own], input[own], sums[own]);
        values[own] = (kBackward ? values[own] : input[own]) * factors[own];
        dot = fmaf(values[own], input[own], dot);
      }
      if constexpr (kBackward) {
        const float mean = reduce<kGroup>(dot, Add()) / size;
#pragma unroll
        for (int own = 0; own < kOwn; ++own) {
          values[own] = fmaf(-mean, input[own], values[own]) * scale;
        }
      }
      write_head(target, count, values);
    }
    if (kBackward && params.sums) {
      write_sums(sums, size, params.sums + (2 * i64(blockIdx.x) + side) * size);
    }
  }
}
