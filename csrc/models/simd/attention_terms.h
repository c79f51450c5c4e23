// Disentangled attention: each score has a term of its query's and one of its key's, chosen by the
// bucket of their distance. A row that is padding gives every row of its sequence the same score.
#pragma once

#include "models/simd/attention_softmax.h"

namespace halfstep::models::attention {

// One head's terms in one sequence, or their gradients.
struct Terms {
  float *of_queries, *of_keys;  // each has `width` entries for each row
  i64 width;
  const i64* positions;
  const i64* buckets;  // at distance 0
  i64 real;            // the first so many rows are real tokens
  float scale;

  HALFSTEP_LOOPS void add_to(float* scores, Block tile) const {
    for_each_entry(tile, [&](float term, i64 at) { scores[at] += scale * term; });
    const i64 queries = real_queries(tile);
    for (i64 key = real_keys(tile); key < tile.keys; ++key) {
      std::fill_n(scores + key * kBlockQueries, queries, kHidden);
    }
    clear_padding(scores, tile);
  }

  // Also clears the gradients of the padding's scores, which are constants.
  HALFSTEP_LOOPS void add(float* grad_scores, Block tile) const {
    for_each_entry(tile, [&](float& sum, i64 at) { sum += scale * grad_scores[at]; });
    clear_padding(grad_scores, tile);
  }

  void clear(i64 rows) const {
    std::fill_n(of_queries, rows * width, 0.0f);
    std::fill_n(of_keys, rows * width, 0.0f);
  }

 private:
  i64 real_queries(Block tile) const {
    return std::clamp<i64>(real - tile.first_query, 0, tile.queries);
  }
  i64 real_keys(Block tile) const { return std::clamp<i64>(real - tile.first_key, 0, tile.keys); }

  void clear_padding(float* scores, Block tile) const {
    const i64 first = real_queries(tile);
    for (i64 key = 0; first < tile.queries && key < tile.keys; ++key) {
      std::fill_n(scores + key * kBlockQueries + first, tile.queries - first, 0.0f);
    }
  }

  // Calls visit(entry, offset in the tile) twice for each pair of real tokens. Each of the two
  // passes walks along the rows of its terms, which lie too far apart to share the cache.
  template <class Visit>
  void for_each_entry(Block tile, Visit visit) const {
    const i64 queries = real_queries(tile), keys = real_keys(tile);
    const i64 *from = positions + tile.first_query, *to = positions + tile.first_key;
    for (i64 query = 0; query < queries; ++query) {
      float* const row = of_queries + (tile.first_query + query) * width;
      for (i64 key = 0; key < keys; ++key) {
        visit(row[buckets[to[key] - from[query]]], key * kBlockQueries + query);
      }
    }
    for (i64 key = 0; key < keys; ++key) {
      float* const row = of_keys + (tile.first_key + key) * width;
      for (i64 query = 0; query < queries; ++query) {
        visit(row[buckets[to[key] - from[query]]], key * kBlockQueries + query);
      }
    }
  }
};

}  // namespace halfstep::models::attention
