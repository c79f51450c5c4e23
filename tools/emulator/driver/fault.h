// Abandons a launch from any depth of any fiber, and keeps the reason.
#pragma once

#include <cuda.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "runtime.h"

namespace emulator {

struct Fault {
  CUresult status;
  const void* instruction;  // in the kernel, if known
  char text[512];
};

inline Fault fault;
inline sigjmp_buf abandon_launch;

// Runs no destructors: nothing between here and `catch_faults` may own memory.
[[noreturn]] __attribute__((format(printf, 3, 4))) inline void fail(CUresult status,
                                                                    const void* instruction,
                                                                    const char* format, ...) {
  fault.status = status;
  fault.instruction = instruction;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(fault.text, sizeof fault.text, format, arguments);
  va_end(arguments);
  siglongjmp(abandon_launch, 1);
}

// While one exists, a signal that would end the process becomes a fault of the launch.
class SignalTrap {
 public:
  SignalTrap() {
    launching_thread_ = pthread_self();
    const stack_t stack = {spare_stack_, 0, sizeof spare_stack_};  // a fiber's may have overflowed
    sigaltstack(&stack, &previous_stack_);
    struct sigaction action = {};
    action.sa_sigaction = handle;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    for (int signal : kSignals) sigaction(signal, &action, &previous_[signal]);
  }

  ~SignalTrap() {
    for (int signal : kSignals) sigaction(signal, &previous_[signal], nullptr);
    sigaltstack(&previous_stack_, nullptr);
  }

 private:
  static void handle(int signal, siginfo_t* info, void*) {
    if (pthread_equal(pthread_self(), launching_thread_)) {
      fail(CUDA_ERROR_LAUNCH_FAILED, nullptr, "%s at %p, in thread %u of block %u",
           strsignal(signal), info->si_addr, thread_index(), block_index());
    }
    sigaction(signal, &previous_[signal], nullptr);  // another thread's crash: let it recur
  }

  static constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
  static inline struct sigaction previous_[NSIG];
  static inline pthread_t launching_thread_;
  static inline char spare_stack_[128 << 10];
  stack_t previous_stack_;
};

// Returns whether `work` ran to its end. If not, `fault` says why.
template <class Work>
bool catch_faults(Work work) {
  const SignalTrap trap;
  if (sigsetjmp(abandon_launch, 0)) return false;
  work();
  return true;
}

}  // namespace emulator
