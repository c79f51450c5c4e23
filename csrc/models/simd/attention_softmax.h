// Softmax and dropout on a tile of scores, which has a row for each key and a lane for each query.
// So every reduction runs down a column, and short sequences need no work across lanes.
#pragma once

#include <limits>

#include "common/simd/dropout.h"
#include "common/simd/exp.h"
#include "models/simd/attention_tiles.h"

namespace halfstep::models::attention {

constexpr i64 kBlockQueries = 64;
// A tile is this many keys of a block, so that its scores stay in cache between two products.
constexpr i64 kTileKeys = 96;
// The score of a key outside the window. It is finite, so a query that sees no key gets no NaN.
constexpr float kHidden = std::numeric_limits<float>::lowest();

struct Dropout {
  bool is_on;
  Philox philox;
  int threshold;
  float scale;
};

// Some queries of a sequence, and some of its keys.
struct Block {
  i64 first_query, queries;
  i64 first_key, keys;      // the first is a multiple of 8, where a Philox block starts
  i64 mask_row, mask_step;  // the first query's row of the mask, and the distance to the next's

  // Calls visit(tile, the tile's first row among the block's scores).
  template <class Visit>
  void for_each_tile(Visit visit) const {
    for (i64 at = 0; at < keys; at += kTileKeys) {
      const i64 count = std::min(kTileKeys, keys - at);
      visit(Block{first_query, queries, first_key + at, count, mask_row, mask_step}, at);
    }
  }
};

// Calls visit(offset in the tile, is_kept) for each key, for the vector of queries from `at` on.
template <class Visit>
inline void for_each_key(const Dropout& dropout, const Block& tile, i64 at, Visit visit) {
  const i64 keys = tile.keys;
  if (!dropout.is_on) {
#pragma GCC unroll 2
    for (i64 key = 0; key < keys; ++key) visit(key * kBlockQueries + at, Ints{} == 0);
    return;
  }
  const int least = dropout.threshold * 0x10000;
  Longs even_rows;
  for (int lane = 0; lane < kLongLanes; ++lane) {
    even_rows[lane] = tile.mask_row + (at + 2 * lane) * tile.mask_step;
  }
  for (i64 first = 0; first < keys; first += 8) {
    const Longs group = Longs{} + (tile.first_key + first) / 8;
    Longs even[4], odd[4];
    dropout.philox.draw(group, even_rows, even);
    dropout.philox.draw(group, even_rows + tile.mask_step, odd);
    Ints draws[8];  // in the high halves
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const Longs joined = Philox::joined(even[i], odd[i]);
      const Words pair = read<Words>(&joined);
      draws[2 * i] = Ints(pair << 16), draws[2 * i + 1] = Ints(pair);
    }
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      if (first + i < keys) visit((first + i) * kBlockQueries + at, draws[i] >= least);
    }
  }
}

HALFSTEP_LOOPS inline void raise_largest(const float* scores, Block tile, float* largest) {
  for (i64 at = 0; at < tile.queries; at += kLanes) {
    Floats even = load(largest + at), odd = load(scores + (tile.keys - 1) * kBlockQueries + at);
    for (i64 key = 0; key + 1 < tile.keys; key += 2) {
      even = maximum(even, load(scores + key * kBlockQueries + at));
      odd = maximum(odd, load(scores + (key + 1) * kBlockQueries + at));
    }
    store(largest + at, maximum(even, odd));
  }
}

// Turns scores into exp(score - largest), or 0 where dropped. The sums include the dropped ones.
HALFSTEP_LOOPS inline void exponentiate(float* scores, const Dropout& dropout, Block tile,
                                        const float* largest, float* sums) {
  for (i64 at = 0; at < tile.queries; at += kLanes) {
    const Floats shift = load(largest + at);
    Floats sum = {};
    for_each_key(dropout, tile, at, [&](i64 offset, Ints is_kept) {
      const Floats weight = exp_of(load(scores + offset) - shift);
      sum += weight;
      store(scores + offset, is_kept ? weight : Floats{});
    });
    store(sums + at, load(sums + at) + sum);
  }
}

// Each query's mean of its weights' gradients. The weights' sum differs from 1 by the rounding of
// the log-sum-exp, which for large scores would swamp the gradient of a weight near 1.
struct Means {
  alignas(Floats) float weighted[kBlockQueries] = {}, weights[kBlockQueries] = {};

  Floats of(i64 at) const {
    const Floats sum = load(weights + at);
    return load(weighted + at) / (sum == 0 ? broadcast(1) : sum);
  }
};

// Turns scores into weights, and takes `grads` back through dropout. `dropped` gets the weights
// after dropout.
HALFSTEP_LOOPS inline void recompute_weights(float* scores, float* grads, float* dropped,
                                             const Dropout& dropout, Block tile,
                                             const float* log_sums, Means& means) {
  const Floats scale = broadcast(dropout.scale);
  for (i64 at = 0; at < tile.queries; at += kLanes) {
    const Floats shift = load(log_sums + at);
    Floats weighted = {}, sum = {};
    for_each_key(dropout, tile, at, [&](i64 offset, Ints is_kept) {
      const Floats weight = exp_of(load(scores + offset) - shift);
      const Floats factor = is_kept ? scale : Floats{};
      const Floats grad = load(grads + offset) * factor;
      weighted = multiply_add(weight, grad, weighted), sum += weight;
      store(scores + offset, weight);
      store(grads + offset, grad);
      store(dropped + offset, weight * factor);
    });
    store(means.weighted + at, load(means.weighted + at) + weighted);
    store(means.weights + at, load(means.weights + at) + sum);
  }
}

// The scores' gradients, from the weights and theirs.
HALFSTEP_LOOPS inline void differentiate(const float* weights, const float* grads, Block tile,
                                         const Means& means, float* grad_scores) {
  Floats of_queries[kBlockQueries / kLanes];
  for (i64 at = 0; at < tile.queries; at += kLanes) of_queries[at / kLanes] = means.of(at);
  for (i64 key = 0; key < tile.keys; ++key) {
    for (i64 at = 0; at < tile.queries; at += kLanes) {
      const i64 offset = key * kBlockQueries + at;
      const Floats centred = load(grads + offset) - of_queries[u64(at) / kLanes];
      store(grad_scores + offset, load(weights + offset) * centred);
    }
  }
}

}  // namespace halfstep::models::attention
