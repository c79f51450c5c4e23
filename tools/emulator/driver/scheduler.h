// Runs a grid: one block at a time, one fiber per thread, in an order that a seed decides.
#pragma once

#include <cstdint>
#include <cstring>
#include <numeric>
#include <utility>

#include "checker.h"
#include "fault.h"
#include "fiber.h"
#include "runtime.h"

namespace emulator {

constexpr unsigned kWarpThreads = 32, kMaxThreads = 1024;

struct Grid {
  const Entry* entry;
  const void* params;
  unsigned blocks, threads;
  Span shared;
  uint64_t seed;
};

class Scheduler {
 public:
  void run(const Grid& grid) {
    grid_ = grid;
    random_state_ = grid.seed;
    for (unsigned index = 0; index < grid.threads; ++index) {
      threads_[index].index = index;
      threads_[index].fiber.allocate(index);
    }
    // A stride with no factor in common visits every block, and needs no table of a huge grid.
    uint64_t stride = 1 + random(grid.blocks);
    while (std::gcd(stride, uint64_t(grid.blocks)) != 1) ++stride;
    block_ = random(grid.blocks);
    for (unsigned done = 0; done < grid.blocks; ++done) {
      block_ = (block_ + stride) % grid.blocks;
      run_block();
    }
  }

  const Grid& grid() const { return grid_; }
  unsigned block() const { return block_; }
  unsigned thread() const { return current_->index; }
  bool is_local(uintptr_t address) const { return current_->fiber.holds(address); }

  int barrier(bool vote, Site site) {
    votes_ += vote;
    wait(State::kAtBarrier, site);
    return counted_votes_;
  }

  uint64_t shuffle(unsigned mask, uint64_t value, unsigned lane, Site site) {
    if (mask != ~0u) {
      fail(CUDA_ERROR_NOT_SUPPORTED, nullptr, "the shuffle at %s:%d has mask %#x, not a full one",
           site.file, site.line, mask);
    }
    // Two sets in turn, because a lane gives its next value before the others take this one.
    uint64_t* values = lane_values_[shuffles_ % 2];
    values[thread() % kWarpThreads] = value;
    wait(State::kAtShuffle, site);
    return values[lane];
  }

 private:
  enum class State { kAtShuffle, kAtBarrier, kExited };

  struct Thread {
    Fiber fiber;
    Thread* next;  // in its warp's order; null after the last
    unsigned index;
    State state;
    Site site;
  };

  static void run_thread();

  void run_block() {
    // All ones is a NaN in every floating-point format.
    memset(reinterpret_cast<void*>(grid_.shared.begin), 0xff,
           grid_.shared.end - grid_.shared.begin);
    checker.begin_block();
    const unsigned warps = (grid_.threads + kWarpThreads - 1) / kWarpThreads;
    Thread* first_of_warp[kMaxThreads / kWarpThreads];
    for (unsigned warp = 0; warp < warps; ++warp) first_of_warp[warp] = start_warp(warp);
    do {
      votes_ = 0;
      permute(first_of_warp, warps);
      for (unsigned warp = 0; warp < warps; ++warp) run_warp(first_of_warp[warp]);
      for (unsigned warp = 1; warp < warps; ++warp) {
        require_together(*first_of_warp[0], *first_of_warp[warp]);
      }
      counted_votes_ = votes_;
      checker.pass_barrier();
    } while (threads_[0].state != State::kExited);
  }

  Thread* start_warp(unsigned warp) {
    Thread* lanes[kWarpThreads];
    const unsigned count = std::min(kWarpThreads, grid_.threads - warp * kWarpThreads);
    for (unsigned lane = 0; lane < count; ++lane)
      lanes[lane] = &threads_[warp * kWarpThreads + lane];
    permute(lanes, count);
    for (unsigned lane = 0; lane < count; ++lane) {
      lanes[lane]->fiber.start(run_thread);
      lanes[lane]->next = lane + 1 < count ? lanes[lane + 1] : nullptr;
    }
    return lanes[0];
  }

  // Until the warp exits or reaches a barrier.
  void run_warp(Thread* first) {
    do {
      current_ = first;
      home_.switch_to(first->fiber);
      unsigned lanes = 1;
      for (Thread* lane = first->next; lane; lane = lane->next, ++lanes) {
        require_together(*first, *lane);
      }
      if (first->state == State::kAtShuffle && lanes < kWarpThreads) {
        fail(CUDA_ERROR_LAUNCH_FAILED, nullptr, "the shuffle at %s:%d is in a warp of %u threads",
             first->site.file, first->site.line, lanes);
      }
      ++shuffles_;
    } while (first->state == State::kAtShuffle);
  }

  void wait(State state, Site site) {
    Thread* self = current_;
    self->state = state;
    self->site = site;
    if (self->next) current_ = self->next;
    self->fiber.switch_to(self->next ? self->next->fiber : home_);
  }

  void require_together(const Thread& a, const Thread& b) const {
    if (a.state == b.state && a.site.line == b.site.line && a.site.file == b.site.file) return;
    char places[2][200];
    fail(CUDA_ERROR_LAUNCH_FAILED, nullptr,
         "divergence in block %u: thread %u %s, but thread %u %s", block_, a.index,
         describe(a, places[0]), b.index, describe(b, places[1]));
  }

  static const char* describe(const Thread& thread, char (&text)[200]) {
    if (thread.state == State::kExited) return "has exited";
    snprintf(text, sizeof text, "waits at the %s at %s:%d",
             thread.state == State::kAtBarrier ? "barrier" : "shuffle", thread.site.file,
             thread.site.line);
    return text;
  }

  unsigned random(unsigned below) {
    random_state_ = random_state_ * 6364136223846793005u + 1442695040888963407u;  // Knuth's MMIX
    return (random_state_ >> 32) * below >> 32;
  }

  void permute(Thread** items, unsigned count) {
    for (; count > 1; --count) std::swap(items[count - 1], items[random(count)]);
  }

  Grid grid_;
  unsigned block_;
  Thread threads_[kMaxThreads];
  Thread* current_ = threads_;
  Fiber home_;
  uint64_t random_state_;
  uint64_t lane_values_[2][kWarpThreads];
  unsigned shuffles_;
  int votes_, counted_votes_;
};

inline Scheduler scheduler;

inline void Scheduler::run_thread() {
  scheduler.grid_.entry->run_thread(scheduler.grid_.params);
  scheduler.wait(State::kExited, {});
}

}  // namespace emulator
