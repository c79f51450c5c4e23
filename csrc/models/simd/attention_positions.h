// What depends on the distance from a query to a key: the window, and the relative-position bias.
#pragma once

#include "models/simd/attention_softmax.h"

namespace halfstep::models::attention {

struct Window {
  const i64* positions;  // of a sequence's rows, or null if every key is visible
  int before, after;
};

HALFSTEP_LOOPS inline void hide_outside(Window window, Block tile, float* scores) {
  alignas(Ints) std::int32_t of_queries[kBlockQueries] = {};
  std::copy_n(window.positions + tile.first_query, tile.queries, of_queries);
  const auto [least, most] = std::minmax_element(of_queries, of_queries + tile.queries);
  for (i64 key = 0; key < tile.keys; ++key) {
    const std::int32_t position = window.positions[tile.first_key + key];
    if (position - *most >= -window.before && position - *least <= window.after) continue;
    float* const row = scores + key * kBlockQueries;
    for (i64 at = 0; at < tile.queries; at += kLanes) {
      const Ints distance = position - read<Ints>(of_queries + at);
      const Floats score = distance < -window.before ? broadcast(kHidden) : load(row + at);
      store(row + at, distance > window.after ? broadcast(kHidden) : score);
    }
  }
}

// One head's bias or its gradient, reversed, so that consecutive queries have adjacent entries.
class Table {
 public:
  explicit Table(i64 width) : width_(width), entries_(1, width + kLanes) { clear(); }

  void clear() const { std::fill_n(entries_[0], width_ + kLanes, 0.0f); }
  void copy_from(const float* row) const { std::reverse_copy(row, row + width_, entries_[0]); }
  void copy_to(float* row) const { std::reverse_copy(entries_[0], entries_[0] + width_, row); }

  HALFSTEP_LOOPS void add_to(float* scores, const i64* positions, Block tile) const {
    for_each_entry(
        positions, tile,
        [&](float* entry, i64 at, FirstLanes) {
          store(scores + at, load(scores + at) + load(entry));
        },
        [&](float* entry, i64 at) { scores[at] += *entry; });
  }

  HALFSTEP_LOOPS void add(const float* grad_scores, const i64* positions, Block tile) const {
    for_each_entry(
        positions, tile,
        [&](float* entry, i64 at, FirstLanes queries) {
          store(entry, load(entry) + queries.only(load(grad_scores + at)));
        },
        [&](float* entry, i64 at) { *entry += grad_scores[at]; });
  }

 private:
  // Calls on_vector(entry, offset in the tile, lanes that are queries) where a vector's queries
  // have consecutive positions, and else on_one(entry, offset in the tile) for each of them.
  template <class OnVector, class OnOne>
  void for_each_entry(const i64* positions, Block tile, OnVector on_vector, OnOne on_one) const {
    float* const centre = entries_[0] + width_ / 2;
    for (i64 at = 0; at < tile.queries; at += kLanes) {
      const i64* of_queries = positions + tile.first_query + at;
      const int count = std::min<i64>(kLanes, tile.queries - at);
      bool is_run = true;
      for (int i = 1; i < count; ++i) is_run &= of_queries[i] == of_queries[0] + i;
      for (i64 key = 0; key < tile.keys; ++key) {
        const i64 position = positions[tile.first_key + key], offset = key * kBlockQueries + at;
        if (is_run) {
          on_vector(centre + (of_queries[0] - position), offset, FirstLanes{at, count});
        } else {
          for (int i = 0; i < count; ++i) on_one(centre + (of_queries[i] - position), offset + i);
        }
      }
    }
  }

  i64 width_;
  Matrix entries_;
};

}  // namespace halfstep::models::attention
