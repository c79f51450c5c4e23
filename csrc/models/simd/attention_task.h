// Attention's work is shared out in tasks, each one head of one sequence.
#pragma once

#include <atomic>
#include <deque>

#include "common/simd/team.h"
#include "models/simd/attention_positions.h"
#include "models/simd/attention_terms.h"

namespace halfstep::models::attention {

// Some columns of a tensor, from some row on.
struct Rows {
  Array array;
  i64 offset, stride;

  Rows from(i64 row) const { return {array, offset + row * stride, stride}; }

  void widen(i64 rows, i64 width, float factor, const Matrix& to) const {
    with_type(array.dtype, [&](auto type) {
      widen_rows(array.as<decltype(type)>() + offset, stride, rows, width, factor, to);
    });
  }

  void assign(const Matrix& from, i64 rows, i64 width, const float* factors, i64 step) const {
    with_type(array.dtype, [&](auto type) {
      round_rows(from, rows, width, factors, step, array.as<decltype(type)>() + offset, stride);
    });
  }

  void assign(const Matrix& from, i64 rows, i64 width, float factor = 1) const {
    assign(from, rows, width, &factor, 0);
  }
};

// A row of `q` starts with a query, and a row of `kv` ends with a key and a value. For
// self-attention they are one tensor, whose rows have three parts. With `buckets`, `bias` holds the
// terms of disentangled attention, [2 * heads, term_rows, bias_width].
struct Operands {
  Array q, kv, bias, spans, key_spans, positions, buckets;
  i64 heads, kv_heads, size, q_width, kv_width, bias_width, term_rows;
  float scale;
  int before, after;

  i64 table_width() const { return buckets ? 0 : bias_width; }
  i64 group_size() const { return heads / kv_heads; }  // so many adjacent heads share their keys
};

constexpr i64 kNearQueries = kLanes == 16 ? 32 : 16;

struct Task : Operands {
  i64 head, kv_head, first_row, rows, first_key_row, key_rows, real_keys, keys;
  i64 number;
  Window window;

  Task(const Operands& operands, i64 number) : Operands(operands), number(number) {
    const i64* span = spans.row<i64>(number / heads, 3);
    const i64* key_span = key_spans.row<i64>(number / heads, 3);
    head = number % heads, kv_head = head / group_size(), first_row = span[0], rows = span[1];
    first_key_row = key_span[0], key_rows = key_span[1], real_keys = key_span[2];
    keys = buckets ? key_rows : real_keys;
    window = {buckets ? nullptr : positions.row<i64>(first_row, 1), before, after};
  }

  Terms terms_in(Array array) const {
    float* const first = array.row<float>(head * term_rows + first_row, bias_width);
    const i64 *at = positions.row<i64>(first_row, 1), *centre = buckets.as<i64>() + before;
    return {first, first + heads * term_rows * bias_width, bias_width, at, centre, real_keys,
            scale};
  }

  // This head in a tensor that is laid out like the output, like `q`, or like `kv`.
  Rows outputs_in(Array array) const { return in(array, first_row, head, heads * size); }
  Rows queries_in(Array array) const { return in(array, first_row, head, q_width); }
  Rows keys_in(Array array) const { return from_end(array, 2 * kv_heads - kv_head); }
  Rows values_in(Array array) const { return from_end(array, kv_heads - kv_head); }

  // The tasks of a group have consecutive numbers.
  i64 group() const { return number / group_size(); }

  // Both the mask and the log-sum-exps have an entry for each head of each row.
  i64 entry(i64 row) const { return (first_row + row) * heads + head; }

  // The queries from this row on, with the keys that they can see, or else one key.
  Block block(i64 row) const {
    // A causal block computes half a square of hidden scores, which matters while it sees few keys.
    const bool is_near_start = window.positions && !window.after && row < 256;
    const i64 queries = std::min(is_near_start ? kNearQueries : kBlockQueries, rows - row);
    i64 begin = 0, end = keys;
    if (const i64* at = window.positions) {  // the keys' positions ascend
      const auto [least, most] = std::minmax_element(at + row, at + row + queries);
      begin = (std::lower_bound(at, at + keys - 1, *least - window.before) - at) / 8 * 8;
      end = std::upper_bound(at + begin + 1, at + keys, *most + window.after) - at;
    }
    return {row, queries, begin, end - begin, entry(row), heads};
  }

 private:
  Rows in(Array array, i64 row, i64 place, i64 width) const {
    return {array, row * width + place * size, width};
  }
  Rows from_end(Array array, i64 places) const {
    return in(array, first_key_row + 1, -places, kv_width);
  }
};

// Calls work(task, workspace) for each head of each sequence. Each thread has a workspace.
// Tasks start in the order of their numbers.
template <class Workspace, class Work>
void for_each_task(Team team, const Operands& operands, Work work) {
  const i64 sequences = operands.spans.size / 3, tasks = sequences * operands.heads;
  i64 longest = 0;
  for (i64 at = 0; at < sequences; ++at) {
    longest = std::max(longest, operands.key_spans.row<i64>(at, 3)[1]);
  }

  // Unlikely keys have subnormal weights, which are far too small to matter.
  team = team.sized_for(std::max(operands.q.size, operands.kv.size)).flushing_subnormals(true);
  std::deque<Workspace> spaces;
  while (i64(spaces.size()) < std::min<i64>(team.threads(), tasks)) {
    spaces.emplace_back(operands, longest);
  }
  std::atomic<i64> next{0};
  team.run(spaces.size(), [&](i64 part) {
    for (i64 task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
      work(Task(operands, task), spaces[part]);
    }
  });
}

}  // namespace halfstep::models::attention
