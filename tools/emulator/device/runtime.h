// What an emulated kernel and the stand-in driver call in each other.
#pragma once

#define EMULATOR_EXPORT __attribute__((visibility("default")))

namespace emulator {

// A variant's library exports one of these, as `emulated_<kernel name>`.
struct Entry {
  void (*run_thread)(const void* params);
  unsigned threads;
};

struct Site {
  const char* file;
  int line;
};

enum class Access { kRead, kConstantRead, kWrite };

// Constant for the life of a fiber, so the compiler may keep them across barriers.
EMULATOR_EXPORT __attribute__((const)) unsigned thread_index() noexcept;
EMULATOR_EXPORT __attribute__((const)) unsigned block_index() noexcept;
EMULATOR_EXPORT __attribute__((const)) unsigned block_threads() noexcept;
EMULATOR_EXPORT __attribute__((const)) unsigned grid_blocks() noexcept;

// Waits for the whole block, and returns how many of its threads gave true.
EMULATOR_EXPORT int barrier(bool vote, Site site) noexcept;

// Waits for the whole warp, and returns the value that `lane` gave.
EMULATOR_EXPORT unsigned long long shuffle(unsigned mask, unsigned long long value, unsigned lane,
                                           Site site) noexcept;

// For the accesses that are inline PTX on hardware.
EMULATOR_EXPORT void check_wide_access(const void* address, unsigned bytes, Access access) noexcept;

}  // namespace emulator
