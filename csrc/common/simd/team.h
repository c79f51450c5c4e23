// The threads that a kernel may use.
#pragma once

#include "common/simd/array.h"

namespace halfstep {

constexpr i64 kElementsPerThread = 1 << 14;

class Team {
 public:
  Team() = default;
  // gomp_parallel is the address of that function in torch's OpenMP runtime, or 0.
  Team(int threads, std::uintptr_t gomp_parallel)
      : threads_(threads), gomp_parallel_(gomp_parallel) {}

  int threads() const { return threads_; }

  // This team, or only the calling thread where waking the others would take longer than the work.
  Team sized_for(i64 elements) const {
    Team team = *this;
    if (elements < 2 * kElementsPerThread) team.threads_ = 1;
    return team;
  }

  // An operation on a subnormal fp32 value costs some CPUs over a hundred cycles. A kernel that
  // meets many, and whose results they cannot change, may have them taken as zero.
  Team flushing_subnormals(bool flushes) const {
    Team team = *this;
    team.flushes_ = flushes;
    return team;
  }

  // Calls work(task) for each task in [0, tasks). Any thread may take any task, so a result that is
  // to repeat must depend on the task's number alone. work must not throw.
  template <class Work>
  void run(i64 tasks, const Work& work) const {
    const auto call = [](const void* work, i64 task) { (*static_cast<const Work*>(work))(task); };
    run(tasks, call, &work);
  }

 private:
  void run(i64 tasks, void (*call)(const void*, i64), const void* work) const;

  int threads_ = 1;
  bool flushes_ = false;
  std::uintptr_t gomp_parallel_ = 0;
};

struct Range {
  i64 begin, end;
};

// One of `parts` nearly equal parts of [0, size).
inline Range part_of(i64 size, i64 parts, i64 part) {
  return {size * part / parts, size * (part + 1) / parts};
}

}  // namespace halfstep
