// Checks each access of a launch: its bounds, its alignment, and whether it races with another.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <vector>

#include "fault.h"
#include "history.h"
#include "runtime.h"

namespace emulator {

struct Span {
  uintptr_t begin, end;

  bool holds(uintptr_t address, size_t bytes) const {
    return address - begin < end - begin && bytes <= end - address;
  }
};

struct Tensor {
  Span span;
  const char* name;
};

class Checker {
 public:
  void begin_launch(std::vector<Tensor> tensors, Span shared, Span constants) {
    std::sort(tensors.begin(), tensors.end(),
              [](const Tensor& a, const Tensor& b) { return a.span.begin < b.span.begin; });
    regions_.clear();
    regions_.push_back({{shared, "shared memory"}, {}});
    for (const Tensor& tensor : tensors) {
      // Overlapping tensors need one history, or a race between them would go unseen.
      Span& last = regions_.back().span;
      if (regions_.size() > 1 && tensor.span.begin < last.end) {
        last.end = std::max(last.end, tensor.span.end);
      } else {
        regions_.push_back({tensor, {}});
      }
    }
    for (Region& region : regions_) region.forget();
    std::fill_n(hints_, kHints, &regions_[0]);
    constants_ = constants;
    epoch_ = 0;
  }

  void end_launch() { regions_.clear(); }

  void begin_block() {
    pass_barrier();
    block_epoch_ = epoch_;
    regions_[0].forget();
  }

  void pass_barrier() { epoch_ += kEpochStep; }

  // `bytes` is 1, 2, 4, 8 or 16.
  __attribute__((always_inline)) void check(uintptr_t address, unsigned bytes, Access access,
                                            unsigned thread, const void* instruction) {
    const Attempt attempt = {address, bytes, access, instruction};
    Region*& region = hints_[uintptr_t(instruction) % kHints];
    if (!region->span.holds(address, bytes)) {
      if (access != Access::kWrite && constants_.holds(address, bytes)) return;
      region = find(attempt);
    }
    if (address & (bytes - 1))
      refuse(attempt, *region, CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned");

    const Stamp now = epoch_ | thread;
    region->history.for_each_cell(address, bytes, [&](Cell& cell) {
      if (is_unordered(cell.write, now)) refuse_race(attempt, *region, cell.write, "written");
      if (access == Access::kWrite) {
        if (cell.read == kConstant) refuse_constant(attempt, *region);
        if (is_unordered(cell.read, now)) refuse_race(attempt, *region, cell.read, "read");
        cell.write = now;
      } else if (access == Access::kConstantRead) {
        if (cell.write) refuse_constant(attempt, *region);
        cell.read = kConstant;
      } else if (!is_unordered(cell.read, now)) {
        cell.read = now;
      } else if (cell.read >= epoch_) {
        cell.read = epoch_ | kSeveralThreads;
      }  // An earlier block's read stays: every later write races with it.
    });
  }

 private:
  static constexpr Stamp kSeveralThreads = 1024, kEpochStep = 2048;
  static constexpr Stamp kConstant = 1;  // before the first epoch, so nothing replaces it
  static constexpr size_t kHints = 1021;

  struct Region : Tensor {
    History history;

    void forget() { history = History(span.begin, span.end); }
  };

  struct Attempt {
    uintptr_t address;
    unsigned bytes;
    Access access;
    const void* instruction;
  };

  // Whether no barrier lies between another thread's access and this one.
  bool is_unordered(Stamp earlier, Stamp now) const {
    return earlier >= epoch_ ? earlier != now : earlier && earlier < block_epoch_;
  }

  __attribute__((noinline)) Region* find(const Attempt& attempt) {
    const uintptr_t address = attempt.address;
    Region* nearest = &regions_[0];
    uintptr_t least = UINTPTR_MAX;
    for (Region& region : regions_) {
      const auto [begin, end] = region.span;
      if (region.span.holds(address, attempt.bytes)) return &region;
      const uintptr_t distance =
          address < begin ? begin - address : address - std::min(address, end);
      if (distance < least) least = distance, nearest = &region;
    }
    if (address < least)
      refuse(attempt, {{{}, "a null pointer"}, {}}, CUDA_ERROR_ILLEGAL_ADDRESS, "out-of-bounds");
    refuse(attempt, *nearest, CUDA_ERROR_ILLEGAL_ADDRESS, "out-of-bounds");
  }

  [[noreturn]] void refuse_race(const Attempt& attempt, const Region& region, Stamp other,
                                const char* verb) const {
    char detail[96];
    if (other < block_epoch_) {
      snprintf(detail, sizeof detail, ": %s by another block", verb);
    } else if (other % kEpochStep == kSeveralThreads) {
      snprintf(detail, sizeof detail, ": %s by other threads since the last barrier", verb);
    } else {
      snprintf(detail, sizeof detail, ": %s by thread %u since the last barrier", verb,
               unsigned(other % kEpochStep));
    }
    refuse(attempt, region, CUDA_ERROR_LAUNCH_FAILED, "racing", detail);
  }

  [[noreturn]] static void refuse_constant(const Attempt& attempt, const Region& region) {
    refuse(attempt, region, CUDA_ERROR_LAUNCH_FAILED, "conflicting",
           ": the launch both writes this memory and reads it through a constant load");
  }

  [[noreturn]] static void refuse(const Attempt& attempt, const Region& region, CUresult status,
                                  const char* kind, const char* detail = "") {
    fail(status, attempt.instruction,
         "%s %s of %u bytes at byte %td of %s (%zu bytes), in thread %u of block %u%s", kind,
         attempt.access == Access::kWrite ? "write" : "read", attempt.bytes,
         ptrdiff_t(attempt.address - region.span.begin), region.name,
         size_t(region.span.end - region.span.begin), thread_index(), block_index(), detail);
  }

  std::vector<Region> regions_;  // shared memory, then the tensors
  Region* hints_[kHints];        // by instruction: each one mostly stays in one region
  Span constants_;
  Stamp epoch_, block_epoch_;
};

inline Checker checker;

}  // namespace emulator
