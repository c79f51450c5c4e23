// Scratch space, and hints about memory.
#pragma once

#include <sys/mman.h>

#include <new>

#include "common/simd/array.h"

namespace halfstep {

constexpr i64 kCacheLine = 64;

// Rows of uninitialised elements. Each starts a cache line and is padded to whole lines, so whole
// vectors may be read and written up to its end.
template <class T>
class Scratch {
 public:
  Scratch(i64 rows, i64 width)
      : stride_((width + kLine - 1) / kLine * kLine),
        data_(static_cast<T*>(::operator new(rows * stride_ * sizeof(T), kAlignment))) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { ::operator delete(data_, kAlignment); }

  T* operator[](i64 row) const { return data_ + row * stride_; }
  i64 stride() const { return stride_; }

 private:
  static constexpr i64 kLine = kCacheLine / sizeof(T);
  static constexpr std::align_val_t kAlignment{kCacheLine};
  i64 stride_;
  T* data_;
};

// The address may lie past the tensor's end: a prefetch never faults.
template <class T>
inline void prefetch(const T* data, i64 offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(data) + offset * sizeof(T)));
}

// For an output that is about to be written in full. A large one is often freshly mapped, and
// faulting it in 4 KB at a time takes longer than any of the kernels.
inline void prefer_huge_pages([[maybe_unused]] const Array& output) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const std::uintptr_t start = std::uintptr_t(output.data);
  const std::uintptr_t bytes = output.size * (output.dtype == Dtype::kFloat ? 4 : 2);
  const std::uintptr_t begin = (start + kHugePage - 1) / kHugePage * kHugePage;
  const std::uintptr_t end = (start + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace halfstep
