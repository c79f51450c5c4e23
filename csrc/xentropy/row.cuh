// How a row of logits is spread over kRowThreads threads. Shared by both directions.
#pragma once

#include "common/vector.cuh"

constexpr int kBlockRows = kThreads / kRowThreads;
constexpr int kLoadsInFlight = 4;
constexpr float kLog2E = 1.44269504088896340736f;

template <int N>
struct Length {
  static constexpr int kValue = N;
};

__forceinline__ i64 own_row() { return i64(blockIdx.x) * kBlockRows + threadIdx.x / kRowThreads; }

__forceinline__ float exp_of(float x) { return approximate_exp2(x * kLog2E); }

// How many elements come before the first whole vector.
__forceinline__ int head_length(const Logit* row, int classes) {
  return min(classes, int((0 - reinterpret_cast<u64>(row)) / sizeof(Logit) % kVector));
}

// Calls visit(Length<N>, column, logits) for this thread's share of the row. Vocabularies are odd,
// so most rows start between 16-byte boundaries: the head and the tail go one element at a time.
template <class Visit>
__forceinline__ void for_each_logit(const Logit* row, int classes, Visit visit) {
  const int lane = threadIdx.x % kRowThreads;
  const int head = head_length(row, classes);
  const int vectors = (classes - head) / kVector;

  for (int first = lane; first < vectors; first += kLoadsInFlight * kRowThreads) {
    Packed<Logit, kVector> loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      // Past the end, load the first vector again: a branch here would serialise the loads.
      const int vector = first + i * kRowThreads;
      loaded[i] = load<kVector>(row + head + (vector < vectors ? vector : first) * kVector);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int vector = first + i * kRowThreads;
      if (vector < vectors) visit(Length<kVector>{}, head + vector * kVector, loaded[i]);
    }
  }

#pragma unroll 1
  for (int edge = lane; edge < classes - vectors * kVector; edge += kRowThreads) {
    const int column = edge < head ? edge : edge + vectors * kVector;
    visit(Length<1>{}, column, load<1>(row + column));
  }
}

__forceinline__ float class_weight(const Params& params, i64 column) {
  return kWeighted ? params.weight[column] : 1.0f;
}

__forceinline__ float total_weight(const Params& params) {
  return kWeighted ? *params.total_weight : float(params.classes);
}
