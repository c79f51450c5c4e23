#include "common/simd/team.h"

#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace halfstep {
namespace {

#if defined(__x86_64__)
constexpr u64 kFlushBits = 0x8040;  // flush to zero, denormals are zero
u64 float_control() { return _mm_getcsr(); }
void set_float_control(u64 bits) { _mm_setcsr(u32(bits)); }
#elif defined(__aarch64__)
constexpr u64 kFlushBits = 1 << 24;  // FPCR.FZ
u64 float_control() {
  u64 bits;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void set_float_control(u64 bits) { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#else
constexpr u64 kFlushBits = 0;
u64 float_control() { return 0; }
void set_float_control(u64) {}
#endif

struct Job {
  i64 tasks;
  void (*call)(const void*, i64);
  const void* work;
  bool flushes;
  std::atomic<i64> next{0};
};

// Conversions ignore the flush bits, so fp16 always keeps its subnormals.
void take_tasks(void* shared) {
  Job& job = *static_cast<Job*>(shared);
  const u64 callers_control = float_control();
  set_float_control(job.flushes ? callers_control | kFlushBits : callers_control & ~kFlushBits);
  for (i64 task; (task = job.next.fetch_add(1, std::memory_order_relaxed)) < job.tasks;) {
    job.call(job.work, task);
  }
  set_float_control(callers_control);
}

// Threads that end with the call leave nothing behind for a fork to break.
void run_on_new_threads(Job& job, i64 threads) {
  std::vector<std::thread> helpers;
  try {
    while (i64(helpers.size()) + 1 < threads) helpers.emplace_back(take_tasks, &job);
  } catch (const std::exception&) {
    // The system gives no more threads: those that did start share all the tasks.
  }
  take_tasks(&job);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace

void Team::run(i64 tasks, void (*call)(const void*, i64), const void* work) const {
  Job job{tasks, call, work, flushes_};
  if (tasks <= 1 || threads_ <= 1) return take_tasks(&job);
  if (!gomp_parallel_) return run_on_new_threads(job, tasks < threads_ ? tasks : threads_);

  // torch's workers spin after each op, so threads of our own would fight them for the cores. All
  // are woken even for few tasks, because libgomp ends the workers that a team leaves out.
  using GompParallel = void(void (*)(void*), void* data, unsigned threads, unsigned flags);
  reinterpret_cast<GompParallel*>(gomp_parallel_)(take_tasks, &job, threads_, 0);
}

}  // namespace halfstep
