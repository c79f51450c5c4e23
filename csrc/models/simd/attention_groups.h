// Grouped queries: the gradient of a key or a value is the sum over the heads that share it.
#pragma once

#include <thread>
#include <vector>

#include "models/simd/attention_task.h"

namespace halfstep::models::attention {

// Each head stays a task of its own, since one long sequence has too few groups for the threads.
// The heads of a group add in turn, so the sum does not depend on the threads. A wait is short:
// the head before started earlier, and has as much work.
class GroupSums {
 public:
  explicit GroupSums(const Operands& operands)
      : sums_(operands.group_size() > 1 ? 2 * operands.kv_heads * rows_of(operands) : 0,
              operands.size),
        turns_(operands.group_size() > 1 ? operands.spans.size / 3 * operands.kv_heads : 0) {}

  // Adds one head's gradients. For a group's last, it leaves the sums in them and returns true.
  bool add(const Task& task, const Matrix& grad_k, const Matrix& grad_v) {
    const i64 member = task.head % task.group_size(), count = task.keys * sums_.stride();
    if (task.group_size() == 1) return true;
    std::atomic<i64>& turn = turns_[task.group()];
    while (turn.load(std::memory_order_acquire) != member) std::this_thread::yield();
    const bool is_last = member == task.group_size() - 1;
    float* sums = sums_[2 * (task.first_key_row * task.kv_heads + task.kv_head * task.key_rows)];
    for (float* own : {grad_k[0], grad_v[0]}) {
      if (member == 0) {
        std::copy_n(own, count, sums);
      } else {
        add_floats(own, sums, count, is_last ? own : sums);
      }
      sums += count;
    }
    turn.store(member + 1, std::memory_order_release);
    return is_last;
  }

 private:
  static i64 rows_of(const Operands& operands) { return operands.kv.size / operands.kv_width; }

  static void add_floats(const float* first, const float* second, i64 count, float* to) {
    for (i64 at = 0; at < count; at += kLanes) store(to + at, load(first + at) + load(second + at));
  }

  Matrix sums_;
  std::vector<std::atomic<i64>> turns_;
};

}  // namespace halfstep::models::attention
