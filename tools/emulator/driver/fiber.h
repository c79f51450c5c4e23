// Stacks, and switching between them. swapcontext makes a system call per switch, so it serves
// only the processors that have no assembly here.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <new>

#if !defined(__x86_64__) && !defined(__aarch64__)
#define EMULATOR_PORTABLE_FIBERS
#endif

#ifdef EMULATOR_PORTABLE_FIBERS
#include <ucontext.h>
#else
// Saves the callee-saved registers on this stack, and restores them from the other.
extern "C" void emulator_switch_stacks(void** save, void* resume);
asm(".pushsection .text\n"
    ".p2align 4\n"
    "emulator_switch_stacks:\n"
#ifdef __x86_64__
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
#else
    "sub sp, sp, #160\n"
    "stp x29, x30, [sp]; stp x19, x20, [sp, #16]; stp x21, x22, [sp, #32]\n"
    "stp x23, x24, [sp, #48]; stp x25, x26, [sp, #64]; stp x27, x28, [sp, #80]\n"
    "stp d8, d9, [sp, #96]; stp d10, d11, [sp, #112]\n"
    "stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]\n"
    "mov x2, sp; str x2, [x0]; mov sp, x1\n"
    "ldp x29, x30, [sp]; ldp x19, x20, [sp, #16]; ldp x21, x22, [sp, #32]\n"
    "ldp x23, x24, [sp, #48]; ldp x25, x26, [sp, #64]; ldp x27, x28, [sp, #80]\n"
    "ldp d8, d9, [sp, #96]; ldp d10, d11, [sp, #112]\n"
    "ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]\n"
    "add sp, sp, #160\n"
#endif
    "ret\n"
    ".popsection\n");
#endif

namespace emulator {

// Lives as long as the process. One that is never started stands for the thread's own stack.
class Fiber {
 public:
  // Each `stagger` puts the top of the stack in other cache sets.
  void allocate(unsigned stagger) {
    if (bottom_) return;
    void* memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    mprotect(memory, kGuardBytes, PROT_NONE);
    bottom_ = static_cast<char*>(memory) + kGuardBytes;
    bytes_ = kStackBytes - stagger % 128 * 448;
  }

  bool holds(uintptr_t address) const { return address - uintptr_t(bottom_) < bytes_; }

  // The next switch to this fiber calls `function`, which must never return.
  void start(void (*function)()) {
#ifdef EMULATOR_PORTABLE_FIBERS
    getcontext(&context_);
    context_.uc_stack = {bottom_, 0, bytes_};
    makecontext(&context_, function, 0);
#else
    void** frame = reinterpret_cast<void**>(bottom_ + bytes_) - kFrameWords;
    frame[kReturnWord] = reinterpret_cast<void*>(function);
    context_ = frame;
#endif
  }

  void switch_to(Fiber& next) {
#ifdef EMULATOR_PORTABLE_FIBERS
    swapcontext(&context_, &next.context_);
#else
    emulator_switch_stacks(&context_, next.context_);
#endif
  }

 private:
  static constexpr size_t kGuardBytes = 64 << 10, kStackBytes = 192 << 10;
#if defined(EMULATOR_PORTABLE_FIBERS)
  ucontext_t context_;
#elif defined(__x86_64__)
  // One spare word leaves the stack aligned as it is after a call.
  static constexpr int kFrameWords = 8, kReturnWord = 6;
  void* context_;
#else
  static constexpr int kFrameWords = 20, kReturnWord = 1;
  void* context_;
#endif
  char* bottom_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace emulator
