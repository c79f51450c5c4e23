// dropout(softmax(scale * scores + bias)) on padded sequences, between two batched products.
// `scores` is [heads, sequences, length, length], with a length that is a multiple of 8. With
// kBackward it also turns the weights' gradients into the scores'. `scores` is overwritten.
//
// `bias` is null, or [heads, 2 * reach + 1]. With kDisentangled it is [2 * heads, sequences,
// length, columns] instead: the queries' terms and the keys', by the bucket of their distance.
#include "common/dropout.cuh"
#include "common/reduce.cuh"
#include "common/values.h"
#include "common/vector.cuh"

constexpr int kGroup = 16;  // the threads that share a row, each with eight adjacent keys at a time
constexpr int kLeastBlocks = 6;  // left to itself, the compiler spills in order to fit more

struct Row {
  const Params& params;
  i64 number, matrix, first;  // of the row, of its head and sequence, and of its first score
  int query, end;
  const unsigned char* is_key;

  __forceinline__ explicit Row(const Params& params) : params(params) {
    const i64 own = i64(blockIdx.x) * (kThreads / kGroup) + threadIdx.x / kGroup;
    // A group past the last row has no keys, and only keeps the others company.
    number = own < params.rows ? own : 0, end = own < params.rows ? params.length : 0;
    matrix = number / params.length, query = number % params.length, first = number * params.length;
    is_key = params.is_key + matrix % params.sequences * params.length;
  }

  template <class Visit>
  __forceinline__ void for_own_keys(Visit visit) const {
#pragma unroll 1
    for (int key = threadIdx.x % kGroup * 8; key < end; key += kGroup * 8) visit(key);
  }

  // In disentangled attention, padding gives all of its padded sequence the same score.
  __forceinline__ bool is_constant() const { return kDisentangled && !is_key[query]; }

  __forceinline__ float score(int key, float product) const {
    if (is_constant()) return key < params.extent ? 0.0f : -infinity();
    if (!is_key[key]) return -infinity();
    const int entry = max(key - query, -params.reach) + params.reach;  // of any slot, even empty
    if constexpr (kDisentangled) {
      const float* terms = params.bias + params.buckets[entry];
      const i64 of_key = params.rows + number - query + key;
      product += terms[number * params.columns] + terms[of_key * params.columns];
    } else if (params.bias) {
      const i64 head = matrix / params.sequences;
      return fmaf(product, params.scale, params.bias[head * params.columns + entry]);
    }
    return product * params.scale;
  }

  // What dropout multiplies eight weights by.
  __forceinline__ void draw(int key, float (&factors)[8]) const {
    const u32 kept =
        params.seed ? draw_eight(*params.seed, number, key, params.keep_threshold) : ~0u;
#pragma unroll
    for (int i = 0; i < 8; ++i) factors[i] = kept >> i & 1 ? params.keep_scale : 0.0f;
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kLeastBlocks)
    softmax(const GRID_CONSTANT Params params) {
  const Row row(params);
  float* const scores = params.scores + row.first;
  float values[8], factors[8], largest = -infinity(), sums[2] = {};

  row.for_own_keys([&](int key) {
    const auto products = load<8>(scores + key);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = row.score(key + i, products[i]), largest = fmaxf(largest, values[i]);
    }
    store(scores + key, values);
  });
  largest = reduce<kGroup>(largest, Max());

  // The sum of the weights, and in backward that of their products with their gradients.
  row.for_own_keys([&](int key) {
    const auto own = load<8>(scores + key);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = exp_of(own[i] - largest), sums[0] += values[i];
    if constexpr (kBackward) {
      const auto grads = load<8>(params.grad + row.first + key);
      row.draw(key, factors);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[1] = fmaf(values[i], grads[i] * factors[i], sums[1]);
    }
  });
  reduce<kGroup>(sums, Add());

  const float inverse = 1.0f / sums[0], mean = sums[1] * inverse;
  row.for_own_keys([&](int key) {
    const auto own = load<8>(scores + key);
    float weights[8];
    row.draw(key, factors);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      weights[i] = exp_of(own[i] - largest) * inverse, values[i] = weights[i] * factors[i];
    }
    store(params.weights + row.first + key, values);
    if constexpr (kBackward) {
      const auto grads = load<8>(params.grad + row.first + key);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[i] = row.is_constant() ? 0.0f : weights[i] * (grads[i] * factors[i] - mean);
      }
      store(params.grad_scores + row.first + key, values);
    }
  });
}
