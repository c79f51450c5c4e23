// Loops over a run of elements, a vector at a time. A loop's body is a generic lambda that reaches
// memory through its `lanes` argument, so the ragged end needs no code of its own.
#pragma once

#include <array>

#include "common/simd/vector.h"

// For a function that holds such loops: with every lambda inlined, its locals stay in registers.
#define HALFSTEP_LOOPS __attribute__((flatten, noinline))

namespace halfstep {

// All lanes of the vector that starts at element `at`.
struct AllLanes {
  i64 at;

  template <class T>
  Floats load(const T* run) const {
    return halfstep::load(run + at);
  }
  template <class T>
  void store(T* run, Floats a) const {
    halfstep::store(run + at, a);
  }
  Floats only(Floats a, float = 0.0f) const { return a; }
};

// The first `count` lanes. The others load as zero and are not stored.
struct FirstLanes {
  i64 at;
  int count;

  template <class T>
  __attribute__((noinline)) Floats load(const T* run) const {
    T padded[kLanes] = {};
    std::memcpy(padded, run + at, count * sizeof(T));
    return halfstep::load(padded);
  }
  template <class T>
  __attribute__((noinline)) void store(T* run, Floats a) const {
    T padded[kLanes];
    halfstep::store(padded, a);
    std::memcpy(run + at, padded, count * sizeof(T));
  }
  // a, with `others` in the lanes past the end.
  Floats only(Floats a, float others = 0.0f) const {
    static constexpr int kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return read<Ints>(kIndices) < count ? a : broadcast(others);
  }
};

// Calls body(lanes) for the elements [begin, end).
template <class Body>
inline void for_each_vector(i64 begin, i64 end, Body body) {
  i64 at = begin;
  for (; at + kLanes <= end; at += kLanes) body(AllLanes{at});
  if (kLanes > 1 && at < end) body(FirstLanes{at, int(end - at)});
}

// Calls body(lanes, state), with two states in turn so that one's latency hides behind the other.
template <class State, class Body>
inline void fold_vectors(i64 begin, i64 end, State& even, State& odd, Body body) {
  i64 at = begin;
  for (; at + 2 * kLanes <= end; at += 2 * kLanes) {
    body(AllLanes{at}, even);
    body(AllLanes{at + kLanes}, odd);
  }
  for_each_vector(at, end, [&](auto lanes) { body(lanes, even); });
}

// The N sums that body(lanes, Floats (&sums)[N]) adds to. They move to double after every block,
// so the error does not grow with the length of the run.
template <int N, class Body>
inline std::array<double, N> sum_vectors(i64 begin, i64 end, Body body) {
  constexpr i64 kBlock = 128 * kLanes;
  std::array<double, N> totals = {};
  for (i64 at = begin; at < end; at += kBlock) {
    Floats even[N] = {}, odd[N] = {};
    fold_vectors(at, at + kBlock < end ? at + kBlock : end, even, odd, body);
#pragma GCC unroll 4
    for (int i = 0; i < N; ++i) totals[i] += sum_of_lanes(even[i] + odd[i]);
  }
  return totals;
}

}  // namespace halfstep
