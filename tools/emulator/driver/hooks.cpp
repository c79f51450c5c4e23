// What kernels call: the builtins of runtime.h, and the hooks that g++'s sanitizers insert.
// The sanitizers' own libraries are never linked.
#include <cstddef>
#include <cstdint>

#include "checker.h"
#include "runtime.h"
#include "scheduler.h"

namespace emulator {

unsigned thread_index() noexcept { return scheduler.thread(); }
unsigned block_index() noexcept { return scheduler.block(); }
unsigned block_threads() noexcept { return scheduler.grid().threads; }
unsigned grid_blocks() noexcept { return scheduler.grid().blocks; }

int barrier(bool vote, Site site) noexcept { return scheduler.barrier(vote, site); }

unsigned long long shuffle(unsigned mask, unsigned long long value, unsigned lane,
                           Site site) noexcept {
  return scheduler.shuffle(mask, value, lane, site);
}

void check_wide_access(const void* address, unsigned bytes, Access access) noexcept {
  const void* caller = __builtin_return_address(0);
  if (scheduler.grid().shared.holds(uintptr_t(address), 1)) {
    fail(CUDA_ERROR_INVALID_ADDRESS_SPACE, caller,
         "a wide access, which is for global memory, to shared memory in thread %u of block %u",
         thread_index(), block_index());
  }
  checker.check(uintptr_t(address), bytes, access, scheduler.thread(), caller);
}

template <unsigned kBytes, Access kAccess>
__attribute__((always_inline)) inline void check_access(uintptr_t address, const void* caller) {
  if (scheduler.is_local(address)) return;
  checker.check(address, kBytes, kAccess, scheduler.thread(), caller);
}

// A copy of a struct. Its alignment is not known here, so it counts as single bytes.
template <Access kAccess>
void check_range(uintptr_t address, size_t bytes, const void* caller) {
  for (size_t byte = 0; byte < bytes; ++byte) check_access<1, kAccess>(address + byte, caller);
}

}  // namespace emulator

using emulator::Access;

#define HOOK extern "C" EMULATOR_EXPORT void
#define CALLER __builtin_return_address(0)
#define ACCESS_HOOKS(name, access)                                                        \
  HOOK __tsan_##name##1(uintptr_t at) { emulator::check_access<1, access>(at, CALLER); }  \
  HOOK __tsan_##name##2(uintptr_t at) { emulator::check_access<2, access>(at, CALLER); }  \
  HOOK __tsan_##name##4(uintptr_t at) { emulator::check_access<4, access>(at, CALLER); }  \
  HOOK __tsan_##name##8(uintptr_t at) { emulator::check_access<8, access>(at, CALLER); }  \
  HOOK __tsan_##name##16(uintptr_t at) { emulator::check_range<access>(at, 16, CALLER); } \
  HOOK __tsan_##name##_range(uintptr_t at, size_t bytes) {                                \
    emulator::check_range<access>(at, bytes, CALLER);                                     \
  }

ACCESS_HOOKS(read, Access::kRead)
ACCESS_HOOKS(write, Access::kWrite)
HOOK __tsan_init() {}
HOOK __tsan_func_entry(void*) {}
HOOK __tsan_func_exit() {}

// An index past one array often lands in the next, where the address alone looks fine.
HOOK __ubsan_handle_out_of_bounds_abort(void*, uintptr_t index) {
  emulator::fail(CUDA_ERROR_ILLEGAL_ADDRESS, CALLER,
                 "out-of-bounds array index %d, in thread %u of block %u", int(index),
                 emulator::thread_index(), emulator::block_index());
}
